"""The KL and JS divergences, and their gradients. `ops.divergences` gives the method and names the statistics."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.args import Args
from halfmax.backends.gpu.config import Config, has
from halfmax.backends.gpu.kernels import elementary as el
from halfmax.backends.gpu.kernels.base import RowKernel
from halfmax.backends.gpu.kernels.compensated import Compensated, compensated, quotient, rounded, two_sum
from halfmax.backends.gpu.kernels.elementary import INF, ExpShift
from halfmax.backends.gpu.kernels.statistics import ExponentialsBelowMax, PlainSums, max_term, nan_if_infinite, rest_of
from halfmax.backends.gpu.loops.summaries import Summary
from halfmax.backends.gpu.loops.tiles import Rows, Tile, load, load_per_row, store_per_row

SHRINK = tl.constexpr(2.0**-10)
"""Logits are multiplied by it, so that their differences over a temperature cannot overflow."""


class Normaliser(ExponentialsBelowMax):
    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> None:
        store_per_row(config, args, rows, "row_max", summary.row_max)
        store_per_row(config, args, rows, "rest", rounded(rest_of(config, args, summary)))


class Side(NamedTuple):
    """A row's probabilities are its shifted exponentials times `inv_sum`."""

    shift: ExpShift
    inv_sum: tl.tensor


class Pair(NamedTuple):
    """Two rows, for which log(q / p) = (q_logits - p_logits - (q_max - p_max)) / temperature - log(q_sum / p_sum)."""

    p: Side
    q: Side
    max_gap: Compensated
    """(q_max - p_max) * SHRINK."""
    log_sum_ratio: tl.tensor


class Element(NamedTuple):
    p: tl.tensor
    q: tl.tensor
    d: tl.tensor
    """log(q / p), or NaN if either logit is -inf."""
    p_times_d: tl.tensor
    """For |d| >= 1. It is 0 if p's logit is -inf, and otherwise -inf if q's is."""


class OnPairs(RowKernel):
    values_held = 2

    @triton.jit
    def prepare(config: Config, args: Args, rows: Rows) -> Pair:
        """A row is NaN unless both sides have a softmax, or neither has a class. Only a gradient is given `excess`."""
        p_max, q_max = load_per_row(config, args, rows, "p_max"), load_per_row(config, args, rows, "q_max")
        p_rest, q_rest = load_per_row(config, args, rows, "p_rest"), load_per_row(config, args, rows, "q_rest")
        nan = tl.where((p_max == -INF) & (q_max == -INF), 0.0, nan_if_infinite(p_max) + nan_if_infinite(q_max))
        p_max, q_max = el.clamped(p_max, config.largest), el.clamped(q_max, config.largest)
        log_sum_ratio = el.log1p(config, compensated(q_rest)) - el.log1p(config, compensated(p_rest)) + nan
        if config.has_finish:
            log_sum_ratio += load_per_row(config, args, rows, "excess")
        nan += nan_if_infinite(log_sum_ratio)
        p, q = _side(config, args, p_max, p_rest + nan), _side(config, args, q_max, q_rest + nan)
        return Pair(p, q, two_sum(q_max * SHRINK, p_max * -SHRINK), log_sum_ratio)

    @triton.jit
    def read(config: Config, args: Args, tile: Tile) -> Element:
        """The logits' gap is formed exactly, so d keeps its relative precision as the two sides converge."""
        p_logit, q_logit = load(config, args, tile, "p_logits", -INF), load(config, args, tile, "q_logits", -INF)
        pair, gap = tile.rows.prepared, two_sum(q_logit * SHRINK, p_logit * -SHRINK)
        gap_from_maxima = (gap.high - pair.max_gap.high) + (gap.low - pair.max_gap.low)
        shrunk_d = tl.fma(gap_from_maxima, args.derived.inv_temperature, pair.log_sum_ratio * -SHRINK)
        # A p that would underflow still counts beside a huge d, so it is computed times 2**lift.
        lift: tl.constexpr = (config.exponent_bias - 1) // 2
        lifted_p = el.exp(config, args, p_logit, ExpShift(pair.p.shift.offset, pair.p.shift.power - lift))
        lifted_p *= pair.p.inv_sum
        p_times_d = tl.where(lifted_p == 0.0, 0.0, lifted_p * (shrunk_d * (2.0**-lift / SHRINK)))
        q = el.exp(config, args, q_logit, pair.q.shift) * pair.q.inv_sum
        return Element(lifted_p * 2.0**-lift, q, shrunk_d * (1 / SHRINK), tl.where(gap.high == -INF, -INF, p_times_d))


class KLDivergence(OnPairs, PlainSums):
    sum_count = 2

    @triton.jit
    def terms(config: Config, args: Args, row_max: tl.tensor, element: Element) -> tl.tuple:
        difference = _difference(config, element)
        return difference, _kl_term(config, element.p, difference, element.d, element.p_times_d)

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> None:
        excess = rounded(summary.sums[0])
        store_per_row(config, args, rows, "excess", excess)
        store_per_row(config, args, rows, "y", _corrected(summary.sums[1], excess))


