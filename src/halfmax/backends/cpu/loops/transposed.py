"""The tiling for short or strided rows, and short inner axes: a tile is transposed into scratch (the *stage*) and back.

It is transposed a *patch* at a time: a stretch of as many rows as a vector has lanes, in quads of four positions.
A patch that is strided, or does not end on a whole quad, is first copied through a buffer.
"""

from typing import Any, NamedTuple

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, method, subroutine
from halfmax.backends.cpu.loops.config import Config
from halfmax.backends.cpu.loops.copies import Spaced, copy_spaced
from halfmax.backends.cpu.loops.gathering import copy_row
from halfmax.backends.cpu.loops.lanewise import Lanewise, finish_line, stage_at
from halfmax.backends.cpu.loops.lines import Span, read, write
from halfmax.backends.cpu.loops.operands import (
    ACROSS,
    Line,
    Tile,
    Upcoming,
    address_of,
    buffer_of,
    fold_size,
    lane_count,
    padded_rows,
    row_step,
    stride,
)
from halfmax.backends.cpu.scratch import (
    STAGE_BYTES,
)
from halfmax.backends.cpu.simd.lanes import bundle_of, vectors_of
from halfmax.backends.cpu.simd.memory import crossed, store_record, stream
from halfmax.backends.cpu.simd.quads import QUAD
from halfmax.backends.cpu.simd.tuples import Several, load_record
from halfmax.backends.cpu.simd.types import Stream, Vec
from halfmax.backends.cpu.variant import FIRST, MASK, OUT, SECOND, THIRD

PATCH_ELEMENTS = 256
"""The most elements of one row in a patch, so that a patch fits in a buffer."""


class Patch(NamedTuple):
    row: int
    position: int
    positions: int
    elements: int
    """Positions times the size of the fold."""


class Transposed(Lanewise):
    is_packed_along = True
    line_length = lane_count
    quad = Several(Vec, QUAD)

    @method
    def fetch(config: Config, args: Args, tile: Tile) -> None:
        _for_each_patch(config, args, tile, _stage_patch)

    @method
    def line(config: Config, args: Args, tile: Tile, position: int) -> Line:
        first = stage_at(config, args, tile, position, 0)
        return Line(first, stage_at(config, args, tile, position, STAGE_BYTES), None, None, first, True)

    @method
    def finish(config: Config, args: Args, tile: Tile) -> None:
        for position in range(tile.length):
            finish_line(config, args, tile, position)
        _for_each_patch(config, args, tile, _write_patch)

    @method
    def ahead_of_maxima(config: Config, args: Args, tile: Tile, position: int) -> Upcoming:
        return Upcoming(None, None, None)

    @method
    def ahead_of_sums(config: Config, args: Args, tile: Tile, position: int) -> Upcoming:
        """The next tile's inputs and this tile's result, assuming that each is one contiguous stretch."""
        index, itemsizes = position * lane_count(config, args, tile), config.itemsizes
        return Upcoming(
            stream(config.first, address_of(config, args, tile, FIRST, tile.rows, 0) + index * itemsizes[FIRST]),
            stream(config.second, address_of(config, args, tile, SECOND, tile.rows, 0) + index * itemsizes[SECOND]),
            stream(config.out, address_of(config, args, tile, OUT, 0, 0) + index * itemsizes[OUT]),
        )

    ahead_of_finish = ahead_of_maxima


