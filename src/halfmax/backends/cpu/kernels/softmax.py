"""Softmax, log-softmax, and their backward ops and gradients."""

import math
from typing import Any, NamedTuple

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.kernels.base import Basis
from halfmax.backends.cpu.kernels.elementary import (
    ExpShift,
    clamped,
    exp,
    exp_shift,
    exponent_of,
    log1p,
    power_of_two,
    rescaling,
    shift_for,
)
from halfmax.backends.cpu.kernels.statistics import (
    DOMINANT,
    Exponentials,
    Gradients,
    at_scale,
    decay,
    exp_term,
    inverse_of_scale,
    log_probability,
    nan_if_infinite,
    rest_of,
    scale_ratio,
)
from halfmax.backends.cpu.loops.config import Config, Summary
from halfmax.backends.cpu.loops.operands import Tile
from halfmax.backends.cpu.simd.arithmetic import fma, minimum, splat, where
from halfmax.backends.cpu.simd.compensated import Compensated, plus, rounded, scaled, two_sum
from halfmax.backends.cpu.simd.lanes import all_true
from halfmax.backends.cpu.simd.types import Vec


class Normaliser(NamedTuple):
    inv_sum: Compensated
    shift: ExpShift
    dy: Vec
    """Only for the gradient of logsumexp: the row's upstream gradient."""


class Softmax(Exponentials):
    overlaps = True
    conclusion = Normaliser

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> Normaliser:
        inv_sum = reciprocal(config, summary.sums[0], summary.row_max)
        return Normaliser(inv_sum, final_shift(config, args, summary), summary.row_max)

    @method
    def for_part(config: Config, args: Args, row: Normaliser, part: Summary) -> Normaliser:
        return Normaliser(scaled(row.inv_sum, _part_factor(config, args, part, row.shift)), row.shift, row.dy)

    @method
    def finish(config: Config, args: Args, row: Normaliser, x: Vec, _: Vec) -> Vec:
        return probability(config, args, row, x)


class LogNormaliser(NamedTuple):
    max_times_headroom: Vec
    log_sum: Vec


class LogSoftmax(Exponentials):
    omitted_terms = 1
    masked_result = -math.inf
    conclusion = LogNormaliser

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> LogNormaliser:
        log_sum = log1p(config, rest_of(config, summary)) + nan_if_infinite(summary.row_max)
        return LogNormaliser(summary.row_max * args.rates.headroom, log_sum)

    @method
    def finish(config: Config, args: Args, row: LogNormaliser, x: Vec, _: Vec) -> Vec:
        return log_probability(args.rates, x, row.max_times_headroom, row.log_sum)


class Total(NamedTuple):
    """A row's sum(y * (dy - pivot)) and its pivot (see `SoftmaxGradient`), both times its `scale`."""

    value: Vec
    pivot: Vec
    scale: Vec
    inv_scale: Vec


class SoftmaxBackward(Gradients):
    """y * (dy - sum(y * dy))."""

    overlaps, prefetches = True, False
    conclusion = Total

    @method
    def terms(config: Config, args: Args, basis: Basis, is_scaled: bool, y: Vec, dy: Vec) -> tuple[Vec, ...]:
        return (y * at_scale(config, basis, is_scaled, dy),)

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> Total:
        return Total(rounded(summary.sums[0]), splat(config.lanes, 0.0), summary.scale, inverse_of_scale(summary.scale))

    @method
    def finish(config: Config, args: Args, row: Total, y: Vec, dy: Vec) -> Vec:
        return y * fma(dy, row.scale, -row.value) * row.inv_scale if config.may_overflow else y * (dy - row.value)


