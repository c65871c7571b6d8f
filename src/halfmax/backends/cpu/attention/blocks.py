"""The summaries of one block of keys. A *tile* is the rows whose scores are in scratch at one time."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.attention.config import Config
from halfmax.backends.cpu.attention.layout import BLOCK, COLUMN_AXIS, ROW_AXIS, SHIFT_VECTORS, Args
from halfmax.backends.cpu.attention.masks import HIDDEN, Span, apply_masks, find_spans, span_of, union_of_spans
from halfmax.backends.cpu.attention.multiplication import multiply_keys, multiply_values, pack_block, tile_scores
from halfmax.backends.cpu.attention.rows import (
    NextBlock,
    Unit,
    contiguous_rows,
    next_block,
    prefetch_share,
    scaled_queries,
    strides,
)
from halfmax.backends.cpu.attention.summaries import clear, elements, is_finite, shift_of, value_sums
from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.kernels.elementary import ExpShift, capped
from halfmax.backends.cpu.products import Matrix, below
from halfmax.backends.cpu.simd.arithmetic import maximum, splat, where
from halfmax.backends.cpu.simd.lanes import all_true, max_of_vectors, spread_lane, spread_max, sum_of_vectors
from halfmax.backends.cpu.simd.memory import load, store, store_record, stream
from halfmax.backends.cpu.simd.tuples import load_record


class Block(NamedTuple):
    start: int
    """The position of its first key, which is row 0 of these matrices."""
    keys: Matrix
    values: Matrix
    upcoming: NextBlock


class Tile(NamedTuple):
    first_row: int
    rows: int
    span: Span
    summaries: Matrix


@subroutine
def summarize(config: Config, args: Args, unit: Unit, start: int, summaries: Matrix) -> bool:
    """Summarize the block at `start` for each of the unit's rows. If none sees a key, write nothing and give False."""
    span = find_spans(config, args, unit.rows, start)
    if span.start >= span.end:
        return False
    block = _read_block(config, args, unit, start, span)
    for row in range(0, unit.rows, args.sizes.tile_rows):
        rows = min(args.sizes.tile_rows, unit.rows - row)
        tile = Tile(row, rows, union_of_spans(config, args, row, rows), below(summaries, row))
        if tile.span.start >= tile.span.end:
            clear(config, args, tile.summaries, rows)
            continue
        sums = value_sums(config, tile.summaries)
        multiply_keys(config, args, below(scaled_queries(args), row), block.keys, rows, tile.span)
        _exponentiate(config, args, block, tile)
        multiply_values(config, args, sums, tile_scores(args), block.values, rows, tile.span, args.sizes.is_packed != 0)
        for inner in range(rows):
            # A hidden value has the weight 0, and 0 times NaN or an infinity is NaN.
            own = span_of(args, row + inner)
            hides = args.sizes.has_where | args.sizes.has_bias or own.start > tile.span.start or own.end < tile.span.end
            if hides and not is_finite(config, elements(config, sums, inner), args.sizes.value_size):
                _sum_visible_values(config, args, block, tile, inner)
    return True


@kernel
def _read_block(config: Config, args: Args, unit: Unit, start: int, span: Span) -> Block:
    """Make the keys and values in `span` contiguous, and pack them if the rows are many."""
    sizes, offsets, count = args.sizes, args.offsets, span.end - span.start
    across, down = strides(args, COLUMN_AXIS), strides(args, ROW_AXIS)
    keys = below(Matrix(unit.operands.key, down.key), start + span.start)
    values = below(Matrix(unit.operands.value, down.value), start + span.start)
    key_bytes, value_bytes = config.key.storage.itemsize, config.value.storage.itemsize
    keys = contiguous_rows(args.scratch + offsets.gathered_keys, keys, across.key, count, sizes.size, key_bytes)
    values = contiguous_rows(
        args.scratch + offsets.gathered_values, values, across.value, count, sizes.value_size, value_bytes
    )
    keys, values = below(keys, -span.start), below(values, -span.start)
    if sizes.is_packed:
        pack_block(config, args, keys, values, span)
    return Block(start, keys, values, next_block(args, unit, start))


@kernel
def _exponentiate(config: Config, args: Args, block: Block, tile: Tile) -> None:
    """Turn the scores into weights, and write each row's maximum and sum."""
    bundle, step, width, (start, end) = config.bundle, config.step, config.width, tile.span
    shifts = stream(config.compute, args.scratch + args.offsets.shifts)
    # The shifts have a loop of their own, so that one row's chain of latencies overlaps with the next row's.
    for row in range(tile.rows):
        scores, largest = elements(config, tile_scores(args), row), splat(bundle, -math.inf)
        if args.scalars.softcap:
            for at in range(start, end, step):
                store(scores, at, step, capped(config, args, load(bundle, scores, at, step))[0])
        apply_masks(config, args, tile.first_row + row, block.start, tile.span, scores)
        for at in range(start, end, step):
            largest = maximum(load(bundle, scores, at, step), largest)
        row_max = spread_max(max_of_vectors(largest))
        shift = shift_of(config, args, tile.first_row + row, row_max)
        store(elements(config, tile.summaries, row), 0, width, row_max)
        store_record(shifts, row * SHIFT_VECTORS * width, width, shift)
        if not all_true(shift.offset == 0.0):
            for at in range(start, end, step):
                store(scores, at, step, load(bundle, scores, at, step) - shift.offset)
    for row in range(tile.rows):
        if args.sizes.is_packed:
            prefetch_share(config, args, block.upcoming, tile.first_row + row)
        scores, total, other = elements(config, tile_scores(args), row), splat(bundle, 0.0), splat(bundle, 0.0)
        shift = load_record(config.lanes, ExpShift, shifts, row * SHIFT_VECTORS * width, width)
        for at in range(start, end, step):
            weights = config.exp(config, args.rates, load(bundle, scores, at, step), shift)
            store(scores, at, step, weights)
            total, other = other, total + weights  # Two sums in turn, so that each rounds half as often.
        store(elements(config, tile.summaries, row), width, width, sum_of_vectors(total + other))


@subroutine
def _sum_visible_values(config: Config, args: Args, block: Block, tile: Tile, row: int) -> None:
    """Sum one row again, in the same order, from a copy of the values that has zeros for the hidden ones."""
    lanes, width, size, storage = config.lanes, config.width, args.sizes.value_size, config.value.storage
    marks = stream(config.compute, args.scratch + args.offsets.marks)
    for at in range(0, BLOCK, width):
        store(marks, at, width, splat(lanes, 0.0))
    apply_masks(config, args, tile.first_row + row, block.start, tile.span, marks)
    cleaned = Matrix(args.scratch + args.offsets.cleaned_values, size * storage.itemsize)
    for key in range(tile.span.start, tile.span.end):
        is_hidden = spread_lane(load(lanes, marks, key, width), 0) == HIDDEN
        source, to = stream(storage, below(block.values, key).address), stream(storage, below(cleaned, key).address)
        for at in range(0, size, width):
            count = min(width, size - at)
            store(to, at, count, where(is_hidden, 0.0, load(lanes, source, at, count)))
    sums, weights = below(value_sums(config, tile.summaries), row), below(tile_scores(args), row)
    multiply_values(config, args, sums, weights, cleaned, 1, tile.span, False)
