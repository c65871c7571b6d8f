"""softmax and log_softmax, and their backward passes."""

import triton
import triton.language as tl

from halfmax.backends.gpu.args import Args
from halfmax.backends.gpu.config import Config, has
from halfmax.backends.gpu.kernels import statistics as stats
from halfmax.backends.gpu.kernels.compensated import Compensated, compensated, either, quotient, rounded
from halfmax.backends.gpu.kernels.elementary import NAN, ExpShift, exp, exponent_of, log1p, power_of_two, shift_for
from halfmax.backends.gpu.loops.summaries import Summary
from halfmax.backends.gpu.loops.tiles import Rows, Tile, load

HUGE = tl.constexpr(2.0**64)
"""Upstream gradients are summed twice: as they are, and divided by this for rows where the first sum overflows."""
DOMINANT = tl.constexpr(33 / 64)
"""At most one probability in a row exceeds this, even after rounding."""


class Softmax(stats.Exponentials):
    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> tl.tuple:
        return shift_for(config, args, summary.row_max), reciprocal(config, summary.row_max, summary.sums[0])

    @triton.jit
    def finish(config: Config, args: Args, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        return probability(config, args, values[0], row[0], row[1])


class LogSoftmax(stats.ExponentialsBelowMax):
    masked_result = float("-inf")

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> tl.tuple:
        log_sum = log1p(config, stats.rest_of(config, args, summary))
        return summary.row_max, log_sum + stats.nan_if_infinite(summary.row_max)

    @triton.jit
    def finish(config: Config, args: Args, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        return 2.0 * stats.half_log_prob(args, values[0], row[0], row[1])


class FromResult(stats.PlainSums):
    """A backward pass that starts from the forward result y."""

    sum_count = values_held = 2

    @triton.jit
    def read(config: Config, args: Args, tile: Tile) -> tl.tuple:
        return load(config, args, tile, "y", 0.0), load(config, args, tile, "dy", 0.0)


class SoftmaxBackward(FromResult):
    """y * (dy - sum(y * dy))."""

    @triton.jit
    def terms(config: Config, args: Args, row_max: tl.tensor, values: tl.tuple) -> tl.tuple:
        product = values[0] * values[1]
        return product, product * (1 / HUGE)

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> tl.tuple:
        scale = _scale_for(config, summary.sums[0])
        return _scaled_sum(config, summary.sums, 0, scale), scale

    @triton.jit
    def finish(config: Config, args: Args, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        y, dy = values
        total, scale = row
        return _unscaled(y * tl.fma(dy, scale, -total), scale)


class LogSoftmaxBackward(FromResult):
    """dy - exp(y) * sum(dy)."""

    @triton.jit
    def terms(config: Config, args: Args, row_max: tl.tensor, values: tl.tuple) -> tl.tuple:
        return values[1], values[1] * (1 / HUGE)

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> tl.tuple:
        scale = _scale_for(config, summary.sums[0])
        total = _scaled_sum(config, summary.sums, 0, scale)
        # The sum's exponent moves into exp(y), which then overflows or underflows only where their product does.
        power = tl.minimum(1.0 - exponent_of(config, total), config.exponent_bias - 1.0)
        return total * power_of_two(config, power), scale, ExpShift(tl.full(power.shape, 0, power.dtype), power)

    @triton.jit
    def finish(config: Config, args: Args, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        y, dy = values
        mantissa, scale, shift = row
        if config.is_precise:  # The exponential of this limit is inf. A larger y would wrap its exponent field round.
            y = tl.minimum(y, (shift.power + (config.exponent_bias + 1.0)) * args.derived.inv_rate, tl.PropagateNan.ALL)
        return _unscaled(tl.fma(exp(config, args, y, shift), -mantissa, dy * scale), scale)


class SoftmaxGradient(FromResult):
    """y * (dy - sum(y * dy)), which cancels at a dominant y. There it is y * (dy * sum(y) - sum(y * dy)), with
    both sums over the other elements. It works with dy / 4, so that no difference overflows.
    """

    sum_count = 3

    @triton.jit
    def terms(config: Config, args: Args, row_max: tl.tensor, values: tl.tuple) -> tl.tuple:
        y, dy = values
        other = tl.where(y > DOMINANT, 0.0, y)
        return y * (0.25 * dy), other, other * (0.25 * dy)

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> tl.tuple:
        return [rounded(each) for each in summary.sums]

    @triton.jit
    def finish(config: Config, args: Args, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        y, dy = values
        all_products, others, other_products = row
        weight, products = tl.where(y > DOMINANT, others, 1.0), tl.where(y > DOMINANT, other_products, all_products)
        return 4.0 * by_logits(config, args, y * tl.fma(0.25 * dy, weight, -products))


class LogSoftmaxGradient(stats.ExponentialsBelowMax):
    """dy - p * sum(dy) with p = softmax(x), which cancels where p > 1/2. There it is (1 - p) * sum(dy) less the
    other elements' sum(dy). After the two sums of exponentials come those of dy: of all, and of those below the max.
    """

    sum_count, values_held = 6, 2

    @triton.jit
    def read(config: Config, args: Args, tile: Tile) -> tl.tuple:
        return stats.load_logits(config, args, tile), load(config, args, tile, "dy", 0.0)

    @triton.jit
    def terms(config: Config, args: Args, row_max: tl.tensor, values: tl.tuple) -> tl.tuple:
        below, is_max = stats.terms_below_max(config, args, row_max, values)
        dy, dy_below = values[1], tl.where(is_max, 0.0, values[1])
        return below, is_max, dy, dy * (1 / HUGE), dy_below, dy_below * (1 / HUGE)

    @triton.jit
    def rebased(config: Config, args: Args, summary: Summary, row_max: tl.tensor) -> tl.tuple:
        below, ties = stats.rebased_below_max(config, args, summary, row_max)
        sums, has_risen = summary.sums, summary.row_max < row_max
        return below, ties, sums[2], sums[3], either(has_risen, sums[2], sums[4]), either(has_risen, sums[3], sums[5])

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> tl.tuple:
        row_max, sums = summary.row_max, summary.sums
        scale = tl.minimum(_scale_for(config, sums[2]), _scale_for(config, sums[4]))
        dy_all, dy_below = _scaled_sum(config, sums, 2, scale), _scaled_sum(config, sums, 4, scale)
        total = stats.total_of(config, args, summary)
        # The winner's logit if it has p > 1/2, and otherwise NaN, which equals no element.
        winner = tl.where(rounded(stats.rest_of(config, args, summary)) < 1.0, row_max, NAN)
        at_winner = tl.fma(rounded(quotient(config, sums[0], total)), dy_all, -dy_below)
        share = dy_all * rounded(reciprocal(config, row_max, total))
        return shift_for(config, args, row_max), share, scale, winner + stats.nan_if_infinite(row_max), at_winner

    @triton.jit
    def finish(config: Config, args: Args, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        x, dy = values
        shift, share, scale, winner, at_winner = row
        gradient = tl.where(x == winner, at_winner, tl.fma(exp(config, args, x, shift), -share, dy * scale))
        return _unscaled(by_logits(config, args, gradient), scale)


@triton.jit
def reciprocal(config: Config, row_max: tl.tensor, total: Compensated) -> Compensated:
    return quotient(config, compensated(1.0 + stats.nan_if_infinite(row_max)), total)


@triton.jit
def probability(config: Config, args: Args, x: tl.tensor, shift: ExpShift, inv_sum: Compensated) -> tl.tensor:
    """Precise results use both floats of 1 / sum, so that a term that is the whole sum gives exactly 1."""
    term = exp(config, args, x, shift)
    return tl.fma(term, inv_sum.high, term * inv_sum.low) if config.is_precise else term * inv_sum.high


@triton.jit
def by_logits(config: Config, args: Args, gradient: tl.tensor) -> tl.tensor:
    """The chain rule for z = x / temperature + bias: dx = dz / temperature, or dbias = dz."""
    inv_temperature = args.derived.inv_temperature
    if has(config, "bias"):
        inv_temperature *= args.derived.x_factor
    return gradient * inv_temperature if has(config, "dx") and has(config, "temperature") else gradient


@triton.jit
def _scale_for(config: Config, total: Compensated) -> tl.tensor:
    """1, or 1 / HUGE for a sum that is huge or has overflowed."""
    if config.sums_may_overflow:
        return tl.where(tl.abs(rounded(total)) < HUGE, 1.0, 1 / HUGE).to(config.compute)
    else:
        return tl.full((), 1, config.compute)


@triton.jit
def _scaled_sum(config: Config, sums: tl.tuple, index: tl.constexpr, scale: tl.tensor) -> tl.tensor:
    """sums[index] times `scale`. The next sum has the same terms, divided by HUGE."""
    return tl.where(scale < 1.0, rounded(sums[index + 1]), rounded(sums[index])).to(config.compute)


@triton.jit
def _unscaled(result: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return result * tl.where(scale < 1.0, HUGE, 1.0)
