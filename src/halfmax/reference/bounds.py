"""The error bound of every halfmax kernel, and the judging of results by it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    KERNEL_FORMATS,
    Array,
    Format,
    require_format,
    widen,
)
from halfmax.reference import ops
from halfmax.reference.loss_scales import LOSSES
from halfmax.reference.rows import Rows

OPS: dict[str, Callable[..., Array]] = {
    op.__name__: op
    for op in (ops.softmax, ops.log_softmax, ops.logsumexp, ops.softmax_backward, ops.log_softmax_backward)
}
"""The reference functions of the softmax family, by name."""


class Allowance(NamedTuple):
    """|got - exact| <= ulps * ulp(exact) + cancellation * scale + floor."""

    ulps: float
    cancellation: float
    floor: float


ALLOWANCES = {
    FLOAT16: Allowance(0.52, 2.0**-17, 0.0),
    BFLOAT16: Allowance(0.52, 2.0**-17, 2.0**-124),
    FLOAT32: Allowance(6.0, 2.0**-21, 2.0**-124),
    FLOAT64: Allowance(6.0, 2.0**-50, 2.0**-1020),
}


def bound(op: str, *inputs: ArrayLike, dtype: Any = None, **options: Any) -> Array:
    """The largest error that halfmax allows itself in each element of `op(*inputs, **options)`.

    `dtype` is the result's format, by default the one that halfmax gives. `options` are the reference function's.
    """
    return exact_and_bound(op, *inputs, dtype=dtype, **options)[1]


def violations(got: ArrayLike, op: str, *inputs: ArrayLike, **options: Any) -> Array:
    """True for each element of `got` that is outside its format's bound, or is a wrong special value."""
    result = np.asarray(got)
    exact, allowed = exact_and_bound(op, *inputs, dtype=result.dtype, **options)
    arguments.check_same_shape("got", result.shape, exact.shape)
    return errors(result, exact) > allowed


@np.errstate(all="ignore")
def errors(got: Array, exact: Array) -> Array:
    """|got - exact|; 0 where the special values match, and inf where they do not.

    An infinite result for a finite exact value stands for the nearest number that rounds to infinity.
    """
    result, wide, exact = require_format(got.dtype, "got"), widen(got), widen(exact)
    overshoot = np.where(np.signbit(wide), -exact, exact) - result.largest
    short_of_overflow = np.maximum(result.ulp(result.largest) / 2 - overshoot, 0)
    distance = np.where(np.isinf(wide) & np.isfinite(exact), short_of_overflow, np.abs(wide - exact))
    matches = (wide == exact) | (np.isnan(wide) & np.isnan(exact))
    return np.where(matches, 0, np.where(np.isnan(distance), np.inf, distance))


@np.errstate(all="ignore")
def ulp_error(got: Array, exact: Array) -> Array:
    """`errors` in units of the spacing of `got`'s format at the exact value."""
    return errors(got, exact) / require_format(got.dtype, "got").ulp(exact)


@np.errstate(all="ignore")
def cancellation_scale(op: str, *inputs: ArrayLike, **options: Any) -> Array:
    """The size of the terms that may cancel in each element of the result; 0 where none can."""
    if op in LOSSES:
        return LOSSES[op](*inputs, **options).cancelling
    if op == "logsumexp":
        return _logsumexp_scale(inputs[0], options)
    if len(inputs) == 1:
        return np.zeros(np.shape(inputs[0]))
    rows = _rows(inputs, options)
    y, dy = rows.take(inputs[0], "y", 0), np.abs(rows.take(inputs[1], "dy", 0))
    if op == "softmax_backward":
        return rows.per_element(np.abs(y) * (dy + rows.sum(np.abs(y) * dy)), 0)
    return rows.per_element(dy + np.exp(y) * rows.sum(dy), 0)


