"""logsumexp, its gradient, and the logarithm of sum(b * exp(x)) for weights of any sign and size."""

import math
from typing import Any

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.kernels.base import Basis, merged
from halfmax.backends.cpu.kernels.elementary import (
    ExpShift,
    clamped,
    exp,
    exp_shift,
    exponent_of,
    log1p,
    nearest,
    power_of_two,
    rescaling,
    shift_for,
)
from halfmax.backends.cpu.kernels.softmax import Normaliser, Softmax, by_logits, final_shift, probability, reciprocal
from halfmax.backends.cpu.kernels.statistics import Exponentials, prepare_exponentials, rest_of
from halfmax.backends.cpu.loops.config import Config, Summary
from halfmax.backends.cpu.loops.operands import Tile, lane_count, load_per_row, store_per_row
from halfmax.backends.cpu.loops.row_scratch import BASIS, SCALE, load_column, load_columns, store_columns
from halfmax.backends.cpu.simd.arithmetic import fma, maximum, splat, where
from halfmax.backends.cpu.simd.compensated import Compensated, rounded, scaled
from halfmax.backends.cpu.simd.types import Vec
from halfmax.core.scalars import LN2_HIGH, LN2_LOW

INF = math.inf


class LogSumExp(Exponentials):
    omitted_terms = 1
    plain_terms = 8  # They err by up to 4.4 u, and the bound has 8 u more than softmax's.

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> None:
        log_sum = log1p(config, rest_of(config, summary))
        result = fma(summary.row_max, args.rates.inv_temperature, log_sum)
        if args.rates.inv_temperature == 1.0:  # Any arithmetic would flush a subnormal maximum to 0.
            result = where(log_sum == 0.0, summary.row_max, result)
        store_per_row(config, args, tile, lane, config.operands.y, result)


class LogSumExpGradient(Softmax):
    """softmax(x) times the row's dy. A row that is all -inf gets zeros."""

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> Normaliser:
        high, low = reciprocal(config, summary.sums[0], summary.row_max)
        is_empty = summary.sums[0].high == 0.0
        dy = where(is_empty, 0.0, load_per_row(config, args, tile, lane, config.operands.dy))
        inv_sum = Compensated(where(is_empty, 0.0, high), where(is_empty, 0.0, low))
        return Normaliser(inv_sum, final_shift(config, args, summary), dy)

    @method
    def finish(config: Config, args: Args, row: Normaliser, x: Vec, _: Vec) -> Vec:
        return by_logits(config, args, probability(config, args, row, x) * row.dy)


class WeightedLogSumExp(Exponentials):
    """With b = m * 2**e, a term is m * exp(x) * 2**e, and e goes into the exponential's shift.

    The shift's offset comes from the row's maximum of x + e * ln(2). For a huge x that addition rounds e away,
    so rows with an offset get their power from a second pass. A summary's `scale` holds the power.
    """

    key_is_input, uses_second_value = False, True

    @method
    def key(config: Config, args: Args, basis: Basis, x: Vec, b: Vec) -> Vec:
        return _unless_special(x, b, fma(_exponent(config, b), args.rates.inv_rate, x))

    @method
    def prepare(config: Config, args: Args, tile: Tile) -> bool:
        if prepare_exponentials(config, args, tile):
            config.tiling.maxima(config, args, tile, _log2_of_term, SCALE)
        for lane in range(0, lane_count(config, args, tile), config.width):
            scale, origin, shift = load_columns(config, args, config.lanes, Basis, BASIS, lane)
            measured = _as_power(config, load_column(config, args, config.lanes, SCALE, lane))
            power = where(shift.offset == 0.0, shift.power, measured)
            store_columns(config, args, BASIS, lane, (scale, origin, shift.offset, power))
            store_columns(config, args, SCALE, lane, power)
        return True

    @method
    def terms(config: Config, args: Args, basis: Basis, has_offset: bool, x: Vec, b: Vec) -> tuple[Vec, ...]:
        exponent = _exponent(config, b)
        shift = exp_shift(config, args.rates, basis.shift.offset, basis.shift.power - exponent)
        term = b * power_of_two(config, -exponent) * exp(config, args.rates, x - shift.offset, shift)
        return (where(b == 0.0, 0.0, where(_unless_special(x, b, 0.0) == INF, b * INF, term)),)

    @method
    def merge(config: Config, args: Args, a: Summary, b: Summary) -> Summary:
        row_max = maximum(a.row_max, b.row_max)
        offset = shift_for(config, args.rates, row_max).offset
        a_power = fma(_shift(config, args, a.row_max, a.scale).offset - offset, args.rates.rate, a.scale)
        b_power = fma(_shift(config, args, b.row_max, b.scale).offset - offset, args.rates.rate, b.scale)
        return merged(config, args, a, b, row_max, _as_power(config, maximum(a_power, b_power)))

    @method
    def rebased(config: Config, args: Args, part: Summary, row_max: Vec, scale: Vec) -> tuple[Any, Any]:
        old, new = _shift(config, args, part.row_max, part.scale), _shift(config, args, row_max, scale)
        return part.max_terms, (scaled(part.sums[0], rescaling(config, args.rates, old, new)),)

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> None:
        total, shift = rounded(summary.sums[0]), _shift(config, args, summary.row_max, summary.scale)
        magnitude, exponent = abs(total), _exponent(config, total)
        mantissa, whole = magnitude * power_of_two(config, -exponent), exponent + shift.power
        small = fma(whole, LN2_LOW, log1p(config, Compensated(mantissa - 1.0, splat(config.lanes, 0.0))))
        logarithm = fma(shift.offset, args.rates.inv_temperature, fma(whole, LN2_HIGH, small))
        logarithm = where(magnitude == 0.0, -INF, where(magnitude == INF, INF, logarithm))
        sign = where(total < 0.0, -1.0, where(total > 0.0, 1.0, total))
        store_per_row(config, args, tile, lane, config.operands.y, where(total < 0.0, math.nan, logarithm))
        store_per_row(config, args, tile, lane, config.operands.log_magnitude, logarithm)
        store_per_row(config, args, tile, lane, config.operands.sign, sign)


@kernel
def _log2_of_term(config: Config, args: Args, basis: Basis, x: Vec, b: Vec) -> Vec:
    return _unless_special(x, b, fma(x - basis.shift.offset, args.rates.rate, _exponent(config, b)))


@kernel
def _unless_special(x: Vec, b: Vec, logarithm: Vec) -> Vec:
    """-inf where the weight is 0, which hides any x, and inf where the term is infinite."""
    return where(b == 0.0, -INF, where(x + where(abs(b) == INF, INF, 0.0) == INF, INF, logarithm))


@kernel
def _as_power(config: Config, log2: Vec) -> Vec:
    """`log2`, clamped and rounded to an integer. Only a row that is empty or has an infinite term is clamped."""
    return nearest(config, clamped(log2, 8 * config.exponent_bias))


@kernel
def _shift(config: Config, args: Args, row_max: Vec, power: Vec) -> ExpShift:
    return exp_shift(config, args.rates, shift_for(config, args.rates, row_max).offset, power)


@kernel
def _exponent(config: Config, number: Vec) -> Vec:
    return clamped(exponent_of(config, abs(number)), config.exponent_bias - 1.0)
