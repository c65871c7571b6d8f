"""The tiling for short or strided rows, and for short inner axes: a tile is transposed into the stage, and out again.

That is done a *patch* at a time: a stretch of as many rows as a vector has lanes. A patch that cannot be taken in
whole quads where it lies passes through a buffer.
"""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.job import FIRST, MASK, OUT, SECOND, STAGE_BYTES
from halfmax.backends.cpu.loops.copies import Spaced, copy_spaced
from halfmax.backends.cpu.loops.gathering import copy_row
from halfmax.backends.cpu.loops.lanewise import Lanewise, finish_line, stage_at
from halfmax.backends.cpu.loops.lines import Upcoming, read, write
from halfmax.backends.cpu.loops.operands import (
    ACROSS,
    Line,
    Tile,
    address_of,
    buffer_of,
    fold_size,
    lane_count,
    padded_rows,
    row_step,
    stride,
)
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.lanes import bundle_of, vectors_of
from halfmax.backends.cpu.simd.memory import crossed, load, store_record, stream
from halfmax.backends.cpu.simd.quads import QUAD
from halfmax.backends.cpu.simd.types import Stream

PATCH_ELEMENTS = 256
"""Of one row, at most. A patch then fills a buffer."""


class Patch(NamedTuple):
    row: int
    position: int
    positions: int
    elements: int
    """Of one row, counting its fold."""


class Transposed(Lanewise):
    is_packed_along = True

    @kernel
    def fetch(job: Job, tile: Tile) -> None:
        pitch, most = padded_rows(job, tile), _patch_positions(job)
        for row in range(0, tile.rows, job.width):
            position = 0
            while position < tile.length:
                patch = _patch(job, tile, row, position, most)
                line, first, second = (
                    _open(job, tile, patch, False),
                    _staged(job, tile, patch, 0),
                    _staged(job, tile, patch, STAGE_BYTES),
                )
                for index in range(0, patch.elements, QUAD):
                    firsts, seconds = read(job, job.bundle, line, index, job.bundle.width)
                    store_record(first, index * pitch, pitch, vectors_of(firsts))
                    if job.stages_second:
                        store_record(second, index * pitch, pitch, vectors_of(seconds))
                position += most

    @kernel
    def line(job: Job, tile: Tile, position: int) -> Line:
        first = stage_at(job, tile, position, 0)
        return Line(first, stage_at(job, tile, position, STAGE_BYTES), None, None, first, False)

    @kernel
    def line_length(job: Job, tile: Tile) -> int:
        return lane_count(job, tile)

    @kernel
    def finish(job: Job, tile: Tile) -> None:
        for position in range(tile.length):
            finish_line(job, tile, position)
        pitch, most = padded_rows(job, tile), _patch_positions(job)
        for row in range(0, tile.rows, job.width):
            position = 0
            while position < tile.length:
                patch = _patch(job, tile, row, position, most)
                line, results = _open(job, tile, patch, True), _staged(job, tile, patch, 0)
                # Backwards, so that what a row's last quad spills into the next row is overwritten.
                for index in range((patch.elements - 1) & -QUAD, -1, -QUAD):
                    write(job, job.bundle, line, index, job.bundle.width, _quad(job, results, index * pitch, pitch))
                if not _is_direct(job, tile, patch, OUT):
                    _copy_patch(job, tile, patch, OUT, False)
                position += most

    @kernel
    def ahead_of_peaks(job: Job, tile: Tile, position: int) -> Upcoming:
        return Upcoming(None, None, None)

    @kernel
    def ahead_of_sums(job: Job, tile: Tile, position: int) -> Upcoming:
        """The next tile's inputs and this one's result, as if each were one stretch."""
        index = position * lane_count(job, tile)
        return Upcoming(
            stream(job.first, address_of(job, tile, FIRST, tile.rows, 0) + index * job.itemsizes[FIRST]),
            stream(job.second, address_of(job, tile, SECOND, tile.rows, 0) + index * job.itemsizes[SECOND]),
            stream(job.out, address_of(job, tile, OUT, 0, 0) + index * job.itemsizes[OUT]),
        )

    ahead_of_finish = ahead_of_peaks


