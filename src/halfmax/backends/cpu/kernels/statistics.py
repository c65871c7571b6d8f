"""The two kinds of sum that kernels build on: exponentials below the row's maximum, and upstream gradients."""

import math
from typing import Any

from halfmax.backends.cpu.args import Args, Rates
from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.kernels.base import Basis, RowKernel
from halfmax.backends.cpu.kernels.elementary import exp, finite, rescaling, shift_for
from halfmax.backends.cpu.loops.config import Config, Summary
from halfmax.backends.cpu.loops.operands import Tile, following, lane_count, rows_from
from halfmax.backends.cpu.loops.row_scratch import BASIS, ROW_MAX, SCALE, load_column, load_summary, store_columns
from halfmax.backends.cpu.simd.arithmetic import fma, maximum, minimum, splat, where
from halfmax.backends.cpu.simd.compensated import Compensated, scaled
from halfmax.backends.cpu.simd.lanes import all_true, first_lanes
from halfmax.backends.cpu.simd.tuples import each
from halfmax.backends.cpu.simd.types import Vec

HUGE = 2.0**64
DOMINANT = 0.51
"""A class with a larger probability is its row's *winner*. Rounding cannot take two classes above this."""


@kernel
def prepare_exponentials(config: Config, args: Args, tile: Tile) -> bool:
    """Returns whether any row's shift has an offset. Most have none, which saves a subtraction in each term."""
    config.tiling.maxima(config, args, tile, config.op.key, ROW_MAX)
    has_offset = False
    for lane in range(0, lane_count(config, args, tile), config.width):
        row_max = load_column(config, args, config.lanes, ROW_MAX, lane)
        shift = shift_for(config, args.rates, row_max)
        store_columns(config, args, BASIS, lane, Basis(splat(config.lanes, 1.0), finite(config, row_max), shift))
        if not all_true(shift.offset == 0.0):
            has_offset |= not all_true(_zero_past_rows(config, args, tile, lane, shift.offset) == 0.0)
    return has_offset


@kernel
def biased(config: Config, args: Args, x: Vec, bias: Vec) -> Vec:
    """(x / temperature + bias) * bias_factor, rounded once however much the two cancel. See `Rates.x_factor`."""
    if not config.scales_bias:
        return fma(x, 0.5, 0.5 * bias)
    x_factor, factor = args.rates.x_factor, splat(config.lanes, args.rates.bias_factor)
    if config.scales_bias_exactly:
        return fma(bias, factor, x * x_factor)
    # Knuth's two-sum of x * x_factor and the product, whose own error joins the sum's. Beside an infinity that is NaN.
    product = bias * factor
    total = fma(x, x_factor, product)
    from_x = total - product
    error = fma(x, x_factor, -from_x) + config.product_error(bias, factor, from_x - total)
    return total + maximum(fma(bias, args.rates.bias_factor_error, error), -config.largest)


class Exponentials(RowKernel):
    """Online softmax: the row's maximum, and the sum of exponentials in the `ExpShift` for that maximum."""

    has_max = key_is_input = True
    padding = -math.inf
    prepare: Any = prepare_exponentials

    @method
    def values(config: Config, args: Args, x: Vec, second: Vec, third: Vec) -> tuple[Vec, Vec]:
        """The bias is an op's last float input."""
        bias = third if config.op.uses_second_value else second
        return biased(config, args, x, bias) if config.has_bias else x, second

    @method
    def key(config: Config, args: Args, basis: Basis, x: Vec, _: Vec) -> Vec:
        """What the row's maximum is taken of."""
        return x

    @method
    def terms(config: Config, args: Args, basis: Basis, has_offset: bool, x: Vec, _: Vec) -> tuple[Vec, ...]:
        return (exp_term(config, args, basis, has_offset, x),)

    @method
    def rebased(config: Config, args: Args, part: Summary, row_max: Vec, scale: Vec) -> tuple[Any, Any]:
        factor = decay(config, args, part.row_max, row_max)
        return each(_times, part.max_terms, factor), each(scaled, part.sums, factor)


