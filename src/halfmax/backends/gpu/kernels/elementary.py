"""exp, log1p and tanh. `tl.exp` will not do: it rounds x * log2(e), which alone costs tens of ULP.

The error bounds here are tested in tests/gpu/test_elementary.py. u is 2**-24, or 2**-53 in float64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.args import Args
from halfmax.backends.gpu.config import Config
from halfmax.backends.gpu.kernels.compensated import Compensated, plus
from halfmax.core import scalars

INF, NAN = tl.constexpr(float("inf")), tl.constexpr(float("nan"))
NEAR_ZERO, LN2_HIGH, LN2_LOW = map(tl.constexpr, (scalars.NEAR_ZERO, scalars.LN2_HIGH, scalars.LN2_LOW))


class ExpShift(NamedTuple):
    """Stands in for subtracting the row's maximum, which would round: exp((x - offset) / temperature) / 2**power."""

    offset: tl.tensor
    """0, or so near the maximum that x - offset is exact for every x that matters."""
    power: tl.tensor


@triton.jit
def shift_for(config: Config, args: Args, row_max: tl.tensor) -> ExpShift:
    """The shift that makes exp(row_max) about 1. Close maxima share an offset, so rescaling between them is exact."""
    top = clamped(row_max, config.largest)
    steps = top * args.derived.inv_step
    on_grid = clamped(nearest(config, steps) * args.derived.step, config.largest)
    offset = tl.where(tl.abs(steps) < NEAR_ZERO, 0.0, tl.where(tl.abs(steps) < config.rounder / 4, on_grid, top))
    return ExpShift(offset, nearest(config, (top - offset) * args.derived.rate))


@triton.jit
def rescaling(config: Config, args: Args, old: ExpShift, new: ExpShift) -> tl.tensor:
    """The factor that takes an exponential from the `old` shift to the `new` one."""
    return precise_exp(config, args, old.offset, ExpShift(new.offset, new.power - old.power))


@triton.jit
def exp(config: Config, args: Args, x: tl.tensor, shift: ExpShift) -> tl.tensor:
    """The shifted exponential. The hardware's exp2 may be 2 ULP off, which only 16-bit results can afford."""
    if config.is_precise:
        return precise_exp(config, args, x, shift)
    else:
        return tl.exp2(tl.fma(x - shift.offset, args.derived.rate, -shift.power))


@triton.jit
def precise_exp(config: Config, args: Args, x: tl.tensor, shift: ExpShift) -> tl.tensor:
    """2**whole times a polynomial for 2**fraction, within 2 u. A result below the normal range may be 0."""
    rate = args.derived.rate
    underflow = (shift.power - config.exponent_bias) * args.derived.inv_rate
    distance = tl.maximum(x - shift.offset, underflow, tl.PropagateNan.ALL)
    rounder = (config.rounder + config.exponent_bias) - shift.power
    whole = tl.fma(distance, rate, rounder)
    fraction = tl.fma(distance, args.derived.rate_error, tl.fma(distance, rate, rounder - whole))
    return _polynomial(config, fraction, "exp2", 0) * _from_exponent_field(config, whole)


@triton.jit
def log1p(config: Config, number: Compensated) -> tl.tensor:
    """log(1 + number) for a finite number >= 0, within 2 ULP."""
    total = plus(number, constant(config, 1.0))
    exponent = exponent_of(config, total.high * 2.0**0.5)
    f = tl.fma(total.high, power_of_two(config, -exponent), constant(config, -1.0))
    # log(1 + f) = 2 atanh(s) with s = f / (f + 2). Written as f - correction, the errors of s touch only a small term.
    s, half_square = f / (f + 2.0), 0.5 * f * f
    tail = tl.fma(exponent, constant(config, LN2_LOW), total.low / total.high)
    correction = half_square - tl.fma(s, half_square + _polynomial(config, s * s, "log", 0), tail)
    return tl.fma(exponent, constant(config, LN2_HIGH), f - correction)


@triton.jit
def tanh_and_slope(config: Config, x: tl.tensor) -> tl.tuple:
    """tanh(x) = (1 - e) / (1 + e) with e = exp(-2 |x|), within 3 ULP; and its derivative, within 16 u."""
    rate = constant(config, -2 * config.log2_e)
    size = tl.minimum(tl.abs(x), config.exponent_bias / (2 * config.log2_e), tl.PropagateNan.ALL)
    rounder = constant(config, config.rounder + config.exponent_bias)
    whole = tl.fma(size, rate, rounder)
    fraction = tl.fma(size, constant(config, -2 * config.log2_e_error), tl.fma(size, rate, rounder - whole))
    # e = power * (1 + growth). Having growth = 2**fraction - 1 on its own keeps 1 - e from cancelling.
    power, growth = _from_exponent_field(config, whole), fraction * _polynomial(config, fraction, "exp2", 1)
    e, one_minus_e = tl.fma(growth, power, power), tl.fma(-growth, power, 1.0 - power)
    inverse = 1.0 / (1.0 + e)
    estimate = one_minus_e * inverse
    tanh = tl.fma(tl.fma(-estimate, e, one_minus_e - estimate), inverse, estimate)
    return tl.where(x < 0.0, -tanh, tanh), 4.0 * e * inverse * inverse


@triton.jit
def exponent_of(config: Config, x: tl.tensor) -> tl.tensor:
    """floor(log2(|x|)) as a float, clamped so that 2**exponent and 2**-exponent are both normal."""
    field = (tl.abs(x).to(config.bits, bitcast=True) >> config.fraction_bits).to(tl.int32)
    return clamped(field.to(config.compute) - config.exponent_bias, config.exponent_bias - 1.0)


@triton.jit
def power_of_two(config: Config, exponent: tl.tensor) -> tl.tensor:
    return _from_exponent_field(config, exponent + (config.rounder + config.exponent_bias))


@triton.jit
def nearest(config: Config, x: tl.tensor) -> tl.tensor:
    """x rounded to a whole number, for |x| < rounder / 3."""
    return (x + config.rounder) - config.rounder


@triton.jit
def clamped(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -limit), limit)


@triton.jit
def constant(config: Config, value: tl.constexpr) -> tl.tensor:
    """A constant in the compute format. `tl.fma` would round a Python float to float32."""
    return tl.full((), value, config.compute)


@triton.jit
def _from_exponent_field(config: Config, whole: tl.tensor) -> tl.tensor:
    """The power of two whose exponent field is the low bits of `whole`. A field of 0 gives exactly 0."""
    return (whole.to(config.bits, bitcast=True) << config.fraction_bits).to(config.compute, bitcast=True)


@triton.jit
def _polynomial(config: Config, x: tl.tensor, name: tl.constexpr, lowest: tl.constexpr) -> tl.tensor:
    """sum(coefficients[k] * x**(k - lowest)) over k >= lowest, by Horner's rule."""
    coefficients: tl.constexpr = config.exp2_coefficients if name == "exp2" else config.log_coefficients
    value = constant(config, coefficients[len(coefficients) - 1])
    for k in tl.static_range(len(coefficients) - 2, lowest - 1, -1):
        value = tl.fma(value, x, constant(config, coefficients[k]))
    return value
