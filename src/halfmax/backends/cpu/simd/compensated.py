"""Compensated arithmetic: sums and products that keep their rounding errors."""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import fma, upper_half, where
from halfmax.backends.cpu.simd.types import Vec


class Compensated(NamedTuple):
    """The number high + low, where `low` collects the rounding errors of `high`."""

    high: Vec
    low: Vec


@kernel
def two_sum(a: Vec, b: Vec) -> Compensated:
    """a + b, and its rounding error (Knuth)."""
    total = a + b
    from_b = total - a
    return Compensated(total, (a - (total - from_b)) + (b - from_b))


@kernel
def plus(number: Compensated, term: Vec) -> Compensated:
    total = two_sum(number.high, term)
    return Compensated(total.high, number.low + total.low)


@kernel
def add(a: Compensated, b: Compensated) -> Compensated:
    total = plus(Compensated(a.high, a.low + b.low), b.high)
    high = rounded(total)
    return Compensated(high, total.low - (high - total.high))


@kernel
def scaled(number: Compensated, factor: Vec) -> Compensated:
    return Compensated(number.high * factor, number.low * factor)


@kernel
def rounded(number: Compensated) -> Vec:
    total = number.high + number.low
    return where(total == total, total, number.high)  # If `high` is infinite, `low` is NaN.


@kernel
def split_fma(a: Vec, b: Vec, c: Vec) -> Vec:
    """a * b + c where the two nearly cancel, for targets whose `fma` rounds the product (Dekker)."""
    a_upper, b_upper = upper_half(a), upper_half(b)
    a_lower, b_lower = a - a_upper, b - b_upper
    return fma(a_upper, b_upper, c) + fma(a_upper, b_lower, fma(a_lower, b_upper, a_lower * b_lower))


@kernel
def product_error(a: Vec, b: Vec, c: Vec) -> Vec:
    """Like `split_fma`, but exact if c is minus the rounded product. For any other c it rounds more often."""
    a_upper, b_upper = upper_half(a), upper_half(b)
    a_lower, b_lower = a - a_upper, b - b_upper
    return fma(a_lower, b_lower, fma(a_lower, b_upper, fma(a_upper, b_lower, fma(a_upper, b_upper, c))))


@kernel
def plain_sum(a: Vec, b: Vec) -> Vec:
    return a + b
