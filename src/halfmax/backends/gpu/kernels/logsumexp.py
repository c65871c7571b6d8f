"""logsumexp, its gradient, and its weighted form."""

import triton
import triton.language as tl

from halfmax.backends.gpu.args import Args
from halfmax.backends.gpu.config import Config
from halfmax.backends.gpu.kernels import elementary as el
from halfmax.backends.gpu.kernels.compensated import Compensated, compensated, either, rounded, scaled
from halfmax.backends.gpu.kernels.elementary import INF, LN2_HIGH, LN2_LOW, NAN, ExpShift
from halfmax.backends.gpu.kernels.softmax import by_logits, probability, reciprocal
from halfmax.backends.gpu.kernels.statistics import Exponentials, ExponentialsBelowMax, load_logits, rest_of
from halfmax.backends.gpu.loops.summaries import Summary
from halfmax.backends.gpu.loops.tiles import Rows, Tile, load, load_per_row, store_per_row


class LogSumExp(ExponentialsBelowMax):
    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> None:
        log_sum = el.log1p(config, rest_of(config, args, summary))
        store_per_row(config, args, rows, "y", tl.fma(summary.row_max, args.derived.inv_temperature, log_sum))


class LogSumExpGradient(Exponentials):
    """softmax(x) times the row's dy."""

    @triton.jit
    def prepare(config: Config, args: Args, rows: Rows) -> tl.tensor:
        return load_per_row(config, args, rows, "dy")

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> tl.tuple:
        total = summary.sums[0]
        is_empty = total.high == 0.0  # Every x is -inf. Such a row gets zeros, and not 0 / 0.
        inv_sum = either(is_empty, total, reciprocal(config, summary.row_max, total))
        return el.shift_for(config, args, summary.row_max), inv_sum, tl.where(is_empty, 0.0, rows.prepared)

    @triton.jit
    def finish(config: Config, args: Args, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        shift, inv_sum, dy = row
        return by_logits(config, args, probability(config, args, values[0], shift, inv_sum) * dy)


@triton.jit
def _log_size(config: Config, args: Args, values: tl.tuple) -> Compensated:
    """x + temperature * log(2**exponent(b)), which orders the products b * exp(x / temperature) by size.

    Beside a huge x the second term rounds away, so `low` keeps what was lost, as a whole number of powers of two.
    """
    x, b = values
    exponent = el.exponent_of(config, b)
    high = tl.fma(exponent, args.derived.inv_rate, x)
    high = tl.where(b == 0.0, -INF, tl.where(tl.abs(b) == INF, high + INF, high))
    low = el.nearest(config, tl.fma(x - high, args.derived.rate, exponent))
    return Compensated(high, tl.where(tl.abs(high) == INF, high, low))


@triton.jit
def _shift_for(config: Config, args: Args, log_size: Compensated) -> ExpShift:
    shift = el.shift_for(config, args, log_size.high)
    return ExpShift(shift.offset, shift.power + el.clamped(log_size.low, 2 * config.exponent_bias))


class WeightedLogSumExp(Exponentials):
    """log(sum(b * exp(x / temperature))) for weights of any sign and size. The shift follows the largest product."""

    values_held, has_compensated_max = 2, True
    max_keys = _log_size

    @triton.jit
    def read(config: Config, args: Args, tile: Tile) -> tl.tuple:
        return load_logits(config, args, tile), load(config, args, tile, "b", 0.0)

    @triton.jit
    def terms(config: Config, args: Args, row_max: Compensated, values: tl.tuple) -> tl.tuple:
        # b's exponent moves into the exponential, so that neither factor overflows or underflows.
        x, b = values
        shift, exponent = _shift_for(config, args, row_max), el.exponent_of(config, b)
        mantissa = b * el.power_of_two(config, -exponent)
        term = mantissa * el.exp(config, args, x, ExpShift(shift.offset, shift.power - exponent))
        return (tl.where(b == 0.0, 0.0, tl.where(_log_size(config, args, values).high == INF, b * INF, term)),)

    @triton.jit
    def rebased(config: Config, args: Args, summary: Summary, row_max: Compensated) -> tl.tuple:
        old, new = _shift_for(config, args, summary.row_max), _shift_for(config, args, row_max)
        return (scaled(summary.sums[0], el.rescaling(config, args, old, new)),)

    @triton.jit
    def conclude(config: Config, args: Args, rows: Rows, summary: Summary) -> None:
        # With |total| = mantissa * 2**exponent: offset / temperature + (exponent + power) * log(2) + log(mantissa).
        total, shift = rounded(summary.sums[0]), _shift_for(config, args, summary.row_max)
        exponent = el.exponent_of(config, total)
        result = el.log1p(config, compensated(tl.abs(total) * el.power_of_two(config, -exponent) - 1.0))
        result = tl.fma(exponent + shift.power, el.constant(config, LN2_LOW), result)
        result = tl.fma(exponent + shift.power, el.constant(config, LN2_HIGH), result)
        result = tl.fma(shift.offset, args.derived.inv_temperature, result)
        result = tl.where(total == 0.0, -INF, tl.where(tl.abs(total) == INF, INF, result))
        store_per_row(config, args, rows, "y", tl.where(total < 0.0, NAN, result))
        store_per_row(config, args, rows, "log_magnitude", result)
        store_per_row(config, args, rows, "sign", tl.where(total > 0.0, 1.0, tl.where(total < 0.0, -1.0, total)))
