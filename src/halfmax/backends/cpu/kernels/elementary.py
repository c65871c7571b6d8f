"""exp and log1p, within 1.5 ULP, and tanh, within 4. For 16-bit results exp is within 3e-6."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.kernels.exact import two_sum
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
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.lanes import all_true
from halfmax.backends.cpu.simd.types import Vec
from halfmax.core.coefficients import EXP2_NARROW, EXP2_NARROW_FROM_ZERO
from halfmax.core.scalars import LN2_HIGH, LN2_LOW, NEAR_ZERO

SQRT2 = math.sqrt(2)


class Frame(NamedTuple):
    """The scale of a row's exponentials: each is exp((x - offset) / temperature) / 2**shift.

    Subtracting the maximum would round, which costs up to 64 ULP. Here the subtraction is exact: the offset
    is 0 or very near x, and the shift is a whole number that goes straight into the exponent.
    """

    offset: Vec
    shift: Vec
    lowest: Vec
    """The distance from the offset at which the exponent field is 0, which makes the exponential exactly 0."""
    rounder: Vec
    """Adding it to an exponent leaves the biased, shifted whole part in the lowest bits."""


@kernel
def frame_of(job: Job, offset: Vec, shift: Vec) -> Frame:
    return Frame(offset, shift, (shift - job.bias) * job.per_rate, (job.rounder + job.bias) - shift)


@kernel
def frame_at(job: Job, peak: Vec) -> Frame:
    """The frame in which the exponential of `peak` is about 1.

    Nearby peaks share an offset, so that moving a sum between their frames is exact.
    """
    top = finite(job, peak)
    steps = top * job.per_step
    offset = splat(job.lanes, 0.0)
    if not all_true(abs(steps) < NEAR_ZERO):
        far = where(abs(steps) < job.rounder / 4, finite(job, nearest(job, steps) * job.step), top)
        offset = where(abs(steps) < NEAR_ZERO, 0.0, far)
    return frame_of(job, offset, nearest(job, (top - offset) * job.rate))


@kernel
def change_of_frame(job: Job, old: Frame, new: Frame) -> Vec:
    """The factor that takes an exponential from one frame to that of a peak no lower."""
    if all_true(old.offset == new.offset):  # The same bits, sooner.
        return power_of_two(job, maximum(-job.bias, old.shift - new.shift))
    return precise_exp(job, old.offset - new.offset, frame_of(job, new.offset, new.shift - old.shift))


@kernel
def exp_in(job: Job, x: Vec, frame: Frame) -> Vec:
    return job.exp(job, x - frame.offset, frame)


@kernel
def precise_exp(job: Job, distance: Vec, frame: Frame) -> Vec:
    """Like each `job.exp`, it takes the distance from the frame's offset."""
    distance, fraction, power = _split_exponent(job, distance, frame)
    return polynomial(fma(distance, job.rate_error, fraction), job.exp2_coefficients) * power


@kernel
def narrow_exp(job: Job, distance: Vec, frame: Frame) -> Vec:
    _, fraction, power = _split_exponent(job, distance, frame)
    return polynomial(fraction, EXP2_NARROW) * power


@kernel
def narrow_exp_avx512(job: Job, distance: Vec, frame: Frame) -> Vec:
    exponent = fma(distance, job.rate, -frame.shift)
    return times_two_to_floor(polynomial(fractional_part(exponent), EXP2_NARROW_FROM_ZERO), exponent)


@kernel
def _split_exponent(job: Job, distance: Vec, frame: Frame) -> tuple[Vec, Vec, Vec]:
    distance = maximum(frame.lowest, distance)  # NaN passes through.
    whole = fma(distance, job.rate, frame.rounder)
    fraction = job.exact_fma(distance, splat(job.lanes, job.rate), frame.rounder - whole)
    return distance, fraction, low_bits_as_exponent(whole)


@kernel
def capped(job: Job, x: Vec) -> tuple[Vec, Vec]:
    """softcap * tanh(x / softcap), and its derivative, from exp(-2 |x| / softcap) = power + excess."""
    if not job.caps:
        return x, splat(job.lanes, 1.0)
    distance, rounder = maximum(-job.bias / job.cap_rate, -abs(x)), job.rounder + job.bias
    whole = fma(distance, job.cap_rate, rounder)
    fraction = job.exact_fma(distance, splat(job.lanes, job.cap_rate), rounder - whole)
    power = low_bits_as_exponent(whole)
    excess = polynomial(fraction, job.expm1_coefficients) * fraction * power
    denominator = (1.0 + power) + excess
    magnitude = ((1.0 - power) - excess) / denominator * job.softcap
    return where(x < 0.0, -magnitude, magnitude), 4.0 * (power + excess) / (denominator * denominator)


@kernel
def log1p(job: Job, high: Vec, low: Vec) -> Vec:
    """log(1 + high + low), for a finite, non-negative `high` and a far smaller `low`."""
    total, lost = two_sum(high, splat(job.lanes, 1.0))
    exponent = exponent_of(job, total * SQRT2)
    f = total * power_of_two(job, -exponent) - 1.0
    # log(1 + f) = 2 atanh(s), arranged as f minus a small correction.
    s = f / (f + 2.0)
    half_square = 0.5 * f * f
    small = fma(exponent, LN2_LOW, (lost + low) / total)
    correction = half_square - fma(s, half_square + polynomial(s * s, job.log_coefficients), small)
    return fma(exponent, LN2_HIGH, f - correction)


@kernel
def exponent_of(job: Job, magnitude: Vec) -> Vec:
    return exponent_field(magnitude) - job.bias


@kernel
def power_of_two(job: Job, exponent: Vec) -> Vec:
    return low_bits_as_exponent(exponent + (job.rounder + job.bias))


@kernel
def nearest(job: Job, x: Vec) -> Vec:
    return (x + job.rounder) - job.rounder


@kernel
def finite(job: Job, x: Vec) -> Vec:
    return minimum(job.largest, maximum(-job.largest, x))