@kernel
def exp_term(config: Config, args: Args, basis: Basis, has_offset: bool, x: Vec) -> Vec:
    if has_offset:  # +inf is made finite, so that the sum is NaN only if the row has a NaN.
        x = minimum(config.largest, x) - basis.shift.offset
    return exp(config, args.rates, x, basis.shift)


@kernel
def decay(config: Config, args: Args, old_max: Vec, new_max: Vec) -> Vec:
    """The factor on a sum of exponentials when the maximum rises."""
    return rescaling(config, args.rates, shift_for(config, args.rates, old_max), shift_for(config, args.rates, new_max))


@kernel
def rest_of(config: Config, summary: Summary) -> Compensated:
    """sum(exp(z - max)) without one maximum's term, for a kernel that omits that term."""
    total, max_term = summary.sums[0], maximum(summary.max_terms[0], 0.5)  # It is below 1/2 only in a row of -inf.
    inverse = 1.0 / max_term
    rest = total.high * inverse
    return Compensated(rest, (config.exact_fma(-rest, max_term, total.high) + total.low) * inverse)


@kernel
def log_probability(rates: Rates, x: Vec, max_times_headroom: Vec, log_sum: Vec) -> Vec:
    """(x - max) / temperature - log_sum."""
    return fma(fma(x, rates.headroom, -max_times_headroom), rates.inv_temperature / rates.headroom, -log_sum)


@kernel
def nan_if_infinite(row_max: Vec) -> Vec:
    return row_max - row_max


class Gradients(RowKernel):
    """Sums upstream gradients times a row's `scale`. That is 1, or 2**-64 if the sum might otherwise overflow.

    A subclass gives the `magnitude` of a summary. If that reaches 2**64 in any row, the tile is summed again.
    """

    uses_second_value = True

    @method
    def summarize(config: Config, args: Args, tile: Tile) -> None:
        is_extreme, is_repeat = config.op.prepare(config, args, tile), False
        while True:
            config.tiling.sums(config, args, tile, is_extreme)
            if is_repeat or not _choose_scales(config, args, tile):
                return
            tile, is_extreme, is_repeat = following(tile, tile, False), True, True
            if config.keeps_terms:  # In the transposed tiling, the stored terms have overwritten the input's copy.
                config.tiling.fetch(config, args, tile)

    @method
    def magnitude(summary: Summary) -> Vec:
        return abs(summary.sums[0].high)

    @method
    def rebased(config: Config, args: Args, part: Summary, row_max: Vec, scale: Vec) -> tuple[Any, Any]:
        return part.max_terms, (scaled(part.sums[0], scale_ratio(part, scale)),)


@kernel
def at_scale(config: Config, basis: Basis, is_extreme: bool, dy: Vec) -> Vec:
    if config.may_overflow and is_extreme:  # Unscaled rows skip the product, which would flush a subnormal dy to 0.
        return where(basis.scale < 1.0, dy * basis.scale, dy)
    return dy


@kernel
def scale_ratio(part: Summary, scale: Vec) -> Vec:
    return where(scale < part.scale, 1 / HUGE, 1.0)


@kernel
def inverse_of_scale(scale: Vec) -> Vec:
    return where(scale < 1.0, HUGE, 1.0)


@kernel
def _choose_scales(config: Config, args: Args, tile: Tile) -> bool:
    """Returns whether any row's scale is not 1."""
    least = splat(config.lanes, 1.0)
    for lane in range(0, lane_count(config, args, tile), config.width):
        scale = splat(config.lanes, 1.0)
        if config.may_overflow:
            magnitude = config.op.magnitude(load_summary(config, args, lane))
            scale = where(_zero_past_rows(config, args, tile, lane, magnitude) < HUGE, 1.0, 1 / HUGE)
            store_columns(config, args, BASIS, lane, scale)
        store_columns(config, args, SCALE, lane, scale)
        least = minimum(least, scale)
    return not all_true(least == 1.0)


@kernel
def _zero_past_rows(config: Config, args: Args, tile: Tile, lane: int, values: Vec) -> Vec:
    return where(first_lanes(config.lanes, rows_from(config, args, tile, lane)), values, 0.0)


@kernel
def _times(term: Vec, factor: Vec) -> Vec:
    return term * factor