@np.errstate(all="ignore")
def exact_and_bound(op: str, *inputs: ArrayLike, dtype: Any = None, **options: Any) -> tuple[Array, Array]:
    """The reference's result and `bound`, without computing the first twice."""
    if op in LOSSES:
        return _exact_and_bound_of_a_loss(op, inputs, dtype, options)
    if op not in OPS:
        raise ValueError(f"op is {op!r}; accepted: {', '.join([*OPS, *LOSSES])}")
    exact = _value(op, inputs, options)
    result = _result_format(inputs, dtype)
    allowance = ALLOWANCES[result]
    plain = {name: value for name, value in options.items() if name not in ("alpha", "beta", "prior")}
    alpha, beta = abs(options.get("alpha", 1.0)), abs(options.get("beta", 0.0))

    scale = alpha * cancellation_scale(op, *inputs, **plain)
    if beta:
        # The two sides of the blend can cancel, which leaves the error that each had on its own.
        prior = np.abs(widen(options["prior"])).astype(exact.dtype)
        scale = scale + 2 * (alpha * np.abs(OPS[op](*inputs, **plain)) + beta * prior)
    elif alpha != 1:
        scale = scale + np.abs(exact) / 4  # Two more roundings: of alpha, and of the product.

    floor = allowance.floor * max(alpha, 1) * _flushed_terms(op, inputs, plain)
    allowed = allowance.ulps * result.ulp(exact) + allowance.cancellation * scale + floor
    return exact, np.where(np.isfinite(exact), allowed, 0)


def _exact_and_bound_of_a_loss(op: str, inputs: tuple[Any, ...], dtype: Any, options: Any) -> tuple[Array, Array]:
    result = _result_format(inputs, dtype)
    compute = FLOAT64 if result is FLOAT64 else FLOAT32
    if dtype is None and not op.endswith(("_grad", "_backward")):
        result = compute
    exact, cancelling, blurred, flushed = LOSSES[op](*inputs, **options)
    ulps, cancellation, floor = ALLOWANCES[result]
    allowed = ulps * result.ulp(exact) + cancellation * cancelling + floor * flushed
    return exact, np.where(np.isfinite(exact), allowed + ALLOWANCES[compute].cancellation * blurred, 0)


def _logsumexp_scale(x: ArrayLike, options: dict[str, Any]) -> Array:
    logits, weights = ops.broadcast_weights(x, options.get("b"))
    rows = _rows((logits,), {"axis": None, **options})
    peak = rows.per_row(rows.take(logits, "x", -np.inf).max(axis=-1, initial=-np.inf), options.get("keepdims", False))
    exact = _value("logsumexp", (x,), options)
    scale = np.abs(peak) + np.abs(exact - peak)
    if options.get("b") is None:
        return scale
    uncancelled = _value("logsumexp", (x,), options | {"b": np.abs(weights)})
    return scale + np.exp(uncancelled - exact)


def _value(op: str, inputs: tuple[ArrayLike, ...], options: dict[str, Any]) -> Array:
    result = OPS[op](*inputs, **options)
    return result[0] if options.get("return_sign") else result


def _flushed_terms(op: str, inputs: tuple[ArrayLike, ...], options: dict[str, Any]) -> Array | int:
    if op == "logsumexp":
        inputs, options = ops.broadcast_weights(inputs[0], options.get("b"))[:1], {"axis": None, **options}
    rows = _rows(inputs, options)
    if len(inputs) == 1:
        return rows.length
    upstream = rows.sum(np.abs(rows.take(inputs[1], "dy", 0)))
    return rows.per_element(np.maximum(upstream, rows.length), 0)


def _rows(inputs: tuple[ArrayLike, ...], options: dict[str, Any]) -> Rows:
    shared: Any = {name: options.get(name) for name in ("where", "compute")}
    return Rows(np.shape(inputs[0]), options.get("axis", -1), shared)


def _result_format(inputs: tuple[ArrayLike, ...], dtype: Any) -> Format:
    spec = arguments.real_array(inputs[0], "the input").dtype if dtype is None else dtype
    return require_format(spec, "dtype", KERNEL_FORMATS)
