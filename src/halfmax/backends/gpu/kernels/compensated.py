"""Compensated (double-word) arithmetic, which carries each rounding error in a second float."""

from typing import NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.config import Config


class Compensated(NamedTuple):
    """The number high + low."""

    high: tl.tensor
    low: tl.tensor


@triton.jit
def compensated(x: tl.tensor) -> Compensated:
    return Compensated(x, tl.full(x.shape, 0, x.dtype))


@triton.jit
def two_sum(a: tl.tensor, b: tl.tensor) -> Compensated:
    """a + b exactly, by Knuth's TwoSum."""
    high = a + b
    share_of_b = high - a
    return Compensated(high, (a - (high - share_of_b)) + (b - share_of_b))


@triton.jit
def plus(a: Compensated, b: tl.tensor) -> Compensated:
    total = two_sum(a.high, b)
    return Compensated(total.high, a.low + total.low)


@triton.jit
def add(a: Compensated, b: Compensated) -> Compensated:
    return plus(Compensated(a.high, a.low + b.low), b.high)


@triton.jit
def scaled(number: Compensated, factor: tl.tensor) -> Compensated:
    return Compensated(number.high * factor, number.low * factor)


@triton.jit
def either(condition: tl.tensor, a: Compensated, b: Compensated) -> Compensated:
    return Compensated(tl.where(condition, a.high, b.high), tl.where(condition, a.low, b.low))


@triton.jit
def rounded(number: Compensated) -> tl.tensor:
    """As one float. If `high` is infinite then `low` is NaN, and is left out."""
    return tl.where(number.low == number.low, number.high + number.low, number.high)


@triton.jit
def normalised(number: Compensated) -> Compensated:
    """The same number, with as little as possible in `low`."""
    high = rounded(number)
    return Compensated(high, number.low - (high - number.high))


@triton.jit
def quotient(config: Config, a: Compensated, b: Compensated) -> Compensated:
    """a / b for finite numbers. A GPU's float32 `/` may be 2 ULP off, so precise results get a Newton step."""
    inverse = 1.0 / (b.high + b.low)
    estimate = (a.high + a.low) * inverse
    if config.is_precise:
        remainder = tl.fma(-estimate, b.high, a.high) + tl.fma(-estimate, b.low, a.low)
        return Compensated(estimate, remainder * inverse)
    else:
        return compensated(estimate)