class SoftmaxGradient(SoftmaxBackward):
    """The backward formula with dy - pivot in place of dy, which changes nothing since sum(y) = 1.

    The pivot is the dy of the class with y > DOMINANT, or 0 if none. That class drops out of sum(y * (dy - pivot)),
    so its gradient keeps its precision as its y nears 1.
    """

    sum_count = 3
    plain_terms = 6

    @method
    def terms(config: Config, args: Args, basis: Basis, is_scaled: bool, y: Vec, dy: Vec) -> tuple[Vec, ...]:
        is_winner, dy = y > DOMINANT, at_scale(config, basis, is_scaled, dy)
        others = where(is_winner, 0.0, y)
        return others * dy, where(is_winner, dy, 0.0), others

    @method
    def magnitude(summary: Summary) -> Vec:
        return abs(summary.sums[0].high) + abs(summary.sums[1].high)

    @method
    def rebased(config: Config, args: Args, part: Summary, row_max: Vec, scale: Vec) -> tuple[Any, Any]:
        (products, pivot, others), ratio = part.sums, scale_ratio(part, scale)
        return part.max_terms, (scaled(products, ratio), scaled(pivot, ratio), others)

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> Total:
        products, pivot, others = summary.sums
        total = fma(-pivot.high, rounded(others), rounded(products))
        return Total(total, pivot.high, summary.scale, inverse_of_scale(summary.scale))

    @method
    def finish(config: Config, args: Args, row: Total, y: Vec, dy: Vec) -> Vec:
        if _is_unscaled(config, args, row.scale):
            return y * ((dy - row.pivot) - row.value)
        if config.may_overflow:
            return by_logits(config, args, y * (fma(dy, row.scale, -row.pivot) - row.value) * row.inv_scale)
        return by_logits(config, args, y * ((dy - row.pivot) - row.value))


class ShiftedTotal(NamedTuple):
    """-sum(dy) * scale = mantissa / 2**shift.power. With that shift, exp(y) overflows from `max_y` on."""

    mantissa: Vec
    shift: ExpShift
    max_y: Vec
    scale: Vec
    inv_scale: Vec


class LogSoftmaxBackward(Gradients):
    """dy - exp(y) * sum(dy). The sum's exponent moves into exp(y), which then overflows only if the product does."""

    overlaps, prefetches = True, False
    conclusion = ShiftedTotal

    @method
    def terms(config: Config, args: Args, basis: Basis, is_scaled: bool, y: Vec, dy: Vec) -> tuple[Vec]:
        return (at_scale(config, basis, is_scaled, dy),)

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> ShiftedTotal:
        total, scale = rounded(summary.sums[0]), summary.scale
        power = clamped(1.0 - exponent_of(config, abs(total)), config.exponent_bias - 1.0)
        shift = exp_shift(config, args.rates, splat(config.lanes, 0.0), power)
        max_y = (power + (config.exponent_bias + 1.0)) * args.rates.inv_rate
        return ShiftedTotal(-total * power_of_two(config, power), shift, max_y, scale, inverse_of_scale(scale))

    @method
    def finish(config: Config, args: Args, row: ShiftedTotal, y: Vec, dy: Vec) -> Vec:
        term = exp(config, args.rates, minimum(row.max_y, y), row.shift)
        if config.may_overflow:
            return fma(term, row.mantissa, dy * row.scale) * row.inv_scale
        return fma(term, row.mantissa, dy)


class Slope(NamedTuple):
    """gradient * scale is `winner` where the exponential `term` > threshold, and else dy * scale + term * factor."""

    factor: Vec
    threshold: Vec
    winner: Vec
    scale: Vec
    inv_scale: Vec
    shift: ExpShift