class KLGradient(OnPairs):
    """By q's logits it is q - p. By p's it is -p * (d + KL), which is NaN if KL is infinite."""

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: None) -> tl.tuple:
        kl = load_per_row(config, args, rows, "y")
        return kl + nan_if_infinite(kl), load_per_row(config, args, rows, "dy")

    @triton.jit
    def finish(config: Config, args: Args, tile: Tile, element: Element, row: tl.tuple) -> tl.tensor:
        kl, dy = row
        if has(config, "dq_logits"):
            return _difference(config, element) * args.derived.inv_temperature * dy
        else:
            p_times_d = tl.where(tl.abs(element.d) < 1.0, element.p * element.d, element.p_times_d)
            return tl.fma(element.p, kl, p_times_d) * -args.derived.inv_temperature * dy


class JSDivergence(KLDivergence):
    """KL(p, m) and KL(q, m), where m - p = q_weight * (q - p) and m - q = p_weight * (p - q)."""

    sum_count = 3

    @triton.jit
    def terms(config: Config, args: Args, row_max: tl.tensor, element: Element) -> tl.tuple:
        p, q, difference, mixture = element.p, element.q, _difference(config, element), _mixture(args, element)
        from_p, from_q = difference * args.scalars.q_weight, difference * -args.scalars.p_weight
        p_log, q_log = _log_ratio(config, mixture, p, from_p), _log_ratio(config, mixture, q, from_q)
        return difference, _kl_term(config, p, from_p, p_log, p * p_log), _kl_term(config, q, from_q, q_log, q * q_log)

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> None:
        excess, p_weight, q_weight = rounded(summary.sums[0]), args.scalars.p_weight, args.scalars.q_weight
        p_kl, q_kl = _corrected(summary.sums[1], excess * q_weight), _corrected(summary.sums[2], excess * p_weight)
        store_per_row(config, args, rows, "excess", excess)
        store_per_row(config, args, rows, "p_kl", p_kl)
        store_per_row(config, args, rows, "q_kl", q_kl)
        store_per_row(config, args, rows, "y", p_kl * p_weight + q_kl * q_weight)


class JSGradient(OnPairs):
    """By p's logits it is -p_weight * p * (log(m / p) + KL(p, m)), and likewise by q's."""

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: None) -> tl.tuple:
        kl = load_per_row(config, args, rows, "q_kl" if has(config, "dq_logits") else "p_kl")
        return kl, load_per_row(config, args, rows, "dy")

    @triton.jit
    def finish(config: Config, args: Args, tile: Tile, element: Element, row: tl.tuple) -> tl.tensor:
        kl, dy = row
        if has(config, "dq_logits"):
            own, weight, share = element.q, args.scalars.q_weight, -args.scalars.p_weight
        else:
            own, weight, share = element.p, args.scalars.p_weight, args.scalars.q_weight
        log_ratio = _log_ratio(config, _mixture(args, element), own, _difference(config, element) * share)
        return own * (log_ratio + kl) * (-weight * args.derived.inv_temperature) * dy


@triton.jit
def _side(config: Config, args: Args, row_max: tl.tensor, rest: tl.tensor) -> Side:
    term = max_term(config, args, row_max)
    inv_sum = quotient(config, compensated(tl.full(term.shape, 1, term.dtype)), two_sum(term, term * rest))
    return Side(el.shift_for(config, args, row_max), rounded(inv_sum))


@triton.jit
def _difference(config: Config, element: Element) -> tl.tensor:
    """q - p, which is p * (exp(d) - 1) where subtracting would cancel."""
    p, d = element.p, element.d
    return tl.where(tl.abs(d) < 1.0, tl.fma(p, d, p * _remainder(config, d)), element.q - p)


@triton.jit
def _kl_term(config: Config, p: tl.tensor, difference: tl.tensor, d: tl.tensor, p_times_d: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(d) < 1.0, p * _remainder(config, d), difference - p_times_d)


@triton.jit
def _remainder(config: Config, d: tl.tensor) -> tl.tensor:
    """exp(d) - 1 - d by its series, to a rounding for |d| < 1."""
    degree: tl.constexpr = 19 if config.compute == tl.float64 else 10
    series = el.constant(config, _inverse_factorial(degree))
    for k in tl.static_range(degree - 1, 1, -1):
        series = tl.fma(series, d, el.constant(config, _inverse_factorial(k)))
    return series * (d * d)


@triton.constexpr_function
def _inverse_factorial(k: int) -> float:
    return 1 / math.factorial(k)


@triton.jit
def _corrected(total: Compensated, excess: tl.tensor) -> tl.tensor:
    """An error e in every d adds e**2 / 2 to the sum. If it made nearly all of the sum, the two rows are equal."""
    value = rounded(total)
    value = tl.where(value == value, value, INF)  # `sum_lanes` turns inf into NaN. A true NaN is in `excess` too.
    corrected = tl.fma(excess, excess * -0.5, value)
    return tl.where(corrected < value * 2.0**-10, 0.0, corrected)


@triton.jit
def _mixture(args: Args, element: Element) -> tl.tensor:
    return tl.fma(element.p, args.scalars.p_weight, element.q * args.scalars.q_weight)


@triton.jit
def _log_ratio(config: Config, a: tl.tensor, b: tl.tensor, difference: tl.tensor) -> tl.tensor:
    """log(a / b), given a - b. It is finite even if a or b is 0."""
    smaller = tl.maximum(tl.minimum(a, b), el.constant(config, 64 / config.largest))
    size = el.log1p(config, compensated(tl.abs(difference) / smaller))
    return tl.where(difference < 0.0, -size, size)
