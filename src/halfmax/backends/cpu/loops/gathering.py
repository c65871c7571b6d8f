"""Gives every operand contiguous lines. One that is strided along the vectors is copied through scratch."""

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.loops.config import Config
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
from halfmax.backends.cpu.scratch import (
    GATHERED_AT,
    GATHERED_BYTES,
)
from halfmax.backends.cpu.simd.memory import CACHE_LINE, stream
from halfmax.backends.cpu.simd.quads import QUAD
from halfmax.backends.cpu.variant import FIRST, MASK, OUT, SECOND, THIRD


@kernel
def gather_inputs(config: Config, args: Args, tile: Tile) -> None:
    """Copy the strided inputs to scratch, once for all the passes over a tile."""
    if config.gathers:
        for slot in range(OUT):
            if config.gathered[slot]:
                _gather(config, args, tile, slot)


@kernel
def open_line(config: Config, args: Args, tile: Tile, line: int) -> Line:
    """Row number `line` of a tile in the rows tiling, or that position of all its rows in the columns tiling."""
    return Line(
        stream(config.first, _packed(config, args, tile, FIRST, line)),
        stream(config.second, _packed(config, args, tile, SECOND, line)),
        stream(config.third, _packed(config, args, tile, THIRD, line)),
        stream(config.mask, _packed(config, args, tile, MASK, line)),
        stream(config.out, _packed(config, args, tile, OUT, line)),
        False,
    )


@kernel
def fetch_prior(config: Config, args: Args, tile: Tile, line: int) -> None:
    """Copy a strided result's old values to its buffer, for `beta * out`."""
    if config.has_beta and config.gathered[OUT]:
        _copy_line(config, args, tile, OUT, buffer_of(args, OUT), line, True)


@kernel
def close_line(config: Config, args: Args, tile: Tile, line: int) -> None:
    """Copy a strided result's line from its buffer to memory."""
    if config.gathers and config.gathered[OUT]:
        _copy_line(config, args, tile, OUT, buffer_of(args, OUT), line, False)


@subroutine
def copy_row(
    config: Config, args: Args, tile: Tile, slot: int, buffer: int, row: int, start: int, count: int, inwards: bool
) -> None:
    """Copy `count` positions of a row into a buffer, or out of it.

    With a fold, each position has several elements. They move as one piece if contiguous, or else one by one.
    """
    address = tile.origins[slot] + row * stride(args, ACROSS, slot)
    position = tile.start + start + row * args.sizes.block * config.is_split
    itemsize, piece, end = config.itemsizes[slot], fold_size(config, args), position + count
    size = piece * itemsize if stride(args, FOLD, slot) == itemsize else itemsize
    while position < end:
        first = address + offset_of(args, slot, ALONG, args.sizes.along_rank, position)
        count = min(end - position, axis_size(args, ALONG) - position % axis_size(args, ALONG))
        for inner in range(1 if size > itemsize else piece):
            pieces = Spaced(first + inner * stride(args, FOLD, slot), stride(args, ALONG, slot))
            copy_spaced(Spaced(buffer + inner * itemsize, piece * itemsize), pieces, count, size, inwards)
        buffer, position = buffer + count * piece * itemsize, position + count


@subroutine
def _gather(config: Config, args: Args, tile: Tile, slot: int) -> None:
    lines, size = _gathered_lines(config, args, tile, slot), config.itemsizes[slot]
    count, items, line_step, item_step = tile.rows, tile.length, row_step(config, args, slot), stride(args, ALONG, slot)
    if not config.tiling.is_packed_along:
        count, items, line_step, item_step = items, count, item_step, line_step
    if line_step == size and item_step != 0 and args.sizes.along_rank == 1 and min(count, items) >= QUAD:
        copy_transposed(lines, Spaced(address_of(config, args, tile, slot, 0, 0), item_step), count, items, size)
    else:
        for line in range(count):
            _copy_line(config, args, tile, slot, lines.address + line * lines.step, line, True)


@kernel
def _gathered_lines(config: Config, args: Args, tile: Tile, slot: int) -> Spaced:
    """The lines are an odd number of cache lines apart, so that they do not all map to one cache set."""
    size = (tile.length if config.tiling.is_packed_along else tile.rows) * config.itemsizes[slot]
    step = (size + CACHE_LINE - 1) & -CACHE_LINE | CACHE_LINE
    return Spaced(args.scratch + GATHERED_AT + slot * GATHERED_BYTES, step)


@kernel
def _packed(config: Config, args: Args, tile: Tile, slot: int, line: int) -> int:
    if not config.gathers or not config.gathered[slot]:
        row, position = (line, 0) if config.tiling.is_packed_along else (0, line)
        return address_of(config, args, tile, slot, row, position)
    if slot != OUT:
        lines = _gathered_lines(config, args, tile, slot)
        return lines.address + line * lines.step
    return buffer_of(args, OUT)


@kernel
def _copy_line(config: Config, args: Args, tile: Tile, slot: int, buffer: int, line: int, inwards: bool) -> None:
    if config.tiling.is_packed_along:
        copy_row(config, args, tile, slot, buffer, line, 0, tile.length, inwards)
    else:
        first = tile.origins[slot] + offset_of(args, slot, ALONG, args.sizes.along_rank, tile.start + line)
        size = config.itemsizes[slot]
        copy_spaced(Spaced(buffer, size), Spaced(first, stride(args, ACROSS, slot)), tile.rows, size, inwards)