class LogSoftmaxGradient(Gradients, Exponentials):
    """dy - p * sum(dy), from the logits. For the winner it is dy * (1 - p) - p * (the others' dy), with no cancelling.

    So the largest exponential and its element's dy are both kept out of the sums.
    """

    sum_count = omitted_terms = 2
    overlaps = True
    conclusion = Slope

    @method
    def terms(config: Config, args: Args, basis: Basis, is_extreme: bool, x: Vec, dy: Vec) -> tuple[Vec, ...]:
        return exp_term(config, args, basis, is_extreme, x), at_scale(config, basis, is_extreme, dy)

    @method
    def magnitude(summary: Summary) -> Vec:
        return abs(summary.sums[1].high) + abs(summary.max_terms[1])

    @method
    def rebased(config: Config, args: Args, part: Summary, row_max: Vec, scale: Vec) -> tuple[Any, Any]:
        factor, ratio = decay(config, args, part.row_max, row_max), scale_ratio(part, scale)
        max_terms = part.max_terms[0] * factor, part.max_terms[1] * ratio
        return max_terms, (scaled(part.sums[0], factor), scaled(part.sums[1], ratio))

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> Slope:
        (other_terms, other_dy), (max_term, max_dy), scale = summary.sums, summary.max_terms, summary.scale
        total = rounded(plus(other_terms, max_term)) + nan_if_infinite(summary.row_max)
        factor = -rounded(plus(other_dy, max_dy)) / total
        winner = fma(max_dy, rounded(other_terms), -max_term * rounded(other_dy)) / total
        shift = final_shift(config, args, summary)
        return Slope(factor, DOMINANT * total, winner, scale, inverse_of_scale(scale), shift)

    @method
    def for_part(config: Config, args: Args, row: Slope, part: Summary) -> Slope:
        factor = _part_factor(config, args, part, row.shift)
        return Slope(row.factor * factor, row.threshold / factor, row.winner, row.scale, row.inv_scale, row.shift)

    @method
    def finish(config: Config, args: Args, row: Slope, x: Vec, dy: Vec) -> Vec:
        term = _term(config, args, row.shift, x)
        if _is_unscaled(config, args, row.scale):
            return where(term > row.threshold, row.winner, fma(term, row.factor, dy))
        gradient = fma(term, row.factor, dy * row.scale if config.may_overflow else dy)
        gradient = where(term > row.threshold, row.winner, gradient)
        return by_logits(config, args, gradient * row.inv_scale if config.may_overflow else gradient)


@kernel
def _is_unscaled(config: Config, args: Args, scale: Vec) -> bool:
    """Whether scale and temperature are both 1. Always False where lanes are rows, as the test would cost too much."""
    if config.finisher.lanes_are_rows:
        return False
    return (args.rates.inv_temperature * args.rates.x_factor == 1.0) & all_true(scale == 1.0)


@kernel
def by_logits(config: Config, args: Args, gradient: Vec) -> Vec:
    """The chain rule for z = x / temperature + bias: dx = dz / temperature, or dbias = dz."""
    return gradient * (args.rates.inv_temperature * args.rates.x_factor) if config.operands.dx.is_given else gradient


@kernel
def reciprocal(config: Config, total: Compensated, row_max: Vec) -> Compensated:
    """1 / total, or NaN if the maximum is infinite. In one float, total * (1 / total) would not always be 1."""
    if not config.is_precise:
        return Compensated(1.0 / total.high + nan_if_infinite(row_max), splat(config.lanes, 0.0))
    high, low = two_sum(total.high, total.low)
    # Without FMA, term * high and term * low both round. A high part that is a few ULP short, and a low part that
    # is 0.5% long, make sure that a term equal to the total still gives 1. That 0.5% is under 0.03 ULP of a result.
    inverse = (1.0 - 2.0 / config.rounder) / high
    shortfall = config.exact_fma(-inverse, high, splat(config.lanes, 1.0)) - inverse * low
    return Compensated(inverse + nan_if_infinite(row_max), 1.005 * inverse * shortfall)


@kernel
def probability(config: Config, args: Args, row: Normaliser, x: Vec) -> Vec:
    term = _term(config, args, row.shift, x)
    return fma(term, row.inv_sum.high, term * row.inv_sum.low) if config.is_precise else term * row.inv_sum.high


@kernel
def final_shift(config: Config, args: Args, summary: Summary) -> ExpShift:
    """A short row keeps its terms, so its shift is never read and need not be computed."""
    row_max = summary.row_max
    return shift_for(config, args.rates, row_max) if config.is_long else ExpShift(row_max, row_max, row_max, row_max)


@kernel
def _term(config: Config, args: Args, shift: ExpShift, x: Vec) -> Vec:
    """With kept terms, `finish` is given the term itself in place of x."""
    return x if config.keeps_terms else exp(config, args.rates, x - shift.offset, shift)


@kernel
def _part_factor(config: Config, args: Args, part: Summary, shift: ExpShift) -> Vec:
    return rescaling(config, args.rates, shift_for(config, args.rates, part.row_max), shift)
