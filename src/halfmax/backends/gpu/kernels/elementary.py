"""exp, log1p and tanh. `tl.exp` rounds its argument's product with log2(e), which alone costs tens of ULP."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.kernels.wide import Wide, plus
from halfmax.backends.gpu.loops.job import Numbers


class Frame(NamedTuple):
    """An exponential in this frame is exp((x - offset) / temperature) / 2**shift, and neither step rounds."""

    offset: Any
    shift: Any


@triton.jit
def frame_at(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor) -> Frame:
    """The one in which `peak` gives about 1. Near peaks share an offset, so their frames differ by a power of two."""
    top = finite(spec, peak)
    steps = top * numbers.per_step
    on_a_step = finite(spec, nearest(spec, steps) * numbers.step)
    offset = tl.where(tl.abs(steps) < spec.near_zero, 0.0, tl.where(tl.abs(steps) < spec.rounder / 4, on_a_step, top))
    return Frame(offset, nearest(spec, (top - offset) * numbers.rate))


@triton.jit
def change_of_frame(spec: tl.constexpr, numbers: Numbers, old: Frame, new: Frame) -> tl.tensor:
    """What to multiply an exponential by when its peak rises."""
    return precise_exp(spec, numbers, old.offset, Frame(new.offset, new.shift - old.shift))


@triton.jit
def exp(spec: tl.constexpr, numbers: Numbers, x: tl.tensor, frame: Frame) -> tl.tensor:
    if spec.is_precise:
        return precise_exp(spec, numbers, x, frame)
    else:
        return tl.exp2(tl.fma(x - frame.offset, numbers.rate, -frame.shift))


@triton.jit
def precise_exp(spec: tl.constexpr, numbers: Numbers, x: tl.tensor, frame: Frame) -> tl.tensor:
    """A polynomial, since the card's own exp2 may be 2 ULP off, once in an element and once in its sum."""
    vanishing = (frame.shift - spec.bias) * numbers.per_rate
    distance = tl.maximum(x - frame.offset, vanishing, tl.PropagateNan.ALL)
    rounder = (spec.rounder + spec.bias) - frame.shift
    whole = tl.fma(distance, numbers.rate, rounder)
    fraction = tl.fma(distance, numbers.rate_error, tl.fma(distance, numbers.rate, rounder - whole))
    return _polynomial(spec, fraction, "exp2", 0) * _from_exponent_field(spec, whole)


@triton.jit
def log1p(spec: tl.constexpr, number: Wide) -> tl.tensor:
    """Of a finite number that is not negative."""
    total = plus(number, tl.full((), 1, spec.compute))
    exponent = exponent_of(spec, total.high * 2.0**0.5)
    f = tl.fma(total.high, power_of_two(spec, -exponent), constant(spec, -1.0))
    # With s = f / (f + 2), log(1 + f) is 2 atanh(s), which is f less a small part that can bear the errors of s.
    s, half_square = f / (f + 2.0), 0.5 * f * f
    tail = tl.fma(exponent, constant(spec, spec.ln2_low), total.low / total.high)
    shortfall = half_square - tl.fma(s, half_square + _polynomial(spec, s * s, "log", 0), tail)
    return tl.fma(exponent, constant(spec, spec.ln2_high), f - shortfall)


@triton.jit
def tanh_and_slope(spec: tl.constexpr, x: tl.tensor) -> tl.tuple:
    """tanh(x) and its derivative, each with a small relative error."""
    rate = constant(spec, -2 * spec.log2_e)
    size = tl.minimum(tl.abs(x), spec.bias / (2 * spec.log2_e), tl.PropagateNan.ALL)
    rounder = constant(spec, spec.rounder + spec.bias)
    whole = tl.fma(size, rate, rounder)
    fraction = tl.fma(size, constant(spec, -2 * spec.log2_e_error), tl.fma(size, rate, rounder - whole))
    power, growth = _from_exponent_field(spec, whole), fraction * _polynomial(spec, fraction, "exp2", 1)
    # exp(-2 |x|), and 1 less that, which does not cancel because 2**fraction - 1 is known on its own.
    decay, complement = tl.fma(growth, power, power), tl.fma(-growth, power, 1.0 - power)
    inverse = 1.0 / (1.0 + decay)
    estimate = complement * inverse
    tanh = tl.fma(tl.fma(-estimate, decay, complement - estimate), inverse, estimate)
    return tl.where(x < 0.0, -tanh, tanh), 4.0 * decay * inverse * inverse


@triton.jit
def exponent_of(spec: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """Within the range in which the power of two and its inverse are both normal."""
    field = (tl.abs(x).to(spec.bits, bitcast=True) >> spec.fraction_bits).to(tl.int32)
    return tl.minimum(tl.maximum(field.to(spec.compute) - spec.bias, 1.0 - spec.bias), spec.bias - 1.0)


@triton.jit
def power_of_two(spec: tl.constexpr, exponent: tl.tensor) -> tl.tensor:
    return _from_exponent_field(spec, exponent + (spec.rounder + spec.bias))


@triton.jit
def nearest(spec: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return (x + spec.rounder) - spec.rounder


@triton.jit
def finite(spec: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -spec.largest), spec.largest)


@triton.jit
def constant(spec: tl.constexpr, value: tl.constexpr) -> tl.tensor:
    """`tl.fma` would round a Python float to float32."""
    return tl.full((), value, spec.compute)


@triton.jit
def _from_exponent_field(spec: tl.constexpr, whole: tl.tensor) -> tl.tensor:
    """The power of two whose exponent field is the low bits of `whole`. A field of 0 gives exactly 0."""
    return (whole.to(spec.bits, bitcast=True) << spec.fraction_bits).to(spec.compute, bitcast=True)


@triton.jit
def _polynomial(spec: tl.constexpr, x: tl.tensor, name: tl.constexpr, dropped: tl.constexpr) -> tl.tensor:
    """Without its `dropped` lowest terms, and divided by x that many times."""
    coefficients: tl.constexpr = spec.exp2_coefficients if name == "exp2" else spec.log_coefficients
    value = constant(spec, coefficients[0])
    for index in tl.static_range(1, len(coefficients) - dropped):
        value = tl.fma(value, x, constant(spec, coefficients[index]))
    return value
