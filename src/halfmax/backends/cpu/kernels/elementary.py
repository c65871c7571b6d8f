"""exp, log1p and tanh on vectors. tests/cpu/test_elementary.py checks the error bound that each one states."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.args import Args, Rates
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.loops.config import Config, MathConfig
from halfmax.backends.cpu.simd.arithmetic import (
    exponent_field,
    fma,
    fractional_part,
    low_bits_as_exponent,
    maximum,
    minimum,
    polynomial,
    splat,
    times_two_to_floor,
    where,
)
from halfmax.backends.cpu.simd.compensated import Compensated, two_sum
from halfmax.backends.cpu.simd.lanes import all_true
from halfmax.backends.cpu.simd.types import Vec
from halfmax.core.coefficients import EXP2_NARROW, EXP2_NARROW_FROM_ZERO
from halfmax.core.scalars import LN2_HIGH, LN2_LOW, NEAR_ZERO

SQRT2 = math.sqrt(2)


class ExpShift(NamedTuple):
    """Takes the place of subtracting the maximum: each term is exp((x - offset) / temperature) / 2**power.

    x - max would round, which costs up to 64 ULP. The offset is 0, or so near x that x - offset is exact, and
    the power is a whole number that is subtracted from the result's exponent.
    """

    offset: Vec
    power: Vec
    lowest: Vec
    """x - offset is clamped to this, where the result's exponent field is 0 and so the result is exactly 0."""
    rounder: Vec
    """Adding it to a base-2 exponent leaves the result's exponent field in the lowest bits."""


@kernel
def exp_shift(config: MathConfig, rates: Rates, offset: Vec, power: Vec) -> ExpShift:
    bias = config.exponent_bias
    return ExpShift(offset, power, (power - bias) * rates.inv_rate, (config.rounder + bias) - power)


@kernel
def shift_for(config: MathConfig, rates: Rates, row_max: Vec) -> ExpShift:
    """The shift that brings the maximum's term within a factor sqrt(2) of 1.

    Offsets are multiples of `rates.step`, so nearby maxima share one, and their sums differ by an exact power of 2.
    """
    largest = finite(config, row_max)
    steps, offset = largest * rates.inv_step, splat(config.lanes, 0.0)
    if not all_true(abs(steps) < NEAR_ZERO):
        multiple = finite(config, nearest(config, steps) * rates.step)
        offset = where(abs(steps) < NEAR_ZERO, 0.0, where(abs(steps) < config.rounder / 4, multiple, largest))
    return exp_shift(config, rates, offset, nearest(config, (largest - offset) * rates.rate))


@kernel
def rescaling(config: MathConfig, rates: Rates, old: ExpShift, new: ExpShift) -> Vec:
    """The factor that converts a term from the old shift to the new one, whose maximum must be no lower."""
    if all_true(old.offset == new.offset):  # A short cut that gives the same bits.
        return power_of_two(config, maximum(-config.exponent_bias, old.power - new.power))
    shift = exp_shift(config, rates, new.offset, new.power - old.power)
    return precise_exp(config, rates, old.offset - new.offset, shift)


@kernel
def exp(config: MathConfig, rates: Rates, distance: Vec, shift: ExpShift) -> Vec:
    """exp(distance / temperature) / 2**shift.power, where `distance` is x - shift.offset.

    It is 2**n * 2**f, for the whole number n nearest the base-2 exponent and a polynomial in the remainder f.
    The error is at most 1.5 ULP (2 without FMA), or 3.1e-6 relatively if the config is not precise.
    """
    if config.is_precise:
        return precise_exp(config, rates, distance, shift)
    if config.lanes.target.is_avx512:  # It has instructions for f = t - floor(t) and for y * 2**floor(t).
        exponent = fma(distance, rates.rate, -shift.power)
        fraction = fractional_part(exponent)
        return times_two_to_floor(polynomial(fraction, EXP2_NARROW_FROM_ZERO), exponent)
    fraction, power = reduce_range(config, maximum(shift.lowest, distance), rates.rate, shift.rounder)
    return polynomial(fraction, EXP2_NARROW) * power


@kernel
def precise_exp(config: MathConfig, rates: Rates, distance: Vec, shift: ExpShift) -> Vec:
    distance = maximum(shift.lowest, distance)  # NaN passes through.
    fraction, power = reduce_range(config, distance, rates.rate, shift.rounder)
    if config.is_precise:  # The short exponential ignores the rate's rounding error, so its `rescaling` must too.
        fraction = fma(distance, rates.rate_error, fraction)
    return polynomial(fraction, config.exp2_coefficients) * power


@kernel
def reduce_range(config: MathConfig, x: Vec, rate: float, rounder: Vec) -> tuple[Vec, Vec]:
    """Range reduction: x * rate = n + f with |f| <= 1/2. Returns f, and 2**n with the shift that `rounder` holds."""
    whole = fma(x, rate, rounder)
    return config.exact_fma(x, splat(config.lanes, rate), rounder - whole), low_bits_as_exponent(whole)


@kernel
def capped(config: Config, args: Args, x: Vec) -> tuple[Vec, Vec]:
    """softcap * tanh(x / softcap), within 6 u relatively, and its derivative. Without a softcap, x and 1.

    tanh(|t|) = (1 - e) / (1 + e) for e = exp(-2 |t|) = 2**n + 2**n * (2**f - 1). With e in those two parts,
    1 - e does not cancel for a small t.
    """
    if not config.has_softcap:
        return x, splat(config.lanes, 1.0)
    bias, rate = config.exponent_bias, args.rates.cap_rate
    fraction, power = reduce_range(config, maximum(-bias / rate, -abs(x)), rate, config.rounder + bias)
    excess = polynomial(fraction, config.expm1_coefficients) * fraction * power
    denominator = (1.0 + power) + excess
    magnitude = ((1.0 - power) - excess) / denominator * args.scalars.softcap
    return where(x < 0.0, -magnitude, magnitude), 4.0 * (power + excess) / (denominator * denominator)


@kernel
def log1p(config: MathConfig, x: Compensated) -> Vec:
    """log(1 + x) for a finite x >= 0, within 1.5 ULP.

    With 1 + x = 2**n * (1 + f), it is n * ln(2) + 2 * atanh(s) for s = f / (f + 2). As in fdlibm, the second term
    is computed as f minus a small correction.
    """
    total, lost = two_sum(x.high, splat(config.lanes, 1.0))
    exponent = exponent_of(config, total * SQRT2)
    f = total * power_of_two(config, -exponent) - 1.0
    s = f / (f + 2.0)
    half_square = 0.5 * f * f
    small = fma(exponent, LN2_LOW, (lost + x.low) / total)
    correction = half_square - fma(s, half_square + polynomial(s * s, config.log_coefficients), small)
    return fma(exponent, LN2_HIGH, f - correction)


@kernel
def exponent_of(config: MathConfig, magnitude: Vec) -> Vec:
    return exponent_field(magnitude) - config.exponent_bias


@kernel
def power_of_two(config: MathConfig, exponent: Vec) -> Vec:
    return low_bits_as_exponent(exponent + (config.rounder + config.exponent_bias))


@kernel
def nearest(config: MathConfig, x: Vec) -> Vec:
    return (x + config.rounder) - config.rounder


@kernel
def clamped(x: Vec, limit: float) -> Vec:
    """x within [-limit, limit]. NaN passes through."""
    return minimum(limit, maximum(-limit, x))


@kernel
def finite(config: MathConfig, x: Vec) -> Vec:
    return clamped(x, config.largest)
