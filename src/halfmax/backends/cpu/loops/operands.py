"""Finding a call's elements in memory, whatever their strides."""

from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.job import AXIS_BYTES, BUFFER_BYTES, FIRST, HEADER_BYTES, MASK, OUT, SECOND
from halfmax.backends.cpu.loops.copies import Spaced, copy_spaced
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.lanes import spread_lane
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.system import read_constant
from halfmax.backends.cpu.simd.types import Stream, Vec

ACROSS, FOLD, ALONG = 0, 1, 2
"""Indices into the table of axes: the one across rows, its fold, and the innermost reduced one."""


class Tile(NamedTuple):
    origins: tuple[int, int, int, int]
    """By slot, the address of the start of the tile's first row."""
    rows: int
    start: int
    length: int
    outer: int
    first_row: int
    """With the flat index over the outer axes, it finds the operands that have one value for each row."""
    earlier_origins: tuple[int, int, int, int]
    is_earlier_due: bool
    """Whether the same tile of the unit before has yet to be finished, which is done while this one is summed."""


class Line(NamedTuple):
    """The same stretch of each operand, packed: part of one row, or positions of neighbouring rows."""

    first: Stream
    second: Stream
    mask: Stream
    weight: Stream
    out: Stream
    is_final: bool
    """False in the transposed stage, whose inputs are already prepared and whose results have yet to be."""


@kernel
def unit_tile(job: Job, unit: int) -> Tile:
    """The whole of a unit's rows."""
    outer = unit // job.tiles_across if job.outer_rank else 0
    row = (unit - outer * job.tiles_across) * job.tile_rows
    origins = (
        _origin(job, FIRST, outer) + row * stride(job, ACROSS, FIRST),
        _origin(job, SECOND, outer) + row * stride(job, ACROSS, SECOND),
        _origin(job, MASK, outer) + row * stride(job, ACROSS, MASK),
        _origin(job, OUT, outer) + row * stride(job, ACROSS, OUT),
    )
    return Tile(origins, min(job.tile_rows, job.rows - row), 0, job.length, outer, row, origins, False)


@kernel
def following(tile: Tile, earlier: Tile, is_due: bool) -> Tile:
    return Tile(tile.origins, tile.rows, tile.start, tile.length, tile.outer, tile.first_row, earlier.origins, is_due)


@kernel
def earlier_of(tile: Tile) -> Tile:
    origins = tile.earlier_origins
    return Tile(origins, tile.rows, tile.start, tile.length, tile.outer, tile.first_row, origins, False)


@kernel
def stretch(unit: Tile, rows: int, start: int, length: int) -> Tile:
    origins, _, _, _, outer, first_row, earlier_origins, is_earlier_due = unit
    return Tile(origins, rows, start, length, outer, first_row, earlier_origins, is_earlier_due)


@kernel
def tile_at(job: Job, unit: Tile, start: int, end: int, blocks: int) -> Tile:
    """The block at `start`. Of a split row it is up to so many `blocks`; a last, short one goes alone."""
    rows = max(1, min(blocks, (end - start) // job.block)) if job.is_split else unit.rows
    return stretch(unit, rows, start, min(job.block, end - start))


@kernel
def fold_size(job: Job) -> int:
    return axis_size(job, FOLD) if job.is_folded else 1


@kernel
def padded_rows(job: Job, tile: Tile) -> int:
    """A tile's rows in whole vectors. Its lanes are so many for each step along the fold."""
    return (tile.rows + job.width - 1) & -job.width


@kernel
def lane_count(job: Job, tile: Tile) -> int:
    return fold_size(job) * padded_rows(job, tile)


@kernel
def store_per_row(job: Job, tile: Tile, lane: int, operand: Any, values: Vec) -> None:
    """One value for each row of the vector that begins at `lane`, if the call has that operand."""
    count, address = rows_from(job, tile, lane), per_row_address(job, tile, lane, operand.slot)
    step, buffer = stride(job, ACROSS, operand.slot), buffer_of(job, OUT)
    is_packed = step == operand.itemsize or count == 1
    store(stream(operand.storage, address if is_packed else buffer), 0, count, values)
    if operand.itemsize and not is_packed:
        copy_spaced(Spaced(buffer, operand.itemsize), Spaced(address, step), count, operand.itemsize, False)


@kernel
def load_per_row(job: Job, tile: Tile, lane: int, operand: Any) -> Vec:
    """Zeros if the call lacks that operand."""
    count, address = rows_from(job, tile, lane), per_row_address(job, tile, lane, operand.slot)
    step, buffer = stride(job, ACROSS, operand.slot), buffer_of(job, OUT)
    if operand.itemsize and step == 0:
        return spread_lane(load(job.lanes, stream(operand.storage, address), 0, 1), 0)
    if operand.itemsize and step != operand.itemsize:
        copy_spaced(Spaced(buffer, operand.itemsize), Spaced(address, step), count, operand.itemsize, True)
        address = buffer
    return load(job.lanes, stream(operand.storage, address), 0, count)


@kernel
def rows_from(job: Job, tile: Tile, lane: int) -> int:
    """How many lanes of the vector that begins at `lane` hold a row."""
    return min(job.width, tile.rows - _place(job, tile, lane)[1])


@kernel
def per_row_address(job: Job, tile: Tile, lane: int, slot: int) -> int:
    """Of a lane's value, in an operand that has one for each row."""
    inner, row = _place(job, tile, lane)
    offset = (tile.first_row + row) * stride(job, ACROSS, slot) + inner * stride(job, FOLD, slot)
    return _origin(job, slot, tile.outer) + offset


@kernel
def address_of(job: Job, tile: Tile, slot: int, row: int, position: int) -> int:
    """Right for an operand that is not gathered."""
    return tile.origins[slot] + row * row_step(job, slot) + (tile.start + position) * stride(job, ALONG, slot)


@kernel
def row_step(job: Job, slot: int) -> int:
    return job.block * stride(job, ALONG, slot) if job.is_split else stride(job, ACROSS, slot)


@kernel
def stride(job: Job, axis: int, slot: int) -> int:
    return read_constant(job.header + HEADER_BYTES + axis * AXIS_BYTES + 8 * (1 + slot))


@kernel
def axis_size(job: Job, axis: int) -> int:
    return stride(job, axis, -1)


@kernel
def _origin(job: Job, slot: int, outer: int) -> int:
    address = read_constant(job.operands + 8 * slot)
    return address + offset_of(job, slot, ALONG + job.along_rank, job.outer_rank, outer) if outer else address


@kernel
def offset_of(job: Job, slot: int, first_axis: int, rank: int, index: int) -> int:
    """Where the element with a flat `index` over `rank` axes lies."""
    offset, last_axis = 0, first_axis + rank - 1
    for axis in range(first_axis, last_axis):
        index, remainder = divmod(index, axis_size(job, axis))
        offset += remainder * stride(job, axis, slot)
    return offset + index * stride(job, last_axis, slot)


@kernel
def _place(job: Job, tile: Tile, lane: int) -> tuple[int, int]:
    """A lane's step along the fold, and its row."""
    return divmod(lane, padded_rows(job, tile)) if job.is_folded else (0, lane)


@kernel
def buffer_of(job: Job, slot: int) -> int:
    return job.scratch + slot * BUFFER_BYTES