@kernel
def _for_each_patch(config: Config, args: Args, tile: Tile, action: Any) -> None:
    fold = fold_size(config, args)
    for row in range(0, tile.rows, config.width):
        position = 0
        while position < tile.length:
            positions = min(PATCH_ELEMENTS // fold & -QUAD, tile.length - position)
            action(config, args, tile, Patch(row, position, positions, positions * fold))
            position += positions


@kernel
def _stage_patch(config: Config, args: Args, tile: Tile, patch: Patch) -> None:
    line, pitch = _open(config, args, tile, patch, False), padded_rows(config, tile)
    first, second = _staged(config, args, tile, patch, 0), _staged(config, args, tile, patch, STAGE_BYTES)
    for index in range(0, patch.elements, QUAD):
        firsts, seconds = read(config, args, config.bundle, Span(line, index, config.bundle.width))
        store_record(first, index * pitch, pitch, vectors_of(firsts))
        if config.op.uses_second_value:
            store_record(second, index * pitch, pitch, vectors_of(seconds))


@kernel
def _write_patch(config: Config, args: Args, tile: Tile, patch: Patch) -> None:
    line, pitch = _open(config, args, tile, patch, True), padded_rows(config, tile)
    results = _staged(config, args, tile, patch, 0)
    # A row's last quad may spill into the next row. Going backwards, that row's first quad then overwrites it.
    for index in range((patch.elements - 1) & -QUAD, -1, -QUAD):
        a, b, c, d = load_record(config.lanes, config.tiling.quad, results, index * pitch, pitch)
        write(config, args, config.bundle, Span(line, index, config.bundle.width), bundle_of(a, b, c, d))
    if not _is_direct(config, args, tile, patch, OUT):
        _copy_patch(config, args, tile, patch, OUT, False)


@kernel
def _staged(config: Config, args: Args, tile: Tile, patch: Patch, offset: int) -> Stream:
    return stage_at(config, args, tile, patch.position, offset + patch.row * config.compute.itemsize)


@kernel
def _open(config: Config, args: Args, tile: Tile, patch: Patch, is_for_writing: bool) -> Line:
    return Line(
        _rows(config, args, tile, patch, config.first, FIRST, not is_for_writing),
        _rows(config, args, tile, patch, config.second, SECOND, not is_for_writing),
        _rows(config, args, tile, patch, config.third, THIRD, not is_for_writing),
        _rows(config, args, tile, patch, config.mask, MASK, True),
        _rows(config, args, tile, patch, config.out, OUT, is_for_writing and config.has_beta),
        False,
    )


@kernel
def _rows(config: Config, args: Args, tile: Tile, patch: Patch, storage: Any, slot: int, is_read: bool) -> Stream:
    if _is_direct(config, args, tile, patch, slot):
        address = address_of(config, args, tile, slot, patch.row, patch.position)
        return crossed(storage, address, row_step(config, args, slot))
    if is_read and config.itemsizes[slot]:
        _copy_patch(config, args, tile, patch, slot, True)
    return crossed(storage, buffer_of(args, slot), _buffer_step(config, args, patch, slot))


@kernel
def _is_direct(config: Config, args: Args, tile: Tile, patch: Patch, slot: int) -> bool:
    """Whether the patch can be loaded or stored where it lies, without the buffer."""
    rows_after = tile.rows - patch.row - config.width
    if config.gathered[slot] or rows_after < 0:
        return False
    # A last quad may reach into the next rows, if those follow without a gap and have not been written yet.
    follow = row_step(config, args, slot) == patch.elements * config.itemsizes[slot] and rows_after >= QUAD
    return patch.elements % QUAD == 0 or (follow and not (slot == OUT and config.has_beta))


@kernel
def _buffer_step(config: Config, args: Args, patch: Patch, slot: int) -> int:
    """The bytes between rows in the buffer. An operand that is broadcast across rows is copied once, with step 0."""
    is_broadcast = slot != OUT and not config.is_split and stride(args, ACROSS, slot) == 0
    return 0 if is_broadcast else ((patch.elements + QUAD - 1) & -QUAD) * config.itemsizes[slot]


@subroutine
def _copy_patch(config: Config, args: Args, tile: Tile, patch: Patch, slot: int, inwards: bool) -> None:
    buffer = Spaced(buffer_of(args, slot), _buffer_step(config, args, patch, slot))
    rows = min(config.width, tile.rows - patch.row) if buffer.step else 1
    if config.gathers and config.gathered[slot]:
        for row in range(rows):
            at = buffer.address + row * buffer.step
            copy_row(config, args, tile, slot, at, patch.row + row, patch.position, patch.positions, inwards)
    else:
        memory = Spaced(address_of(config, args, tile, slot, patch.row, patch.position), row_step(config, args, slot))
        copy_spaced(buffer, memory, rows, patch.elements * config.itemsizes[slot], inwards)
