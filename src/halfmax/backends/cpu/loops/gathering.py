"""Packed lines of every operand. One that is not packed along the vectors passes through scratch."""

from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.job import FIRST, GATHERED_AT, GATHERED_BYTES, MASK, OUT, SECOND
from halfmax.backends.cpu.loops.copies import Spaced, copy_spaced, copy_transposed
from halfmax.backends.cpu.loops.operands import (
    ACROSS,
    ALONG,
    FOLD,
    Line,
    Tile,
    address_of,
    axis_size,
    buffer_of,
    fold_size,
    offset_of,
    row_step,
    stride,
)
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.memory import CACHE_LINE, stream
from halfmax.backends.cpu.simd.quads import QUAD


@kernel
def gather_inputs(job: Job, tile: Tile) -> None:
    """Once for all the passes over a tile."""
    if job.gathers:
        for slot in range(OUT):
            if job.gathered[slot]:
                _gather(job, tile, slot)


@kernel
def open_line(job: Job, tile: Tile, line: int) -> Line:
    """One of a tile's rows, or one of its positions, whichever the tiling has packed."""
    mask_or_weight = _packed(job, tile, MASK, line)
    return Line(
        stream(job.first, _packed(job, tile, FIRST, line)),
        stream(job.second, _packed(job, tile, SECOND, line)),
        stream(job.mask, mask_or_weight),
        stream(job.weight.storage, mask_or_weight),
        stream(job.out, _packed(job, tile, OUT, line)),
        True,
    )


@kernel
def fetch_prior(job: Job, tile: Tile, line: int) -> None:
    """Bring a line what its result is to be blended with."""
    if job.blends and job.gathered[OUT]:
        _copy_line(job, tile, OUT, buffer_of(job, OUT), line, True)


@kernel
def close_line(job: Job, tile: Tile, line: int) -> None:
    """Make what was written to a line reach the result."""
    if job.gathers and job.gathered[OUT]:
        _copy_line(job, tile, OUT, buffer_of(job, OUT), line, False)


@subroutine
def copy_row(job: Job, tile: Tile, slot: int, buffer: int, row: int, start: int, count: int, inwards: bool) -> None:
    """So many positions, into a buffer or out of it.

    Each position is a piece as long as the fold. Unless that is packed, its elements are copied in turn.
    """
    address = tile.origins[slot] + row * stride(job, ACROSS, slot)
    position = tile.start + start + row * job.block * job.is_split
    itemsize, piece, end = job.itemsizes[slot], fold_size(job), position + count
    size = piece * itemsize if stride(job, FOLD, slot) == itemsize else itemsize
    while position < end:
        first = address + offset_of(job, slot, ALONG, job.along_rank, position)
        count = min(end - position, axis_size(job, ALONG) - position % axis_size(job, ALONG))
        for inner in range(1 if size > itemsize else piece):
            pieces = Spaced(first + inner * stride(job, FOLD, slot), stride(job, ALONG, slot))
            copy_spaced(Spaced(buffer + inner * itemsize, piece * itemsize), pieces, count, size, inwards)
        buffer, position = buffer + count * piece * itemsize, position + count


@subroutine
def _gather(job: Job, tile: Tile, slot: int) -> None:
    lines, size = _gathered_lines(job, tile, slot), job.itemsizes[slot]
    count, items, line_step, item_step = tile.rows, tile.length, row_step(job, slot), stride(job, ALONG, slot)
    if not job.tiling.is_packed_along:
        count, items, line_step, item_step = items, count, item_step, line_step
    if line_step == size and item_step != 0 and job.along_rank == 1 and min(count, items) >= QUAD:
        copy_transposed(lines, Spaced(address_of(job, tile, slot, 0, 0), item_step), count, items, size)
    else:
        for line in range(count):
            _copy_line(job, tile, slot, lines.address + line * lines.step, line, True)


@kernel
def _gathered_lines(job: Job, tile: Tile, slot: int) -> Spaced:
    """An odd number of cache lines apart, so that they do not compete for one set."""
    size = (tile.length if job.tiling.is_packed_along else tile.rows) * job.itemsizes[slot]
    return Spaced(job.scratch + GATHERED_AT + slot * GATHERED_BYTES, (size + CACHE_LINE - 1) & -CACHE_LINE | CACHE_LINE)


@kernel
def _packed(job: Job, tile: Tile, slot: int, line: int) -> int:
    if not job.gathers or not job.gathered[slot]:
        row, position = (line, 0) if job.tiling.is_packed_along else (0, line)
        return address_of(job, tile, slot, row, position)
    if slot != OUT:
        lines = _gathered_lines(job, tile, slot)
        return lines.address + line * lines.step
    return buffer_of(job, OUT)


@kernel
def _copy_line(job: Job, tile: Tile, slot: int, buffer: int, line: int, inwards: bool) -> None:
    if job.tiling.is_packed_along:
        copy_row(job, tile, slot, buffer, line, 0, tile.length, inwards)
    else:
        first = tile.origins[slot] + offset_of(job, slot, ALONG, job.along_rank, tile.start + line)
        size = job.itemsizes[slot]
        copy_spaced(Spaced(buffer, size), Spaced(first, stride(job, ACROSS, slot)), tile.rows, size, inwards)
