"""The KL and JS divergences, and their gradients. `ops.divergences` gives the method and names the statistics."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.kernels.base import RowKernel
from halfmax.backends.cpu.kernels.elementary import exp, exp_shift, finite, log1p, power_of_two, shift_for
from halfmax.backends.cpu.kernels.statistics import Exponentials, nan_if_infinite, rest_of
from halfmax.backends.cpu.loops.config import Config, Summary
from halfmax.backends.cpu.loops.operands import Tile, lane_count, load_per_row, store_per_row
from halfmax.backends.cpu.loops.row_scratch import BASIS, store_columns
from halfmax.backends.cpu.simd.arithmetic import fma, maximum, minimum, polynomial, splat, where
from halfmax.backends.cpu.simd.compensated import Compensated, rounded, two_sum
from halfmax.backends.cpu.simd.types import Vec

INF = math.inf
SHRINK = 2.0**-10
"""Logits are multiplied by it, so that their differences over a temperature cannot overflow."""
SERIES_SINGLE, SERIES_DOUBLE = (tuple(1 / math.factorial(k) for k in range(2, end)) for end in (11, 20))
"""(exp(d) - 1 - d) / d**2, to a rounding for |d| < 1."""


class Normaliser(Exponentials):
    omitted_terms = 1

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> None:
        store_per_row(config, args, tile, lane, config.operands.row_max, summary.row_max)
        store_per_row(config, args, tile, lane, config.operands.rest, rounded(rest_of(config, summary)))


class Side(NamedTuple):
    """A row's probabilities are exp((logits - offset) / temperature) / 2**power * inv_sum."""

    offset: Vec
    power: Vec
    inv_sum: Vec


class Pair(NamedTuple):
    """Two rows, for which log(q / p) = (q_logits - p_logits - (q_max - p_max)) / temperature - log(q_sum / p_sum)."""

    p: Side
    q: Side
    max_gap: Compensated
    """(q_max - p_max) * SHRINK."""
    log_sum_ratio: Vec


class Element(NamedTuple):
    p: Vec
    q: Vec
    d: Vec
    """log(q / p), or NaN if either logit is -inf."""
    p_times_d: Vec
    """For |d| >= 1. It is 0 if p's logit is -inf, and otherwise -inf if q's is."""


class OnPairs(RowKernel):
    uses_second_value = True
    padding = second_padding = -INF


class KLSums(OnPairs):
    sum_count = 2
    basis = Pair

    @method
    def prepare(config: Config, args: Args, tile: Tile) -> bool:
        for lane in range(0, lane_count(config, args, tile), config.width):
            store_columns(config, args, BASIS, lane, _load_pair(config, args, tile, lane))
        return False

    @method
    def terms(config: Config, args: Args, pair: Pair, _: bool, p_logit: Vec, q_logit: Vec) -> tuple[Vec, ...]:
        element = _element(config, args, pair, p_logit, q_logit)
        difference = _difference(config, element)
        return difference, _kl_term(config, element.p, difference, element.d, element.p_times_d)

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> None:
        excess = rounded(summary.sums[0])
        store_per_row(config, args, tile, lane, config.operands.excess, excess)
        store_per_row(config, args, tile, lane, config.operands.y, _corrected(summary.sums[1], excess))


class Upstream(NamedTuple):
    pair: Pair
    kl: Vec
    """The divergence of the side whose gradient is wanted: from q in KL, and from the mixture in JS."""
    dy: Vec


class KLGradient(OnPairs):
    """By q's logits it is q - p. By p's it is -p * (d + KL), which is NaN if KL is infinite."""

    conclusion = Upstream

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, _: Summary) -> Upstream:
        kl = load_per_row(config, args, tile, lane, config.operands.y)
        dy = load_per_row(config, args, tile, lane, config.operands.dy)
        return Upstream(_load_pair(config, args, tile, lane), kl + nan_if_infinite(kl), dy)

    @method
    def finish(config: Config, args: Args, row: Upstream, p_logit: Vec, q_logit: Vec) -> Vec:
        element = _element(config, args, row.pair, p_logit, q_logit)
        if config.operands.dq_logits.is_given:
            return _difference(config, element) * args.rates.inv_temperature * row.dy
        p_times_d = where(abs(element.d) < 1.0, element.p * element.d, element.p_times_d)
        return fma(element.p, row.kl, p_times_d) * -args.rates.inv_temperature * row.dy