@kernel
def _patch_positions(job: Job) -> int:
    return PATCH_ELEMENTS // fold_size(job) & -QUAD


@kernel
def _patch(job: Job, tile: Tile, row: int, position: int, most: int) -> Patch:
    positions = min(most, tile.length - position)
    return Patch(row, position, positions, positions * fold_size(job))


@kernel
def _staged(job: Job, tile: Tile, patch: Patch, offset: int) -> Stream:
    return stage_at(job, tile, patch.position, offset + patch.row * job.compute.itemsize)


@kernel
def _quad(job: Job, staged: Stream, index: int, pitch: int) -> Stream:
    return bundle_of(
        load(job.lanes, staged, index, job.width),
        load(job.lanes, staged, index + pitch, job.width),
        load(job.lanes, staged, index + 2 * pitch, job.width),
        load(job.lanes, staged, index + 3 * pitch, job.width),
    )


@kernel
def _open(job: Job, tile: Tile, patch: Patch, is_for_writing: bool) -> Line:
    first = _rows(job, tile, patch, FIRST, not is_for_writing)
    second = _rows(job, tile, patch, SECOND, not is_for_writing)
    mask = _rows(job, tile, patch, MASK, not (is_for_writing and job.weight.itemsize))
    out = _rows(job, tile, patch, OUT, is_for_writing and job.blends)
    return Line(
        crossed(job.first, first.address, first.step),
        crossed(job.second, second.address, second.step),
        crossed(job.mask, mask.address, mask.step),
        crossed(job.weight.storage, mask.address, mask.step),
        crossed(job.out, out.address, out.step),
        True,
    )


@kernel
def _rows(job: Job, tile: Tile, patch: Patch, slot: int, is_read: bool) -> Spaced:
    if _is_direct(job, tile, patch, slot):
        return Spaced(address_of(job, tile, slot, patch.row, patch.position), row_step(job, slot))
    if is_read and job.itemsizes[slot]:
        _copy_patch(job, tile, patch, slot, True)
    return Spaced(buffer_of(job, slot), _buffer_step(job, patch, slot))


@kernel
def _is_direct(job: Job, tile: Tile, patch: Patch, slot: int) -> bool:
    rows_after = tile.rows - patch.row - job.width
    if job.gathered[slot] or rows_after < 0:
        return False
    # A last quad may reach into the next rows, if those follow at once and their results are still to come.
    follow = row_step(job, slot) == patch.elements * job.itemsizes[slot] and rows_after >= QUAD
    return patch.elements % QUAD == 0 or (follow and not (slot == OUT and job.blends))


@kernel
def _buffer_step(job: Job, patch: Patch, slot: int) -> int:
    """0 if all rows are the same."""
    is_broadcast = slot != OUT and not job.is_split and stride(job, ACROSS, slot) == 0
    return 0 if is_broadcast else ((patch.elements + QUAD - 1) & -QUAD) * job.itemsizes[slot]


@subroutine
def _copy_patch(job: Job, tile: Tile, patch: Patch, slot: int, inwards: bool) -> None:
    buffer = Spaced(buffer_of(job, slot), _buffer_step(job, patch, slot))
    rows = min(job.width, tile.rows - patch.row) if buffer.step else 1
    if job.gathers and job.gathered[slot]:
        for row in range(rows):
            at = buffer.address + row * buffer.step
            copy_row(job, tile, slot, at, patch.row + row, patch.position, patch.positions, inwards)
    else:
        memory = Spaced(address_of(job, tile, slot, patch.row, patch.position), row_step(job, slot))
        copy_spaced(buffer, memory, rows, patch.elements * job.itemsizes[slot], inwards)
