"""Softmax, log-softmax and their gradients as textbook formulas, each with its error bound."""

from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.arguments import Axis
from halfmax.core.formats import Array
from halfmax.reference.bias import softmax_errors, with_bias
from halfmax.reference.bounds import Terms, bound, bound_of
from halfmax.reference.rows import Options, Rows


@np.errstate(all="ignore")
def softmax(
    x: ArrayLike, axis: Axis = -1, *, bias: Any = None, temperature: float = 1.0, **options: Unpack[Options]
) -> Array:
    """exp(x - max) / sum(exp(x - max))."""
    x, temperature = with_bias(x, bias, temperature)
    rows = Rows(x, axis, options)
    exps = np.exp(rows.shifted(rows.take(x, "x", -np.inf), temperature))
    return rows.per_element(exps / rows.sum(exps))


@np.errstate(all="ignore")
def log_softmax(
    x: ArrayLike, axis: Axis = -1, *, bias: Any = None, temperature: float = 1.0, **options: Unpack[Options]
) -> Array:
    """x - max - log(sum(exp(x - max)))."""
    x, temperature = with_bias(x, bias, temperature)
    rows = Rows(x, axis, options)
    return rows.per_element(rows.log_softmax(x, temperature), -np.inf)


@np.errstate(all="ignore")
def softmax_backward(y: ArrayLike, dy: ArrayLike, axis: Axis = -1, **options: Unpack[Options]) -> Array:
    """y * (dy - sum(y * dy))."""
    rows = Rows(y, axis, options)
    p, upstream = rows.take(y, "y"), rows.take(dy, "dy")
    return rows.per_element(p * (upstream - rows.sum(p * upstream)))


@np.errstate(all="ignore")
def log_softmax_backward(y: ArrayLike, dy: ArrayLike, axis: Axis = -1, **options: Unpack[Options]) -> Array:
    """dy - exp(y) * sum(dy)."""
    rows = Rows(y, axis, options)
    upstream = rows.take(dy, "dy")
    return rows.per_element(upstream - np.exp(rows.take(y, "y")) * rows.sum(upstream))


def _forward_terms(
    is_log: bool, x: ArrayLike, axis: Axis = -1, bias: Any = None, temperature: float = 1.0, **options: Any
) -> Terms:
    z, temperature = with_bias(x, bias, temperature)
    rows, exact = (
        Rows(z, axis, options),
        (log_softmax if is_log else softmax)(z, axis, temperature=temperature, **options),
    )

    def of_bias(u: float) -> Array:
        of_log, of_p = softmax_errors(rows, z, bias, u)
        return rows.per_element(of_log if is_log else of_p)

    return Terms(exact, 0, rows.length, of_bias=None if bias is None else of_bias)


bound_of("softmax")(partial(_forward_terms, False))
bound_of("log_softmax")(partial(_forward_terms, True))


@bound_of("softmax_backward")
def _softmax_backward(y: ArrayLike, dy: ArrayLike, axis: Axis = -1, **options: Unpack[Options]) -> Terms:
    rows = Rows(y, axis, options)
    p, size = np.abs(rows.take(y, "y")), np.abs(rows.take(dy, "dy"))
    scale, floor_factor = p * (size + rows.sum(p * size)), np.maximum(rows.sum(size), rows.length)
    return Terms(softmax_backward(y, dy, axis, **options), rows.per_element(scale), rows.per_element(floor_factor))


@bound_of("log_softmax_backward")
def _log_softmax_backward(y: ArrayLike, dy: ArrayLike, axis: Axis = -1, **options: Unpack[Options]) -> Terms:
    rows = Rows(y, axis, options)
    p, size = np.exp(rows.take(y, "y")), np.abs(rows.take(dy, "dy"))
    scale, floor_factor = size + p * rows.sum(size), np.maximum(rows.sum(size), rows.length)
    return Terms(log_softmax_backward(y, dy, axis, **options), rows.per_element(scale), rows.per_element(floor_factor))


@bound_of("softmax_gradient")
def _softmax_gradient(
    x: ArrayLike,
    dy: ArrayLike,
    axis: Axis = -1,
    by: str = "x",
    bias: Any = None,
    temperature: float = 1.0,
    **options: Any,
) -> Terms:
    """p_i * sum over j != i of p_j * (dy_i - dy_j). Autograd reads p from the forward result, in dy's format."""
    z, divisor = with_bias(x, bias, temperature)
    rows = Rows(z, axis, options)
    p, upstream = np.exp(rows.log_softmax(z, divisor)), rows.take(dy, "dy")
    exact = p * (upstream * rows.sum_of_others(p) - rows.sum_of_others(p * upstream))

    def spread(weights: Array) -> Array:
        return np.abs(upstream) * rows.sum_of_others(weights) + rows.sum_of_others(weights * np.abs(upstream))

    stored = arguments.real_array(dy, "dy").dtype
    p_error = rows.take(
        bound("softmax", x, axis=axis, bias=bias, temperature=temperature, dtype=stored, **options), "y"
    )
    temperature = divisor_of(by, temperature)
    # p_i's own error counts twice, since a kernel may take the sum of the others as 1 - p_i when p_i <= 1/2.
    inherited = 2 * p_error * spread(p) + (p + p_error) * spread(p_error)
    terms = gradient_terms(rows, exact, p * spread(p), rows.sum(np.abs(upstream)), temperature)
    return terms._replace(inherited=rows.per_element(inherited / temperature))


@bound_of("log_softmax_gradient")
def _log_softmax_gradient(
    x: ArrayLike,
    dy: ArrayLike,
    axis: Axis = -1,
    by: str = "x",
    bias: Any = None,
    temperature: float = 1.0,
    **options: Any,
) -> Terms:
    """dy_i * (1 - p_i) - p_i * sum over j != i of dy_j."""
    (z, divisor), temperature = with_bias(x, bias, temperature), divisor_of(by, temperature)
    rows = Rows(z, axis, options)
    log_p, upstream = rows.log_softmax(z, divisor), rows.take(dy, "dy")
    p, not_p, size = np.exp(log_p), -np.expm1(log_p), np.abs(upstream)
    exact = upstream * not_p - p * rows.sum_of_others(upstream)
    terms = gradient_terms(rows, exact, size * not_p + p * rows.sum_of_others(size), rows.sum(size), temperature)

    def of_bias(u: float) -> Array:
        return rows.per_element(softmax_errors(rows, z, bias, u)[1] * rows.sum(size) / temperature)

    return terms._replace(of_bias=None if bias is None else of_bias)


def divisor_of(by: str, temperature: float, accepted: tuple[str, ...] = ("x", "bias")) -> float:
    """What the gradient by the biased logits is divided by, to give the gradient by this input."""
    if by not in accepted:
        raise ValueError(f"by is {by!r}; accepted: {', '.join(map(repr, accepted))}")
    return temperature if by == "x" else 1.0


def gradient_terms(rows: Rows, exact: Array, scale: Array, upstream_size: Array, temperature: float) -> Terms:
    """The terms of a gradient by x, from those of the gradient by x / temperature."""
    scale = scale + (temperature != 1) * np.abs(exact) / 4  # Two more roundings: of 1 / temperature, and the product.
    floor_factor = rows.length * np.maximum(upstream_size, 1) * max(1 / temperature, 1)
    return Terms(
        rows.per_element(exact / temperature), rows.per_element(scale / temperature), rows.per_element(floor_factor)
    )
