"""Online softmax. A row's summary of some keys is a vector with its maximum score, a vector whose lanes add up to the
sum of the exponentials, and the sums of the exponentials times the values.

The exponentials are shifted by the maximum's `ExpShift`, so merging scales them by an exact power of two. A summary
whose sum is 0 is empty, and all its other sums are 0 too.
"""

import math

from halfmax.backends.cpu.attention.config import Config
from halfmax.backends.cpu.attention.layout import Args
from halfmax.backends.cpu.attention.rows import row_of
from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.kernels.elementary import ExpShift, exp_shift, log1p, rescaling, shift_for
from halfmax.backends.cpu.products import Matrix, below, beside
from halfmax.backends.cpu.simd.arithmetic import maximum, splat, where
from halfmax.backends.cpu.simd.compensated import Compensated, plus, rounded
from halfmax.backends.cpu.simd.lanes import all_true, first_lanes, spread_sum
from halfmax.backends.cpu.simd.memory import load, store, store_record, stream
from halfmax.backends.cpu.simd.system import read_word, write_word
from halfmax.backends.cpu.simd.types import Stream, Vec


@kernel
def summaries_at(args: Args, address: int) -> Matrix:
    return Matrix(address, args.offsets.summary_stride)


@kernel
def value_sums(config: Config, summaries: Matrix) -> Matrix:
    return beside(summaries, 2 * config.vector_bytes)


@kernel
def elements(config: Config, matrix: Matrix, row: int) -> Stream:
    return stream(config.compute, below(matrix, row).address)


@kernel
def headroom_at(args: Args, row: int) -> int:
    return args.scratch + args.offsets.headrooms + 8 * row


@kernel
def shift_of(config: Config, args: Args, row: int, row_max: Vec) -> ExpShift:
    shift = shift_for(config, args.rates, row_max)
    return exp_shift(config, args.rates, shift.offset, shift.power + read_word(headroom_at(args, row)))


@subroutine
def clear(config: Config, args: Args, summaries: Matrix, rows: int) -> None:
    width, zeros = config.width, splat(config.lanes, 0.0)
    for row in range(rows):
        summary = elements(config, summaries, row)
        store(summary, 0, width, zeros - math.inf)
        for at in range(width, 2 * width + args.sizes.value_size, width):
            store(summary, at, width, zeros)


@subroutine
def merge(config: Config, args: Args, totals: Matrix, errors: Matrix, summaries: Matrix, rows: int) -> None:
    """Add each row's summary to its total, and the rounding errors of that to `errors`."""
    lanes, width, rates = config.lanes, config.width, args.rates
    for row in range(rows):
        highs, lows, terms = (
            elements(config, totals, row),
            elements(config, errors, row),
            elements(config, summaries, row),
        )
        if all_true(load(lanes, terms, width, width) == 0.0):
            continue
        old_max, own_max = load(lanes, highs, 0, width), load(lanes, terms, 0, width)
        row_max = maximum(old_max, own_max)
        store_record(highs, 0, 0, row_max)
        shift = shift_for(config, rates, row_max)
        old_factor = rescaling(config, rates, shift_for(config, rates, old_max), shift)
        own_factor = rescaling(config, rates, shift_for(config, rates, own_max), shift)
        for at in range(width, 2 * width + args.sizes.value_size, width):
            old = Compensated(load(lanes, highs, at, width) * old_factor, load(lanes, lows, at, width) * old_factor)
            total = plus(old, load(lanes, terms, at, width) * own_factor)
            store(highs, at, width, total.high)
            store(lows, at, width, total.low)


@subroutine
def add_errors(config: Config, args: Args, totals: Matrix, errors: Matrix, rows: int) -> None:
    lanes, width = config.lanes, config.width
    for row in range(rows):
        highs, lows = elements(config, totals, row), elements(config, errors, row)
        for at in range(width, 2 * width + args.sizes.value_size, width):
            store_record(
                highs, at, 0, rounded(Compensated(load(lanes, highs, at, width), load(lanes, lows, at, width)))
            )


@subroutine
def write_results(config: Config, args: Args, totals: Matrix, rows: int) -> bool:
    """Returns False if a row's sums are not finite. They may have overflowed, so its `headroom` is set for a retry."""
    lanes, width, size, are_finite = config.lanes, config.width, args.sizes.value_size, True
    for row in range(rows):
        summary, sums = elements(config, totals, row), elements(config, value_sums(config, totals), row)
        total, y = spread_sum(load(lanes, summary, width, width)), stream(config.y, row_of(args, row).y)
        factor = where(total == 0.0, 0.0, 1.0 / total)
        for at in range(0, size & -width, width):
            store(y, at, width, load(lanes, sums, at, width) * factor)
        if size % width:
            store(y, size & -width, size % width, load(lanes, sums, size & -width, width) * factor)
        if args.sizes.has_statistics:
            _write_statistics(config, args, row, totals, total, factor)
        if config.may_overflow and not is_finite(config, sums, size):
            write_word(headroom_at(args, row), args.sizes.headroom)
            are_finite = False
    return are_finite


@kernel
def is_finite(config: Config, numbers: Stream, count: int) -> bool:
    lanes, width, whole = config.lanes, config.width, count & -config.width
    zeros = where(first_lanes(lanes, count - whole), load(lanes, numbers, whole, width), 0.0) * 0.0
    for at in range(0, whole, width):
        zeros += load(lanes, numbers, at, width) * 0.0
    return all_true(zeros == 0.0)


@kernel
def _write_statistics(config: Config, args: Args, row: int, totals: Matrix, total: Vec, factor: Vec) -> None:
    lanes, width, size, own = config.lanes, config.width, args.sizes.value_size, row_of(args, row)
    sums, row_max = (
        elements(config, value_sums(config, totals), row),
        load(lanes, elements(config, totals, row), 0, width),
    )
    for at in range(0, size, width):
        store(
            stream(config.statistics, own.unrounded), at, min(size - at, width), load(lanes, sums, at, width) * factor
        )
    shift = shift_of(config, args, row, row_max)
    others = maximum(0.0, total / config.exp(config, args.rates, row_max - shift.offset, shift) - 1.0)
    logsumexp = row_max + log1p(config, Compensated(others, splat(lanes, 0.0)))
    store(stream(config.statistics, own.logsumexp), 0, 1, where(total == 0.0, 0.0, logsumexp))