class JSSums(KLSums):
    """KL(p, m) and KL(q, m), where m - p = q_weight * (q - p) and m - q = p_weight * (p - q)."""

    sum_count = 3

    @method
    def terms(config: Config, args: Args, pair: Pair, _: bool, p_logit: Vec, q_logit: Vec) -> tuple[Vec, ...]:
        element = _element(config, args, pair, p_logit, q_logit)
        p, q, difference, mixture = element.p, element.q, _difference(config, element), _mixture(args, element)
        from_p, from_q = difference * args.scalars.q_weight, difference * -args.scalars.p_weight
        p_log, q_log = _log_ratio(config, mixture, p, from_p), _log_ratio(config, mixture, q, from_q)
        return difference, _kl_term(config, p, from_p, p_log, p * p_log), _kl_term(config, q, from_q, q_log, q * q_log)

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> None:
        excess, p_weight, q_weight = rounded(summary.sums[0]), args.scalars.p_weight, args.scalars.q_weight
        p_kl, q_kl = _corrected(summary.sums[1], excess * q_weight), _corrected(summary.sums[2], excess * p_weight)
        store_per_row(config, args, tile, lane, config.operands.excess, excess)
        store_per_row(config, args, tile, lane, config.operands.p_kl, p_kl)
        store_per_row(config, args, tile, lane, config.operands.q_kl, q_kl)
        store_per_row(config, args, tile, lane, config.operands.y, p_kl * p_weight + q_kl * q_weight)


class JSGradient(OnPairs):
    """By p's logits it is -p_weight * p * (log(m / p) + KL(p, m)), and likewise by q's."""

    conclusion = Upstream

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, _: Summary) -> Upstream:
        pair, dy = _load_pair(config, args, tile, lane), load_per_row(config, args, tile, lane, config.operands.dy)
        if config.operands.dq_logits.is_given:
            return Upstream(pair, load_per_row(config, args, tile, lane, config.operands.q_kl), dy)
        return Upstream(pair, load_per_row(config, args, tile, lane, config.operands.p_kl), dy)

    @method
    def finish(config: Config, args: Args, row: Upstream, p_logit: Vec, q_logit: Vec) -> Vec:
        element = _element(config, args, row.pair, p_logit, q_logit)
        if config.operands.dq_logits.is_given:
            own, weight, share = element.q, args.scalars.q_weight, -args.scalars.p_weight
        else:
            own, weight, share = element.p, args.scalars.p_weight, args.scalars.q_weight
        log_ratio = _log_ratio(config, _mixture(args, element), own, _difference(config, element) * share)
        return own * (log_ratio + row.kl) * (-weight * args.rates.inv_temperature) * row.dy


@kernel
def _load_pair(config: Config, args: Args, tile: Tile, lane: int) -> Pair:
    """A row is NaN unless both sides have a softmax, or neither has a class. Only a gradient is given `excess`."""
    p_max = load_per_row(config, args, tile, lane, config.operands.p_max)
    q_max = load_per_row(config, args, tile, lane, config.operands.q_max)
    p_rest = load_per_row(config, args, tile, lane, config.operands.p_rest)
    q_rest = load_per_row(config, args, tile, lane, config.operands.q_rest)
    nan = where((p_max == -INF) & (q_max == -INF), 0.0, nan_if_infinite(p_max) + nan_if_infinite(q_max))
    p_max, q_max = finite(config, p_max), finite(config, q_max)
    log_sum_ratio = _log1p(config, q_rest) - _log1p(config, p_rest) + nan
    if not config.has_sums:
        log_sum_ratio += load_per_row(config, args, tile, lane, config.operands.excess)
    nan += nan_if_infinite(log_sum_ratio)
    p, q = _side(config, args, p_max, p_rest + nan), _side(config, args, q_max, q_rest + nan)
    return Pair(p, q, two_sum(q_max * SHRINK, p_max * -SHRINK), log_sum_ratio)


