"""The loop shapes, which all ops share. A unit is the rows of one tile, from end to end."""

import triton
import triton.language as tl

from halfmax.backends.gpu.loops.job import Job, decoded
from halfmax.backends.gpu.loops.summaries import (
    Summary,
    absorb,
    empty_lanes,
    merge_lanes,
    save_part,
    saved_parts,
    summarize_rows,
    with_part,
)
from halfmax.backends.gpu.loops.tiles import Rows, phase_of, rows_of, store, tile_at


@triton.jit
def whole_rows(spec: tl.constexpr, job: Job, scratch: tl.tensor) -> None:
    """The rows fit in registers, so they are read once."""
    job = decoded(spec, job)
    rows = rows_of(spec, job, tl.program_id(0))
    tile = tile_at(spec, job, rows, tl.full((), 0, tl.int64), job.sizes.length)
    values = spec.op.read(spec, job, tile)
    row = spec.op.conclude(spec, job, rows, summarize_rows(spec, job, values) if spec.op.sum_count else None)
    if spec.finishes:
        store(spec, job, tile, spec.op.finish(spec, job, tile, values, row))


@triton.jit
def streamed_rows(spec: tl.constexpr, job: Job, scratch: tl.tensor) -> None:
    """One program does what the next two kernels do, to the bit, and the cache can serve its second read."""
    job = decoded(spec, job)
    rows = rows_of(spec, job, tl.program_id(0))
    parts = empty_lanes(spec, spec.most_parts)
    for part in range(job.sizes.parts):
        parts = with_part(spec, parts, part, _summarize_part(spec, job, rows, part))
    row = spec.op.conclude(spec, job, rows, merge_lanes(spec, job, parts))
    if spec.finishes:
        _finish_span(spec, job, rows, row, tl.full((), 0, tl.int64), job.sizes.length)


@triton.jit
def summarize_parts(spec: tl.constexpr, job: Job, scratch: tl.tensor) -> None:
    job = decoded(spec, job)
    unit, part = _unit_and_part(job, tl.program_id(0))
    save_part(spec, job, scratch, unit, part, _summarize_part(spec, job, rows_of(spec, job, unit), part))


@triton.jit
def finish_parts(spec: tl.constexpr, job: Job, scratch: tl.tensor) -> None:
    """A program for each part, or for each unit if the op only reduces. What was read last is taken first."""
    job = decoded(spec, job)
    unit = tl.num_programs(0) - 1 - tl.program_id(0)
    if spec.finishes:
        unit, part = _unit_and_part(job, unit)
    rows = rows_of(spec, job, unit)
    summary = merge_lanes(spec, job, saved_parts(spec, job, scratch, unit)) if spec.op.sum_count else None
    row = spec.op.conclude(spec, job, rows, summary)
    if spec.finishes:
        begin, end = _span_of(job, part)
        _finish_span(spec, job, rows, row, begin, end)


@triton.jit
def _unit_and_part(job: Job, program: tl.tensor) -> tl.tuple:
    parts = job.sizes.parts.to(tl.int32)
    return program // parts, program % parts


@triton.jit
def _span_of(job: Job, part: tl.tensor) -> tl.tuple:
    begin = job.sizes.part_length.to(tl.int64) * part
    return begin, tl.minimum(begin + job.sizes.part_length, job.sizes.length)


@triton.jit
def _summarize_part(spec: tl.constexpr, job: Job, rows: Rows, part: tl.tensor) -> Summary:
    begin, end = _span_of(job, part)
    lanes = empty_lanes(spec, spec.lanes)
    for done in range(0, end - begin, spec.block):
        lanes = absorb(spec, job, lanes, spec.op.read(spec, job, tile_at(spec, job, rows, begin + done, end)))
    return merge_lanes(spec, job, lanes)


@triton.jit
def _finish_span(spec: tl.constexpr, job: Job, rows: Rows, row: tl.tuple, begin: tl.tensor, end: tl.tensor) -> None:
    blocks = tl.cdiv(end - begin, spec.block)
    if spec.is_rotated:
        # A rotated vector cannot be stored whole. So the aligned vectors are one piece, and the two ends are others.
        ends: tl.constexpr = spec.for_ends
        aligned: tl.constexpr = spec.for_aligned
        head_end = tl.minimum(begin + (-phase_of(spec, job, rows) & (spec.slots - 1)), end)
        tail = end - ((end - head_end) & (spec.slots - 1))
        _finish_blocks(aligned, job, rows, row, head_end, tail, blocks)
        _finish_tile(ends, job, rows, row, begin, head_end)
        _finish_tile(ends, job, rows, row, tail, end)
    else:
        _finish_blocks(spec, job, rows, row, begin, end, blocks)


@triton.jit
def _finish_blocks(
    spec: tl.constexpr, job: Job, rows: Rows, row: tl.tuple, begin: tl.tensor, end: tl.tensor, blocks: tl.tensor
) -> None:
    # Backwards, since the cache is likeliest to hold what was read last.
    for done in range(blocks):
        _finish_tile(spec, job, rows, row, begin + (blocks - 1 - done) * spec.block, end)


@triton.jit
def _finish_tile(spec: tl.constexpr, job: Job, rows: Rows, row: tl.tuple, start: tl.tensor, end: tl.tensor) -> None:
    tile = tile_at(spec, job, rows, start, end)
    store(spec, job, tile, spec.op.finish(spec, job, tile, spec.op.read(spec, job, tile), row))
