"""The four Triton entry points, which all ops share.

A group is the rows of one tile, from end to end. A long row is cut into parts, and a part into tiles.
"""

import triton
import triton.language as tl

from halfmax.backends.gpu.args import Args, decoded
from halfmax.backends.gpu.config import Config
from halfmax.backends.gpu.loops import summaries
from halfmax.backends.gpu.loops.summaries import Summary, empty_lanes, merge_lanes
from halfmax.backends.gpu.loops.tiles import Rows, phase_of, rows_of, store, tile_at


@triton.jit
def whole_rows(config: Config, args: Args, scratch: tl.tensor) -> None:
    """The rows fit in registers, so they are read once."""
    args = decoded(config, args)
    rows = rows_of(config, args, tl.program_id(0))
    tile = tile_at(config, args, rows, tl.full((), 0, tl.int64), args.sizes.length)
    values = config.kernel.read(config, args, tile)
    summary = summaries.summarize_rows(config, args, values) if config.kernel.sum_count else None
    row = config.kernel.conclude(config, args, rows, summary)
    if config.has_finish:
        store(config, args, tile, config.kernel.finish(config, args, tile, values, row))


@triton.jit
def streamed_rows(config: Config, args: Args, scratch: tl.tensor) -> None:
    """One program does the work of the next two kernels, with the same bits. The cache can serve its second read."""
    args = decoded(config, args)
    rows = rows_of(config, args, tl.program_id(0))
    parts = empty_lanes(config, config.max_parts)
    for part in range(args.sizes.parts):
        parts = summaries.with_part(config, parts, part, _summarize_part(config, args, rows, part))
    row = config.kernel.conclude(config, args, rows, merge_lanes(config, args, parts))
    if config.has_finish:
        _finish_span(config, args, rows, row, tl.full((), 0, tl.int64), args.sizes.length)


@triton.jit
def summarize_parts(config: Config, args: Args, scratch: tl.tensor) -> None:
    """Each program writes the summary of one part to the scratch."""
    args = decoded(config, args)
    group, part = _group_and_part(args, tl.program_id(0))
    summary = _summarize_part(config, args, rows_of(config, args, group), part)
    summaries.store_part(config, args, scratch, group, part, summary)


@triton.jit
def finish_parts(config: Config, args: Args, scratch: tl.tensor) -> None:
    """Each program merges its rows' summaries and finishes one part. A reduction has one program for each group."""
    args = decoded(config, args)
    group = tl.num_programs(0) - 1 - tl.program_id(0)  # Backwards: what was read last may still be in the cache.
    if config.has_finish:
        group, part = _group_and_part(args, group)
    rows, summary = rows_of(config, args, group), None
    if config.kernel.sum_count:
        summary = merge_lanes(config, args, summaries.load_parts(config, args, scratch, group))
    row = config.kernel.conclude(config, args, rows, summary)
    if config.has_finish:
        _finish_span(config, args, rows, row, *_span_of(args, part))


@triton.jit
def _group_and_part(args: Args, program: tl.tensor) -> tl.tuple:
    parts = args.sizes.parts.to(tl.int32)
    return program // parts, program % parts


@triton.jit
def _span_of(args: Args, part: tl.tensor) -> tl.tuple:
    begin = args.sizes.part_length.to(tl.int64) * part
    return begin, tl.minimum(begin + args.sizes.part_length, args.sizes.length)


@triton.jit
def _summarize_part(config: Config, args: Args, rows: Rows, part: tl.tensor) -> Summary:
    begin, end = _span_of(args, part)
    lanes = empty_lanes(config, config.lanes)
    for done in range(0, end - begin, config.block):
        values = config.kernel.read(config, args, tile_at(config, args, rows, begin + done, end))
        lanes = summaries.accumulate(config, args, lanes, values)
    return merge_lanes(config, args, lanes)


@triton.jit
def _finish_span(config: Config, args: Args, rows: Rows, row: tl.tuple, begin: tl.tensor, end: tl.tensor) -> None:
    tiles, first, last = tl.cdiv(end - begin, config.block), begin, end
    middle: Config = config.for_middle if config.is_rotated else config
    if config.is_rotated:  # A rotated vector cannot be stored whole, so the unaligned ends are finished on their own.
        first = tl.minimum(begin + (-phase_of(config, args, rows) & (config.slots - 1)), end)
        last = end - ((end - first) & (config.slots - 1))
    for done in range(tiles):  # Backwards, for the cache.
        _finish_tile(middle, args, rows, row, first + (tiles - 1 - done) * config.block, last)
    if config.is_rotated:
        ends: Config = config.for_ends
        _finish_tile(ends, args, rows, row, begin, first)
        _finish_tile(ends, args, rows, row, last, end)


@triton.jit
def _finish_tile(config: Config, args: Args, rows: Rows, row: tl.tuple, start: tl.tensor, end: tl.tensor) -> None:
    tile = tile_at(config, args, rows, start, end)
    store(config, args, tile, config.kernel.finish(config, args, tile, config.kernel.read(config, args, tile), row))