@kernel
def _side(config: Config, args: Args, row_max: Vec, rest: Vec) -> Side:
    shift = shift_for(config, args.rates, row_max)
    max_term = exp(config, args.rates, row_max - shift.offset, shift)
    return Side(shift.offset, shift.power, 1.0 / fma(max_term, rest, max_term))


@kernel
def _element(config: Config, args: Args, pair: Pair, p_logit: Vec, q_logit: Vec) -> Element:
    """The logits' gap is formed exactly, so d keeps its relative precision as the two sides converge."""
    gap = two_sum(q_logit * SHRINK, p_logit * -SHRINK)
    gap_from_maxima = (gap.high - pair.max_gap.high) + (gap.low - pair.max_gap.low)
    shrunk_d = fma(gap_from_maxima, args.rates.inv_temperature, pair.log_sum_ratio * -SHRINK)
    # A p that would underflow still counts beside a huge d, so it is computed times 2**lift.
    lift = splat(config.lanes, (config.exponent_bias - 1.0) / 2)
    lifted_p, drop = _probability(config, args, pair.p, p_logit, lift), power_of_two(config, -lift)
    p_times_d = where(lifted_p == 0.0, 0.0, lifted_p * (shrunk_d * (drop * (1 / SHRINK))))
    q = _probability(config, args, pair.q, q_logit, splat(config.lanes, 0.0))
    return Element(lifted_p * drop, q, shrunk_d * (1 / SHRINK), where(gap.high == -INF, -INF, p_times_d))


@kernel
def _probability(config: Config, args: Args, side: Side, logit: Vec, lift: Vec) -> Vec:
    shift = exp_shift(config, args.rates, side.offset, side.power - lift)
    return exp(config, args.rates, logit - side.offset, shift) * side.inv_sum


@kernel
def _difference(config: Config, element: Element) -> Vec:
    """q - p, which is p * (exp(d) - 1) where subtracting would cancel."""
    p, q, d, _ = element
    return where(abs(d) < 1.0, fma(p, d, p * _remainder(config, d)), q - p)


@kernel
def _kl_term(config: Config, p: Vec, difference: Vec, d: Vec, p_times_d: Vec) -> Vec:
    return where(abs(d) < 1.0, p * _remainder(config, d), difference - p_times_d)


@kernel
def _remainder(config: Config, d: Vec) -> Vec:
    """exp(d) - 1 - d, for |d| < 1."""
    if config.compute.itemsize == 8:
        return polynomial(d, SERIES_DOUBLE) * (d * d)
    return polynomial(d, SERIES_SINGLE) * (d * d)


@kernel
def _corrected(total: Compensated, excess: Vec) -> Vec:
    """An error e in every d adds e**2 / 2 to the sum. If it made nearly all of the sum, the two rows are equal."""
    value = rounded(total)
    corrected = fma(excess, excess * -0.5, value)
    return where(corrected < value * 2.0**-10, 0.0, corrected)


@kernel
def _mixture(args: Args, element: Element) -> Vec:
    return fma(element.p, args.scalars.p_weight, element.q * args.scalars.q_weight)


@kernel
def _log_ratio(config: Config, a: Vec, b: Vec, difference: Vec) -> Vec:
    """log(a / b), given a - b. It is finite even if a or b is 0."""
    size = _log1p(config, abs(difference) / maximum(64 / config.largest, minimum(a, b)))
    return where(difference < 0.0, -size, size)


@kernel
def _log1p(config: Config, x: Vec) -> Vec:
    return log1p(config, Compensated(x, splat(config.lanes, 0.0)))
