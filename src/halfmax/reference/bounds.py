"""The form of every error bound, and the judging of results by it. Each family of ops registers its own terms."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, KERNEL_FORMATS, Array, require_format, widen


class Allowance(NamedTuple):
    """U, E and the floor in |got - exact| <= U * ulp(exact) + E * scale + floor."""

    ulps: float
    cancellation: float
    floor: float


ALLOWANCES = {
    FLOAT16: Allowance(0.52, 2.0**-17, 0.0),
    BFLOAT16: Allowance(0.52, 2.0**-17, 2.0**-124),
    FLOAT32: Allowance(6.0, 2.0**-21, 2.0**-124),
    FLOAT64: Allowance(6.0, 2.0**-50, 2.0**-1020),
}


class Terms(NamedTuple):
    """An op's exact result for some inputs, and the parts of its bound. docs/accuracy.md derives them."""

    exact: Array
    scale: Array | float
    """The size of the terms that may cancel, or that are rounded more than once."""
    floor_factor: Array | float
    """Multiplies the floor: how many terms may be flushed to zero, times any factor that magnifies them."""
    input_scale: Array | float = 0.0
    """Like `scale`, but for roundings of the logits, so it takes the compute format's E and not the result's."""
    inherited: Array | float = 0.0
    """An absolute error that comes from reading a stored, already rounded result."""
    of_bias: Callable[[float], Array] | None = None
    """The absolute error from rounding the biased logits, as a function of the compute format's unit roundoff."""


TermsFunction: TypeAlias = Callable[..., Terms]


class Record(NamedTuple):
    terms: TermsFunction
    is_widened: bool
    """Whether halfmax gives float32 for 16-bit inputs."""


RECORDS: dict[str, Record] = {}


def bound_of(op: str, is_widened: bool = False) -> Callable[[TermsFunction], TermsFunction]:
    """Registers the decorated function, which takes the op's inputs and options, under the name `op`."""

    def register(terms: TermsFunction) -> TermsFunction:
        RECORDS[op] = Record(np.errstate(all="ignore")(terms), is_widened)
        return terms

    return register


def bound(op: str, *inputs: ArrayLike, dtype: Any = None, **options: Any) -> Array:
    """The largest error that halfmax allows itself in each element of `op(*inputs, **options)`.

    `dtype` is the result's format, by default the one that halfmax gives. `options` are the reference function's.
    """
    return exact_and_bound(op, *inputs, dtype=dtype, **options)[1]


def violations(got: ArrayLike, op: str, *inputs: ArrayLike, **options: Any) -> Array:
    """True for each element of `got` that is outside its format's bound, or is a wrong special value."""
    result = arguments.plain_array(got, "got")
    exact, allowed = exact_and_bound(op, *inputs, dtype=result.dtype, **options)
    arguments.check_same_shape("got", result.shape, exact.shape)
    return errors(result, exact) > allowed


@np.errstate(all="ignore")
def exact_and_bound(op: str, *inputs: ArrayLike, dtype: Any = None, **options: Any) -> tuple[Array, Array]:
    """The reference's result and `bound`, without computing the first twice."""
    if op not in RECORDS:
        raise ValueError(f"op is {op!r}; accepted: {', '.join(RECORDS)}")
    exact, scale, floor_factor, input_scale, inherited, of_bias = _blended_terms(RECORDS[op].terms, inputs, options)
    spec = arguments.real_array(inputs[0], "the input").dtype if dtype is None else dtype
    result = require_format(spec, "dtype", KERNEL_FORMATS)
    compute = FLOAT64 if result is FLOAT64 else FLOAT32
    if dtype is None and RECORDS[op].is_widened:
        result = compute
    ulps, cancellation, floor = ALLOWANCES[result]
    allowed = ulps * result.ulp(exact) + cancellation * scale + floor * floor_factor
    allowed = allowed + ALLOWANCES[compute].cancellation * input_scale + inherited
    if of_bias is not None:  # The result's own ULPs are those of the value that has moved.
        allowed = allowed + abs(options.get("alpha", 1.0)) * of_bias(2.0**-compute.precision) * (1 + 2.0**-7)
    return exact, np.where(np.isfinite(exact), allowed, 0)


def _blended_terms(terms_of: TermsFunction, inputs: tuple[ArrayLike, ...], options: dict[str, Any]) -> Terms:
    """The terms of alpha * result + beta * prior."""
    unblended = {name: value for name, value in options.items() if name not in ("alpha", "beta", "prior")}
    plain = terms_of(*inputs, **unblended)
    if len(unblended) == len(options):
        return plain
    exact = terms_of(*inputs, **options).exact
    alpha, beta = abs(options.get("alpha", 1.0)), abs(options.get("beta", 0.0))
    scale = alpha * plain.scale
    if beta:
        # The two sides of the blend can cancel, which leaves the error that each had on its own.
        scale = scale + 2 * (alpha * np.abs(plain.exact) + beta * np.abs(widen(options["prior"])).astype(exact.dtype))
    elif alpha != 1:
        scale = scale + np.abs(exact) / 4  # Two more roundings: of alpha, and of the product.
    floor_factor = max(alpha, 1) * plain.floor_factor
    return Terms(exact, scale, floor_factor, alpha * plain.input_scale, alpha * plain.inherited, plain.of_bias)


@np.errstate(all="ignore")
def errors(got: Array, exact: Array) -> Array:
    """|got - exact|; 0 where the special values match, and inf where they do not.

    An infinite result for a finite exact value stands for the nearest number that rounds to infinity.
    """
    got, exact = arguments.plain_array(got, "got"), widen(arguments.plain_array(exact, "exact"))
    result, wide = require_format(got.dtype, "got"), widen(got)
    overshoot = np.where(np.signbit(wide), -exact, exact) - result.largest
    short_of_overflow = np.maximum(result.ulp(result.largest) / 2 - overshoot, 0)
    distance = np.where(np.isinf(wide) & np.isfinite(exact), short_of_overflow, np.abs(wide - exact))
    matches = (wide == exact) | (np.isnan(wide) & np.isnan(exact))
    return np.where(matches, 0, np.where(np.isnan(distance), np.inf, distance))


@np.errstate(all="ignore")
def ulp_error(got: Array, exact: Array) -> Array:
    """`errors` in units of the spacing of `got`'s format at the exact value."""
    return errors(got, exact) / require_format(got.dtype, "got").ulp(exact)
