"""Finding a call's elements in memory, whatever their strides."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.args import AXIS_BYTES, Args
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.loops.config import Config, Operand
from halfmax.backends.cpu.loops.copies import Spaced, copy_spaced
from halfmax.backends.cpu.scratch import (
    BUFFER_BYTES,
)
from halfmax.backends.cpu.simd.arithmetic import where
from halfmax.backends.cpu.simd.lanes import spread_lane
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.system import read_constant
from halfmax.backends.cpu.simd.tuples import each
from halfmax.backends.cpu.simd.types import Stream, Vec
from halfmax.backends.cpu.variant import FIRST, MASK, OUT, SECOND, THIRD

ACROSS, FOLD, ALONG = 0, 1, 2
"""Indices into the table of axes: the one across rows, its fold, and the innermost reduced one."""


class Tile(NamedTuple):
    origins: tuple[int, ...]
    """By slot, the address of the start of the tile's first row."""
    rows: int
    start: int
    length: int
    outer: int
    """The flat index over the outer axes. With `first_row`, it locates the per-row operands."""
    first_row: int
    earlier_origins: tuple[int, ...]
    is_earlier_due: bool
    """Whether the previous unit's results for these positions are to be written while this tile is summed."""


class Line(NamedTuple):
    """The same contiguous stretch of each operand: part of one row, or one position of neighbouring rows."""

    first: Stream
    second: Stream
    third: Stream
    mask: Stream
    out: Stream
    is_staged: bool
    """Whether it is a transposed copy in scratch. That holds the kernel's `values`, and results before alpha."""


class Upcoming(NamedTuple):
    """The memory to prefetch while a line is processed, at the same index as the line."""

    first: Stream
    second: Stream
    out: Stream


@kernel
def unit_tile(config: Config, args: Args, unit: int) -> Tile:
    """A unit's rows at their full length."""
    sizes = args.sizes
    outer = unit // sizes.tiles_across if sizes.outer_rank else 0
    row = (unit - outer * sizes.tiles_across) * sizes.tile_rows
    origins = each(_row_address, (FIRST, SECOND, THIRD, MASK, OUT), args, outer, row)
    return Tile(origins, min(sizes.tile_rows, sizes.rows - row), 0, sizes.length, outer, row, origins, False)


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
def tile_at(config: Config, args: Args, unit: Tile, start: int, end: int, blocks: int) -> Tile:
    """The block at `start`. For a split row, up to `blocks` whole blocks, or the last, partial block by itself."""
    rows = max(1, min(blocks, (end - start) // args.sizes.block)) if config.is_split else unit.rows
    return stretch(unit, rows, start, min(args.sizes.block, end - start))


@kernel
def fold_size(config: Config, args: Args) -> int:
    return axis_size(args, FOLD) if config.is_folded else 1


@kernel
def padded_rows(config: Config, tile: Tile) -> int:
    """A tile's rows, rounded up to whole vectors. A folded tile has this many lanes for each step along the fold."""
    return (tile.rows + config.width - 1) & -config.width


@kernel
def lane_count(config: Config, args: Args, tile: Tile) -> int:
    return fold_size(config, args) * padded_rows(config, tile)


@kernel
def store_per_row(config: Config, args: Args, tile: Tile, lane: int, operand: Operand, values: Vec) -> None:
    """Store one value for each row of the vector that begins at `lane`, if the call has that operand."""
    count, address = rows_from(config, args, tile, lane), per_row_address(config, args, tile, lane, operand.slot)
    step, buffer = stride(args, ACROSS, operand.slot), buffer_of(args, OUT)
    is_packed = step == operand.itemsize or count == 1
    store(stream(operand.storage, address if is_packed else buffer), 0, count, values)
    if operand.is_given and not is_packed:
        copy_spaced(Spaced(buffer, operand.itemsize), Spaced(address, step), count, operand.itemsize, False)


@kernel
def load_per_row(config: Config, args: Args, tile: Tile, lane: int, operand: Operand) -> Vec:
    """Zeros if the call lacks the operand. A NaN loses its payload, as `Storage.has_short_nans` requires."""
    count, address = rows_from(config, args, tile, lane), per_row_address(config, args, tile, lane, operand.slot)
    step, buffer = stride(args, ACROSS, operand.slot), buffer_of(args, OUT)
    if operand.is_given and step != 0 and step != operand.itemsize:
        copy_spaced(Spaced(buffer, operand.itemsize), Spaced(address, step), count, operand.itemsize, True)
        address = buffer
    values = load(config.lanes, stream(operand.storage, address), 0, count if step else 1)
    values = values if step else spread_lane(values, 0)
    return where(values == values, values, math.nan)


@kernel
def rows_from(config: Config, args: Args, tile: Tile, lane: int) -> int:
    """How many lanes of the vector that begins at `lane` hold a row."""
    return min(config.width, tile.rows - _place(config, tile, lane)[1])


@kernel
def per_row_address(config: Config, args: Args, tile: Tile, lane: int, slot: int) -> int:
    """The address of a lane's value in a per-row operand."""
    inner, row = _place(config, tile, lane)
    return _row_address(slot, args, tile.outer, tile.first_row + row) + inner * stride(args, FOLD, slot)


@kernel
def address_of(config: Config, args: Args, tile: Tile, slot: int, row: int, position: int) -> int:
    """An element's address. It assumes that the reduced axes have merged into one, as they have unless gathered."""
    return tile.origins[slot] + row * row_step(config, args, slot) + (tile.start + position) * stride(args, ALONG, slot)


@kernel
def upcoming_at(config: Config, args: Args, tile: Tile, row: int, position: int) -> Upcoming:
    return Upcoming(
        stream(config.first, address_of(config, args, tile, FIRST, row, position)),
        stream(config.second, address_of(config, args, tile, SECOND, row, position)),
        stream(config.out, address_of(config, args, tile, OUT, row, position)),
    )


@kernel
def row_step(config: Config, args: Args, slot: int) -> int:
    return args.sizes.block * stride(args, ALONG, slot) if config.is_split else stride(args, ACROSS, slot)


@kernel
def stride(args: Args, axis: int, slot: int) -> int:
    return read_constant(args.axes + axis * AXIS_BYTES + 8 * (1 + slot))


@kernel
def axis_size(args: Args, axis: int) -> int:
    return stride(args, axis, -1)


@kernel
def _row_address(slot: int, args: Args, outer: int, row: int) -> int:
    address, sizes = read_constant(args.operands + 8 * slot) + row * stride(args, ACROSS, slot), args.sizes
    return address + offset_of(args, slot, ALONG + sizes.along_rank, sizes.outer_rank, outer) if outer else address


@kernel
def offset_of(args: Args, slot: int, first_axis: int, rank: int, index: int) -> int:
    """The byte offset of the element whose flat index over `rank` axes is `index`."""
    offset, last_axis = 0, first_axis + rank - 1
    for axis in range(first_axis, last_axis):
        index, remainder = divmod(index, axis_size(args, axis))
        offset += remainder * stride(args, axis, slot)
    return offset + index * stride(args, last_axis, slot)


@kernel
def _place(config: Config, tile: Tile, lane: int) -> tuple[int, int]:
    """A lane's index along the fold, and its row."""
    return divmod(lane, padded_rows(config, tile)) if config.is_folded else (0, lane)


@kernel
def buffer_of(args: Args, slot: int) -> int:
    return args.scratch + slot * BUFFER_BYTES
