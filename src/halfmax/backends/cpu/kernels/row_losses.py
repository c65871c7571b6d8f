"""The forward pass of the losses: reductions with several results a row. `ops.row_losses` defines them."""

import math
from typing import Any

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.kernels.base import Basis
from halfmax.backends.cpu.kernels.elementary import capped, finite, log1p
from halfmax.backends.cpu.kernels.labels import gather_targets, is_one_ignored_row, targets_of
from halfmax.backends.cpu.kernels.statistics import (
    Exponentials,
    decay,
    exp_term,
    log_probability,
    nan_if_infinite,
    rest_of,
)
from halfmax.backends.cpu.loops.config import Config, Operand, Summary
from halfmax.backends.cpu.loops.operands import Tile, store_per_row
from halfmax.backends.cpu.simd.arithmetic import fma, minimum, where
from halfmax.backends.cpu.simd.compensated import Compensated, plus, rounded, scaled
from halfmax.backends.cpu.simd.types import Vec

MAX_DEPTH = 1e4
"""This far below the maximum, an exponential is 0 in every format."""


class RowLosses(Exponentials):
    omitted_terms = 1
    skips: Any = is_one_ignored_row

    @method
    def values(config: Config, args: Args, logits: Vec, soft: Vec, weight: Vec) -> tuple[Vec, Vec]:
        return capped(config, args, logits)[0], soft_target(config, args, soft, weight)

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> None:
        _store_shared_results(config, args, tile, lane, summary)


class RowLossesWithEntropy(RowLosses):
    """entropy = log(sum) + sum(p * depth), for depth = (max - z) / temperature. No term is negative, so none cancel."""

    sum_count = 2

    @method
    def terms(config: Config, args: Args, basis: Basis, has_offset: bool, z: Vec, q: Vec) -> tuple[Vec, ...]:
        term = exp_term(config, args, basis, has_offset, z)
        return term, term * depth_below(args, basis.origin, z)

    @method
    def rebased(config: Config, args: Args, part: Summary, row_max: Vec, scale: Vec) -> tuple[Any, Any]:
        factor = decay(config, args, part.row_max, row_max)
        # When the maximum rises, every element of the part gets deeper by the same amount.
        deepening = _total(part) * factor * depth_below(args, finite(config, row_max), part.row_max)
        sums = scaled(part.sums[0], factor), plus(scaled(part.sums[1], factor), deepening)
        return (part.max_terms[0] * factor,), sums

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> None:
        log_sum = _store_shared_results(config, args, tile, lane, summary)
        mean_depth = (summary.sums[1].high + summary.sums[1].low) / _total(summary)
        _store(config, args, tile, lane, config.operands.mean_depth, mean_depth)
        _store(config, args, tile, lane, config.operands.entropy, log_sum + mean_depth)


class RowLossesWithCross(RowLosses):
    """cross = -sum(q * (max - z)) / temperature - sum(q) * log(sum). max - z is halved, or it could overflow."""

    sum_count, uses_second_value = 4, True

    @method
    def terms(config: Config, args: Args, basis: Basis, has_offset: bool, z: Vec, q: Vec) -> tuple[Vec, ...]:
        weighted_gap = where(q == 0.0, 0.0, q * _half_gap(basis.origin, z))
        return exp_term(config, args, basis, has_offset, z), weighted_gap, q, where(z < basis.origin, q, 0.0)

    @method
    def rebased(config: Config, args: Args, part: Summary, row_max: Vec, scale: Vec) -> tuple[Any, Any]:
        exponentials, gaps, mass, below = part.sums
        factor, is_below = decay(config, args, part.row_max, row_max), part.row_max < row_max
        gaps = plus(gaps, rounded(mass) * _half_gap(finite(config, row_max), finite(config, part.row_max)))
        below = Compensated(where(is_below, mass.high, below.high), where(is_below, mass.low, below.low))
        return (part.max_terms[0] * factor,), (scaled(exponentials, factor), gaps, mass, below)

    @method
    def conclude(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> None:
        log_sum = _store_shared_results(config, args, tile, lane, summary)
        mass = rounded(summary.sums[2])
        half_cross = fma(rounded(summary.sums[1]), -args.rates.inv_temperature, -0.5 * mass * log_sum)
        _store(config, args, tile, lane, config.operands.mass, mass)
        _store(config, args, tile, lane, config.operands.mass_below, rounded(summary.sums[3]))
        _store(config, args, tile, lane, config.operands.half_cross, half_cross)
        _store(config, args, tile, lane, config.operands.cross, 2.0 * half_cross)


@kernel
def soft_target(config: Config, args: Args, soft: Vec, weight: Vec) -> Vec:
    """q = (confidence * soft + smoothing) * weight."""
    smoothed = fma(soft, args.scalars.confidence, args.scalars.smoothing)
    return smoothed * weight if config.operands.weight.is_given else smoothed


@kernel
def depth_below(args: Args, row_max: Vec, z: Vec) -> Vec:
    """(max - z) / temperature, kept finite so that its product with an exponential of 0 is 0."""
    return minimum(MAX_DEPTH, (row_max - z) * args.rates.inv_temperature)


@kernel
def _store_shared_results(config: Config, args: Args, tile: Tile, lane: int, summary: Summary) -> Vec:
    """Returns logsumexp - max, which is NaN wherever the probabilities are."""
    if lane == 0:
        gather_targets(config, args, tile)
    target, row_max, rates = targets_of(config, args, lane), summary.row_max, args.rates
    rest, rest_low = rest_of(config, summary)
    rest = where(target.outside, math.nan, rest)
    log_sum = log1p(config, Compensated(rest, rest_low))
    _store(config, args, tile, lane, config.operands.row_max, row_max)
    _store(config, args, tile, lane, config.operands.rest, rest + rest_low)
    _store(config, args, tile, lane, config.operands.logsumexp, fma(row_max, rates.inv_temperature, log_sum))
    z, log_sum = capped(config, args, target.logit)[0], log_sum + nan_if_infinite(row_max)
    log_prob = log_probability(rates, z, row_max * rates.headroom, log_sum)
    half_log_prob = fma(_half_gap(row_max, z), -rates.inv_temperature, -0.5 * log_sum)
    _store(config, args, tile, lane, config.operands.log_prob, log_prob)
    _store(config, args, tile, lane, config.operands.half_log_prob, half_log_prob)
    return log_sum


@kernel
def _store(config: Config, args: Args, tile: Tile, lane: int, result: Operand, values: Vec) -> None:
    """An ignored row's results are all 0."""
    store_per_row(config, args, tile, lane, result, where(targets_of(config, args, lane).ignored, 0.0, values))


@kernel
def _total(summary: Summary) -> Vec:
    return summary.sums[0].high + (summary.sums[0].low + summary.max_terms[0])


@kernel
def _half_gap(row_max: Vec, z: Vec) -> Vec:
    return fma(z, -0.5, 0.5 * row_max)
