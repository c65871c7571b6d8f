"""The KL and JS divergences, and their gradients. `ops.divergences` gives the method and names the statistics."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.kernels.base import RowKernel
from halfmax.backends.cpu.kernels.elementary import (
    SQRT2,
    exp,
    exp_shift,
    exponent_of,
    finite,
    log1p,
    power_of_two,
    shift_for,
)
from halfmax.backends.cpu.kernels.statistics import Exponentials, nan_if_infinite, rest_of
from halfmax.backends.cpu.loops.config import Config, Summary
from halfmax.backends.cpu.loops.operands import Tile, lane_count, load_per_row, store_per_row
from halfmax.backends.cpu.loops.row_scratch import BASIS, store_columns
from halfmax.backends.cpu.simd.arithmetic import fma, low_bits_as_exponent, maximum, polynomial, splat, where
from halfmax.backends.cpu.simd.compensated import Compensated, rounded, two_sum
from halfmax.backends.cpu.simd.lanes import all_true, in_step, sum_of_vectors
from halfmax.backends.cpu.simd.types import Vec
from halfmax.core.scalars import LN2_HIGH, LN2_LOW

INF, LN2 = math.inf, math.log(2)
SHRINK = 2.0**-10
"""Logits are multiplied by it, so that their differences over a temperature cannot overflow."""
SERIES_SHORT, SERIES_SINGLE, SERIES_DOUBLE = (tuple(1 / math.factorial(k) for k in range(2, end)) for end in (7, 8, 14))
"""(exp(f) - 1 - f) / f**2, for |f| <= ln(2) / 2."""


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
    """One class, with d = log(q / p). A kernel pays only for the fields that it reads."""

    p: Vec
    q: Vec
    difference: Vec
    """q - p."""
    p_times_d: Vec
    term: Vec
    """q - p - p * d."""


class OnPairs(RowKernel):
    uses_second_value = True
    padding = second_padding = -INF


class KLDivergence(OnPairs):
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
        return element.difference, element.term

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
            return element.difference * args.rates.inv_temperature * row.dy
        return fma(element.p, row.kl, element.p_times_d) * -args.rates.inv_temperature * row.dy


class JSDivergence(KLDivergence):
    """KL(p, m) and KL(q, m), where m - p = q_weight * (q - p) and m - q = p_weight * (p - q)."""

    sum_count = 3

    @method
    def terms(config: Config, args: Args, pair: Pair, _: bool, p_logit: Vec, q_logit: Vec) -> tuple[Vec, ...]:
        element = _element(config, args, pair, p_logit, q_logit)
        mixture, difference = _mixture(args, element), element.difference
        p_term = _log_ratio_and_term(config, element.p, mixture, difference * args.scalars.q_weight)[1]
        q_term = _log_ratio_and_term(config, element.q, mixture, difference * -args.scalars.p_weight)[1]
        return difference, p_term, q_term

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
        log_ratio = _log_ratio_and_term(config, own, _mixture(args, element), element.difference * share)[0]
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
    zero = splat(config.lanes, 0.0)
    log_sum_ratio = log1p(config, Compensated(q_rest, zero)) - log1p(config, Compensated(p_rest, zero)) + nan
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
    # The logits' gap is formed exactly, so d keeps its relative precision as the two sides converge.
    gap = two_sum(q_logit * SHRINK, p_logit * -SHRINK)
    gap_from_maxima = (gap.high - pair.max_gap.high) + (gap.low - pair.max_gap.low)
    d = in_step(fma(gap_from_maxima, args.rates.inv_temperature / SHRINK, -pair.log_sum_ratio))
    # A p that would underflow still counts beside a large d, so it is kept as `lifted` * `unit`.
    lift = splat(config.lanes, (config.exponent_bias - 1.0) / 2)
    lifted, unit = _exp_of(config, args, pair.p, p_logit, lift), pair.p.inv_sum * power_of_two(config, -lift)
    p = lifted * unit

    # Usually q is taken as p * exp(d), so that nothing cancels. The limit keeps the rounding of d from showing.
    exp_d, expm1_d, remainder = _exponentials(config, d)
    near = Element(p, lifted * exp_d * unit, lifted * expm1_d * unit, p * d, p * remainder)
    limit = 6.0 if config.is_precise else 24.0
    if all_true(sum_of_vectors(d * d) < limit * limit):  # A short cut that gives the same bits.
        return near

    # Far from p, q needs an exponential of its own. Here d may have overflowed, and it is NaN if a logit is -inf.
    q = _exp_of(config, args, pair.q, q_logit, splat(config.lanes, 0.0)) * pair.q.inv_sum
    shrunk_d = fma(gap_from_maxima, args.rates.inv_temperature, pair.log_sum_ratio * -SHRINK)
    p_times_d = where(lifted == 0.0, 0.0, lifted * (shrunk_d * (unit * (1 / SHRINK))))
    p_times_d, is_near = where(gap.high == -INF, -INF, p_times_d), d * d < limit * limit
    return Element(
        p,
        where(is_near, near.q, q),
        where(is_near, near.difference, q - p),
        where(is_near, near.p_times_d, p_times_d),
        where(is_near, near.term, (q - p) - p_times_d),
    )


@kernel
def _exp_of(config: Config, args: Args, side: Side, logit: Vec, lift: Vec) -> Vec:
    return exp(config, args.rates, logit - side.offset, exp_shift(config, args.rates, side.offset, side.power - lift))


@kernel
def _exponentials(config: Config, d: Vec) -> tuple[Vec, Vec, Vec]:
    """exp(d), exp(d) - 1 and exp(d) - 1 - d, from exp(d) = 2**n * (1 + f + tail). For n = 0 nothing cancels."""
    rounder = config.rounder + config.exponent_bias
    whole = fma(d, 1 / LN2, rounder)
    n, power = whole - rounder, low_bits_as_exponent(whole)
    if config.is_precise:
        f = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, d))
        series = polynomial(f, SERIES_DOUBLE) if config.compute.itemsize == 8 else polynomial(f, SERIES_SINGLE)
    else:
        f = fma(n, -LN2, d)
        series = polynomial(f, SERIES_SHORT)
    tail, linear = in_step(series * (f * f)), fma(power, f, power - 1.0)
    return fma(power, f + tail, power), fma(power, tail, linear), fma(power, tail, linear - d)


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
def _log_ratio_and_term(config: Config, p: Vec, m: Vec, difference: Vec) -> tuple[Vec, Vec]:
    """log(m / p) and m - p - p * log(m / p), given their `difference` m - p. Both are finite even if p or m is 0.

    With m / p = 2**n * (1 + s) / (1 - s), the logarithm is n * ln(2) + 2 * s + tail. For n = 0 the term would cancel,
    but it also equals (m - p) * s - p * tail.
    """
    tiny = 64 / config.largest
    positive_p, positive_m = maximum(tiny, p), maximum(tiny, m)
    n = exponent_of(config, positive_m * SQRT2 / positive_p)
    scaled_p = positive_p * power_of_two(config, n)
    s = where(n == 0.0, difference, positive_m - scaled_p) / (positive_m + scaled_p)
    tail = s * polynomial(s * s, config.log_coefficients)
    log_ratio = fma(n, LN2, (s + s) + tail)
    return log_ratio, where(n == 0.0, fma(difference, s, -p * tail), fma(-p, log_ratio, difference))
