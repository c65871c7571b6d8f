"""The row statistics that several ops share: the states of the online softmax, and sums that may overflow."""

import triton
import triton.language as tl

from halfmax.backends.gpu.args import Args
from halfmax.backends.gpu.config import Config, has
from halfmax.backends.gpu.kernels.base import RowKernel
from halfmax.backends.gpu.kernels.compensated import Compensated, compensated, plus, quotient, rounded, scaled
from halfmax.backends.gpu.kernels.elementary import INF, clamped, exp, rescaling, shift_for
from halfmax.backends.gpu.loops.axes import filled
from halfmax.backends.gpu.loops.summaries import Summary
from halfmax.backends.gpu.loops.tiles import Tile, load


class PlainSums(RowKernel):
    """Sums that need no maximum, and so are never rescaled."""

    @triton.jit
    def max_keys(config: Config, args: Args, values: tl.tuple) -> tl.tensor:
        return filled(config.rows, config.lanes, 0, config.compute)

    @triton.jit
    def rebased(config: Config, args: Args, summary: Summary, row_max: tl.tensor) -> tl.tuple:
        return summary.sums


@triton.jit
def load_logits(config: Config, args: Args, tile: Tile) -> tl.tensor:
    """x. With a bias, (x / temperature + bias) * bias_factor, rounded once however much the two cancel."""
    x = load(config, args, tile, "x", -INF)
    if has(config, "bias"):
        x, bias, factor = x * args.derived.x_factor, load(config, args, tile, "bias", 0.0), args.derived.bias_factor
        if has(config, "temperature") and config.compute == tl.float32:  # Otherwise the factor is exact.
            product = bias * factor
            error = tl.fma(bias, args.derived.bias_factor_error, tl.fma(bias, factor, -product))
            x = rounded(plus(Compensated(product, error), x))
        else:
            x = tl.fma(bias, factor, x)
    return x


class Exponentials(RowKernel):
    """Online softmax: the running maximum of the first value, and the sum of its shifted exponentials."""

    sum_count = 1

    @triton.jit
    def read(config: Config, args: Args, tile: Tile) -> tl.tuple:
        return (load_logits(config, args, tile),)

    @triton.jit
    def max_keys(config: Config, args: Args, values: tl.tuple) -> tl.tensor:
        return values[0]

    @triton.jit
    def terms(config: Config, args: Args, row_max: tl.tensor, values: tl.tuple) -> tl.tuple:
        return (exp(config, args, values[0], shift_for(config, args, row_max)),)

    @triton.jit
    def rebased(config: Config, args: Args, summary: Summary, row_max: tl.tensor) -> tl.tuple:
        return (scaled(summary.sums[0], decay(config, args, summary.row_max, row_max)),)


@triton.jit
def decay(config: Config, args: Args, old_max: tl.tensor, new_max: tl.tensor) -> tl.tensor:
    """The factor by which shifted exponentials shrink when the maximum rises."""
    return rescaling(config, args, shift_for(config, args, old_max), shift_for(config, args, new_max))


@triton.jit
def terms_below_max(config: Config, args: Args, row_max: tl.tensor, values: tl.tuple) -> tl.tuple:
    is_max = values[0] == row_max
    return tl.where(is_max, 0.0, exp(config, args, values[0], shift_for(config, args, row_max))), is_max


@triton.jit
def rebased_below_max(config: Config, args: Args, summary: Summary, row_max: tl.tensor) -> tl.tuple:
    """If the maximum has risen, the elements that were at it join the sum of those below."""
    below, ties = summary.sums[0], summary.sums[1]
    has_risen = summary.row_max < row_max
    joining = rounded(ties) * exp(config, args, summary.row_max, shift_for(config, args, row_max))
    below = plus(scaled(below, decay(config, args, summary.row_max, row_max)), tl.where(has_risen, joining, 0.0))
    return below, Compensated(tl.where(has_risen, 0.0, ties.high), tl.where(has_risen, 0.0, ties.low))


class ExponentialsBelowMax(Exponentials):
    """Sums the exponentials below the maximum, and counts the elements at it. So 1 + tiny does not round to 1."""

    sum_count = 2
    terms = terms_below_max
    rebased = rebased_below_max


@triton.jit
def rest_of(config: Config, args: Args, summary: Summary) -> Compensated:
    """sum(exp((x - row_max) / temperature)) - 1, from the sums of `ExponentialsBelowMax`. It is 0 if all x are -inf."""
    below = quotient(config, summary.sums[0], compensated(max_term(config, args, summary.row_max)))
    return plus(below, tl.where(summary.row_max == -INF, 0.0, rounded(summary.sums[1]) - 1.0))


@triton.jit
def total_of(config: Config, args: Args, summary: Summary) -> Compensated:
    """The sum of all the shifted exponentials, from the sums of `ExponentialsBelowMax`."""
    return plus(summary.sums[0], rounded(summary.sums[1]) * max_term(config, args, summary.row_max))


@triton.jit
def max_term(config: Config, args: Args, row_max: tl.tensor) -> tl.tensor:
    """The maximum's own shifted exponential, which is between 0.7 and 1.42."""
    return exp(config, args, clamped(row_max, config.largest), shift_for(config, args, row_max))


@triton.jit
def half_log_prob(args: Args, x: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor) -> tl.tensor:
    """((x - row_max) / temperature - log_sum) / 2. Halving first keeps the difference from overflowing."""
    return tl.fma(tl.fma(x, tl.full((), 0.5, x.dtype), -0.5 * row_max), args.derived.inv_temperature, -0.5 * log_sum)


@triton.jit
def nan_if_infinite(x: tl.tensor) -> tl.tensor:
    """0 for a finite x, else NaN. A row whose maximum is infinite has no softmax; adding this makes it NaN."""
    return x - x
