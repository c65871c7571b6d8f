"""Arithmetic that keeps its rounding errors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Wide(NamedTuple):
    """The number high + low."""

    high: Any
    low: Any


@triton.jit
def widen(x: tl.tensor) -> Wide:
    return Wide(x, tl.full(x.shape, 0, x.dtype))


@triton.jit
def exact_sum(a: tl.tensor, b: tl.tensor) -> Wide:
    high = a + b
    share_of_b = high - a
    return Wide(high, (a - (high - share_of_b)) + (b - share_of_b))


@triton.jit
def plus(a: Wide, b: tl.tensor) -> Wide:
    total = exact_sum(a.high, b)
    return Wide(total.high, a.low + total.low)


@triton.jit
def add(a: Wide, b: Wide) -> Wide:
    return plus(Wide(a.high, a.low + b.low), b.high)


@triton.jit
def scaled(number: Wide, factor: tl.tensor) -> Wide:
    return Wide(number.high * factor, number.low * factor)


@triton.jit
def either(condition: tl.tensor, a: Wide, b: Wide) -> Wide:
    return Wide(tl.where(condition, a.high, b.high), tl.where(condition, a.low, b.low))


@triton.jit
def rounded(number: Wide) -> tl.tensor:
    return tl.where(number.low == number.low, number.high + number.low, number.high)  # Beside inf, the error is NaN.


@triton.jit
def normalised(number: Wide) -> Wide:
    """The same number, with as little as possible in `low`."""
    high = rounded(number)
    return Wide(high, number.low - (high - number.high))


@triton.jit
def quotient(spec: tl.constexpr, a: Wide, b: Wide) -> Wide:
    """For finite numbers. A card's `/` may be 2 ULP off, which only 16-bit results can bear."""
    inverse = 1.0 / (b.high + b.low)
    estimate = (a.high + a.low) * inverse
    if spec.is_precise:
        remainder = tl.fma(-estimate, b.high, a.high) + tl.fma(-estimate, b.low, a.low)
        return Wide(estimate, remainder * inverse)
    else:
        return widen(estimate)
