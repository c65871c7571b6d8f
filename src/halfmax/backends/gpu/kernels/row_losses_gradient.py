"""The losses' backward pass. It sums nothing, since the forward pass kept each row's statistics."""

from typing import NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.args import Args
from halfmax.backends.gpu.config import Config, has
from halfmax.backends.gpu.kernels.base import RowKernel
from halfmax.backends.gpu.kernels.compensated import Compensated, compensated, quotient, rounded, two_sum
from halfmax.backends.gpu.kernels.elementary import NAN, ExpShift, clamped, exp, exponent_of, power_of_two, shift_for
from halfmax.backends.gpu.kernels.row_losses import capped, depth_of, is_ignored, read_q, read_target
from halfmax.backends.gpu.kernels.statistics import nan_if_infinite
from halfmax.backends.gpu.loops.tiles import Rows, Tile, load, load_per_row


class Coefficients(NamedTuple):
    """A row's gradient by z is term * (by_term + by_depth * depth) + by_q * q, with term the shifted exp(z).

    That cancels where p is near 1, so the winner and the target have coefficients in which 1 - p is already formed.
    """

    shift: ExpShift
    row_max: tl.tensor
    by_term: tl.tensor
    by_depth: tl.tensor
    by_q: tl.tensor
    winner: tl.tensor
    """The z whose p exceeds 1/2, or NaN if there is none."""
    winner_by_term: tl.tensor
    winner_by_q: tl.tensor
    target: tl.tensor
    target_by_term: tl.tensor
    target_constant: tl.tensor
    """dlog_prob * (1 - p), which `target_by_term` leaves out."""
    inv_scale: tl.tensor
    gain: tl.tensor
    is_ignored: tl.tensor


class RowLossesGradient(RowKernel):
    values_held = 2

    @triton.jit
    def read(config: Config, args: Args, tile: Tile) -> tl.tuple:
        return load(config, args, tile, "logits", 0.0), read_q(config, args, tile)

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: None) -> Coefficients:
        row_max, rest = load_per_row(config, args, rows, "row_max"), load_per_row(config, args, rows, "rest")
        shift = shift_for(config, args, row_max)
        shift = ExpShift(shift.offset, shift.power - 1.0)  # The total then exceeds 1, so no quotient overflows.
        max_term = exp(config, args, clamped(row_max, config.largest), shift) + nan_if_infinite(row_max)
        total = two_sum(max_term, max_term * rest)

        dlog_prob, dentropy, dcross, dlogsumexp, inv_scale = _scaled_upstreams(config, args, rows)
        common = tl.fma(-dentropy, load_per_row(config, args, rows, "mean_depth"), dlogsumexp)
        usual = tl.fma(-dcross, load_per_row(config, args, rows, "mass"), common)
        # At the winner, q - p * mass = q * (1 - p) - p * mass_below.
        winner = tl.where((rest < 1.0) & has(config, "mass_below"), row_max, NAN)
        at_winner = tl.fma(-dcross, load_per_row(config, args, rows, "mass_below"), common)
        target, z = read_target(config, args, rows)
        beside_target = tl.where(z == row_max, max_term * rest, (total.high - exp(config, args, z, shift)) + total.low)
        return Coefficients(
            shift,
            row_max,
            _over(config, usual - dlog_prob, total),
            _over(config, dentropy, total),
            dcross,
            winner,
            _over(config, at_winner - dlog_prob, total),
            dcross * _over(config, max_term * rest, total),
            target,
            _over(config, tl.where(z == winner, at_winner, usual), total),
            dlog_prob * _over(config, beside_target, total),
            inv_scale,
            load_per_row(config, args, rows, "gain"),
            is_ignored(config, args, rows),
        )

    @triton.jit
    def finish(config: Config, args: Args, tile: Tile, values: tl.tuple, row: Coefficients) -> tl.tensor:
        x, q = values
        z, slope = capped(config, args, x)
        term = exp(config, args, z, row.shift)
        gradient = term * row.by_term
        if has(config, "dcross"):
            gradient = term * tl.where(z == row.winner, row.winner_by_term, row.by_term)
        if has(config, "dlog_prob"):
            is_target = tile.places == clamped(row.target - tile.start, config.block).to(tl.int32)
            gradient = tl.where(is_target, tl.fma(term, row.target_by_term, row.target_constant), gradient)
        if has(config, "dentropy"):
            gradient = tl.fma(term * depth_of(args, z, row.row_max), row.by_depth, gradient)
        if has(config, "dcross"):
            gradient = tl.fma(q, tl.where(z == row.winner, row.winner_by_q, row.by_q), gradient)
        gradient = gradient * slope * row.inv_scale
        return tl.where(row.is_ignored, 0.0, gradient * row.gain if has(config, "gain") else gradient)


@triton.jit
def _scaled_upstreams(config: Config, args: Args, rows: Rows) -> tl.tuple:
    """The four upstream gradients times scale / temperature, and 1 / scale.

    The scale is 1, or the power of two that keeps them, and dcross * mass, a factor 2**7 short of overflow.
    """
    dlog_prob, dentropy = load_per_row(config, args, rows, "dlog_prob"), load_per_row(config, args, rows, "dentropy")
    dcross, dlogsumexp = load_per_row(config, args, rows, "dcross"), load_per_row(config, args, rows, "dlogsumexp")
    factor, inv_scale = args.derived.inv_temperature, tl.full((), 1, config.compute)
    if has(config, "temperature") or has(config, "dcross"):
        largest = tl.maximum(tl.maximum(tl.abs(dlog_prob), tl.abs(dentropy)), tl.abs(dlogsumexp))
        mass = tl.maximum(tl.abs(load_per_row(config, args, rows, "mass")), 1.0)
        exponent = tl.maximum(exponent_of(config, largest), exponent_of(config, dcross) + exponent_of(config, mass))
        excess = exponent + exponent_of(config, factor) - (config.exponent_bias - 9.0)
        excess = tl.minimum(tl.maximum(excess, 0.0), config.exponent_bias - 1.0)
        factor, inv_scale = factor * power_of_two(config, -excess), power_of_two(config, excess)
    return dlog_prob * factor, dentropy * factor, dcross * factor, dlogsumexp * factor, inv_scale


@triton.jit
def _over(config: Config, x: tl.tensor, total: Compensated) -> tl.tensor:
    return rounded(quotient(config, compensated(x), total))
