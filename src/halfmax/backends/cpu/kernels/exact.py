"""Arithmetic that keeps what rounding loses. A wide number is a pair (high, low) that stands for their sum."""

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import fma, upper_half, where
from halfmax.backends.cpu.simd.types import Vec


@kernel
def two_sum(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """a + b, and its rounding error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@kernel
def add_to_wide(high: Vec, low: Vec, term: Vec) -> tuple[Vec, Vec]:
    total, error = two_sum(high, term)
    return total, low + error


@kernel
def rounded(high: Vec, low: Vec) -> Vec:
    total = high + low
    return where(total == total, total, high)  # Beside an infinite sum, the error is NaN.


@kernel
def add_wide(a_high: Vec, a_low: Vec, b_high: Vec, b_low: Vec) -> tuple[Vec, Vec]:
    high, low = add_to_wide(a_high, a_low + b_low, b_high)
    total = rounded(high, low)
    return total, low - (total - high)


@kernel
def split_fma(a: Vec, b: Vec, c: Vec) -> Vec:
    """a * b + c where the two nearly cancel, for targets whose `fma` rounds the product (Dekker)."""
    a_upper, b_upper = upper_half(a), upper_half(b)
    a_lower, b_lower = a - a_upper, b - b_upper
    return fma(a_upper, b_upper, c) + fma(a_upper, b_lower, fma(a_lower, b_upper, a_lower * b_lower))
