"""The backward pass of the losses. The forward pass saved each row's statistics, so nothing is summed here."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.kernels.base import RowKernel
from halfmax.backends.cpu.kernels.elementary import ExpShift, capped, exp, exp_shift, finite, shift_for
from halfmax.backends.cpu.kernels.labels import gather_targets, scatter_target_results, store_target_results, targets_of
from halfmax.backends.cpu.kernels.row_losses import depth_below, soft_target
from halfmax.backends.cpu.kernels.statistics import DOMINANT, nan_if_infinite
from halfmax.backends.cpu.loops.config import Config, Summary
from halfmax.backends.cpu.loops.operands import Tile, load_per_row
from halfmax.backends.cpu.simd.arithmetic import fma, splat, where
from halfmax.backends.cpu.simd.types import Vec
from halfmax.backends.cpu.variant import Variant


class Coefficients(NamedTuple):
    """For an element's exponential `term`, the gradient by z is term * (base + by_depth * depth) + dcross * q.

    For a class with p > DOMINANT (the *winner*), q - p * sum(q) would cancel, so it is winner_base + winner_by_q * q.
    """

    base: Vec
    by_depth: Vec
    dcross: Vec
    winner_z: Vec
    """NaN in a row without a winner."""
    winner_base: Vec
    winner_by_q: Vec
    row_max: Vec
    shift: ExpShift
    gain: Vec
    ignored: Vec


class RowLossesGradient(RowKernel):
    conclusion = Coefficients

    @classmethod
    def for_variant(cls, variant: Variant) -> type[RowKernel]:
        return _WithCross if "dcross" in variant.names else cls

    @method
    def values(config: Config, args: Args, logits: Vec, soft: Vec, weight: Vec) -> tuple[Vec, Vec]:
        return logits, soft_target(config, args, soft, weight)

    @method
    def conclude(config: Config, args: Args, unit: Tile, lane: int, _: Summary) -> Coefficients:
        """Each row's `Coefficients`. The gradient at its target goes to scratch, for `amend` to write out later."""
        if lane == 0:
            gather_targets(config, args, unit)
        given, target = config.operands, targets_of(config, args, lane)
        row_max = load_per_row(config, args, unit, lane, given.row_max)
        rest = load_per_row(config, args, unit, lane, given.rest)
        dlog_prob = load_per_row(config, args, unit, lane, given.dlog_prob)
        dentropy = load_per_row(config, args, unit, lane, given.dentropy)
        dcross = load_per_row(config, args, unit, lane, given.dcross)
        gain = load_per_row(config, args, unit, lane, given.gain)
        # The coefficient of p, without the dlog_prob term: for an ordinary class, and for one with p > DOMINANT.
        by_p = load_per_row(config, args, unit, lane, given.dlogsumexp)
        by_p -= dentropy * load_per_row(config, args, unit, lane, given.mean_depth)
        by_winners_p = by_p - dcross * load_per_row(config, args, unit, lane, given.mass_below)
        by_p -= dcross * load_per_row(config, args, unit, lane, given.mass)

        usual = shift_for(config, args.rates, row_max)
        shift = exp_shift(config, args.rates, usual.offset, usual.power - 1.0)  # So total > 1: no quotient overflows.
        max_term = exp(config, args.rates, finite(config, row_max) - shift.offset, shift)
        total = fma(max_term, rest, max_term) + nan_if_infinite(row_max)
        max_p, one_minus_max_p = max_term / total, max_term * rest / total
        winner_z, ignored = where(max_p > DOMINANT, row_max, math.nan), where(target.ignored, 1.0, 0.0)
        shared = dentropy / total, dcross, winner_z
        remaining = dcross * one_minus_max_p, row_max, shift, gain, ignored

        # The target's dlog_prob term is dlog_prob * (1 - p). If it is the maximum, 1 - p = rest / (1 + rest).
        z, slope = capped(config, args, target.logit)
        term = exp(config, args.rates, z - shift.offset, shift)
        at_target = dlog_prob * where(z == row_max, one_minus_max_p, (total - term) / total)
        if config.operands.dentropy.is_given or config.operands.dcross.is_given or config.operands.dlogsumexp.is_given:
            others = Coefficients(by_p / total, *shared, by_winners_p * max_p, *remaining)
            q = soft_target(config, args, splat(config.lanes, 0.0), target.weight)
            at_target += _by_z(config, args, others, term, z, q)
        row = Coefficients((by_p - dlog_prob) / total, *shared, (by_winners_p - dlog_prob) * max_p, *remaining)
        store_target_results(config, args, lane, _by_logits(config, args, row, at_target * slope))
        return row

    @method
    def finish(config: Config, args: Args, row: Coefficients, logits: Vec, q: Vec) -> Vec:
        z, slope = capped(config, args, logits)
        term = exp(config, args.rates, z - row.shift.offset, row.shift)
        return _by_logits(config, args, row, _by_z(config, args, row, term, z, q) * slope)

    @method
    def amend(config: Config, args: Args, tile: Tile) -> None:
        if config.operands.dlog_prob.is_given:
            scatter_target_results(config, args, tile)


class _WithCross(RowLossesGradient):
    uses_second_value = True


@kernel
def _by_z(config: Config, args: Args, row: Coefficients, term: Vec, z: Vec, q: Vec) -> Vec:
    gradient = term * row.base
    if config.operands.dentropy.is_given:
        gradient = fma(term * depth_below(args, row.row_max, z), row.by_depth, gradient)
    if config.operands.dcross.is_given:
        gradient = fma(q, row.dcross, gradient)
    if config.operands.dcross.is_given and config.operands.mass_below.is_given:
        gradient = where(z == row.winner_z, fma(q, row.winner_by_q, row.winner_base), gradient)
    return gradient


@kernel
def _by_logits(config: Config, args: Args, row: Coefficients, gradient: Vec) -> Vec:
    """1 / temperature and the gain come last, so that the product overflows only if the result does."""
    gradient *= args.rates.inv_temperature
    if config.operands.gain.is_given:
        gradient *= row.gain
    return where(row.ignored > 0.0, 0.0, gradient) if config.operands.index.is_given else gradient
