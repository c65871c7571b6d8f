"""Where a program's rows and tiles lie in memory, and every load and store of an operand. Offsets are 64-bit.

Triton vectorises an access only if it can prove the alignment. Each `// n * n` here changes no value, but proves it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.args import Args
from halfmax.backends.gpu.config import Config, has, index_of
from halfmax.backends.gpu.loops.axes import LANES, REPEATS, ROWS, SLOTS, filled, numbered


class Rows(NamedTuple):
    """The rows that one program works on."""

    outer: tl.tensor
    """Their position on the outer axes."""
    first: tl.tensor
    exist: tl.tensor
    prepared: Any
    """What the kernel's `prepare` returned."""


class Tile(NamedTuple):
    rows: Rows
    start: tl.tensor
    remaining: tl.tensor
    """The number of positions from `start` to the end, capped so that it fits 32 bits."""
    places: tl.tensor
    """Each element's position in its row, less `start`."""
    inside: tl.tensor
    present: tl.tensor
    """Inside the arrays, and not left out by `where`."""


@triton.jit
def rows_of(config: Config, args: Args, group: tl.tensor) -> Rows:
    tiles_across = args.sizes.tiles_across.to(tl.int32)
    outer, first = (group // tiles_across).to(tl.int64), (group % tiles_across).to(tl.int64) * config.rows
    count = tl.minimum(args.sizes.rows - first, config.rows).to(tl.int32)
    rows = Rows(outer, first, _row_numbers(config) < count // config.rows_per_thread * config.rows_per_thread, ())
    return Rows(outer, first, rows.exist, config.kernel.prepare(config, args, rows)) if config.has_prepare else rows


@triton.jit
def tile_at(config: Config, args: Args, rows: Rows, start: tl.tensor, end: tl.tensor) -> Tile:
    remaining, vectors, slots = tl.minimum(end - start, 2 * config.block).to(tl.int32), _vectors(config), _slots(config)
    if config.is_rotated:
        slots = (slots - phase_of(config, args, rows)) & (config.slots - 1)
    # Not `places < remaining`, which would hold a register for each element throughout a loop.
    within = vectors < remaining if config.has_whole_vectors else slots < remaining - vectors
    inside = tl.broadcast_to(within & rows.exist, (vectors + slots + _row_numbers(config)).shape)
    tile = Tile(rows, start, remaining, vectors + slots, inside, inside)
    if has(config, "where"):
        tile = Tile(rows, start, remaining, tile.places, inside, inside & _read(config, args, tile, "where", 0))
    return tile


@triton.jit
def phase_of(config: Config, args: Args, rows: Rows) -> tl.tensor:
    """How many elements past a vector boundary each row starts."""
    return _row_offsets(config, args, rows, config.leader).to(tl.int32) & (config.slots - 1)


@triton.jit
def load(config: Config, args: Args, tile: Tile, name: tl.constexpr, padding: tl.constexpr) -> tl.tensor:
    """An operand in the compute format, with `padding` for the elements that are not present."""
    values = _widened(config, _read(config, args, tile, name, padding))
    return tl.where(tile.present, values, padding) if config.is_rotated or has(config, "where") else values


@triton.jit
def store(config: Config, args: Args, tile: Tile, result: tl.tensor) -> None:
    """output = alpha * result + beta * output."""
    if has(config, "where"):
        result = tl.where(tile.present, result, config.kernel.masked_result)
    if has(config, "alpha"):
        result *= args.scalars.alpha
    addresses = _addresses(config, args, tile, config.output)
    if has(config, "beta"):
        result = tl.fma(_widened(config, tl.load(addresses, tile.inside)), args.scalars.beta, result)
    _write(addresses, result, tile.inside)


@triton.jit
def load_per_row(config: Config, args: Args, rows: Rows, name: tl.constexpr) -> tl.tensor:
    """Floats come in the compute format. An operand that the call lacks reads as 0."""
    if has(config, name):
        values = tl.load(args.pointers[index_of(config, name)] + _row_offsets(config, args, rows, name), rows.exist, 0)
        return _widened(config, values) if values.dtype.is_floating() else values
    else:
        return filled(config.rows, 1, 0, config.compute)


@triton.jit
def store_per_row(config: Config, args: Args, rows: Rows, name: tl.constexpr, values: tl.tensor) -> None:
    """Does nothing if the call does not want this result."""
    if has(config, name):
        _write(args.pointers[index_of(config, name)] + _row_offsets(config, args, rows, name), values, rows.exist)


@triton.jit
def gather(config: Config, args: Args, rows: Rows, name: tl.constexpr, position: tl.tensor) -> tl.tensor:
    """An operand's element at one position in each row. A negative position reads nothing and gives NaN."""
    index: tl.constexpr = index_of(config, name)
    offsets = _row_offsets(config, args, rows, name) + _offset_of(position, args.sizes.along, args.strides[index].along)
    return _widened(config, tl.load(args.pointers[index] + offsets, rows.exist & (position >= 0), float("nan")))


@triton.jit
def _read(config: Config, args: Args, tile: Tile, name: tl.constexpr, padding: tl.constexpr) -> tl.tensor:
    addresses = _addresses(config, args, tile, name)
    if config.is_rotated and config.operands[index_of(config, name)].is_aligned:
        # Each vector of the row straddles two aligned ones. Taking the end of one and the start of the next gives
        # its elements in rotated order. Only aligned vectors that hold an element of the row are read.
        phase, vectors = phase_of(config, args, tile.rows), _vectors(config)
        lower = tl.load(addresses, tile.rows.exist & (vectors < tile.remaining))
        upper = tl.load(addresses + config.slots, tile.rows.exist & (vectors + config.slots - phase < tile.remaining))
        return tl.where(_slots(config) >= phase, lower, upper)
    else:
        return tl.load(addresses, tile.inside, padding)


@triton.jit
def _write(addresses: tl.tensor, values: tl.tensor, where: tl.tensor) -> None:
    # GPUs lack some conversions from float64 to 16 bits. Going through float32 costs at most 2**-14 ULP.
    tl.store(addresses, values if addresses.dtype.element_ty.is_fp64() else values.to(tl.float32), where)


@triton.jit
def _widened(config: Config, values: tl.tensor) -> tl.tensor:
    return values if values.dtype.is_fp64() else values.to(tl.float32).to(config.compute)


@triton.jit
def _addresses(config: Config, args: Args, tile: Tile, name: tl.constexpr) -> tl.tensor:
    index: tl.constexpr = index_of(config, name)
    operand: tl.constexpr = config.operands[index]
    offsets, strides = _row_offsets(config, args, tile.rows, name), args.strides[index].along
    if config.is_contiguous and operand.is_aligned:
        offsets, along = (offsets + tile.start) // config.slots * config.slots, _vectors(config) + _slots(config)
    elif config.is_contiguous and operand.is_packed:
        offsets, along = offsets + tile.start, tile.places
    elif operand.is_aligned:
        along = (tile.start + tile.places) * (strides[0] // config.rows_per_thread * config.rows_per_thread)
    else:
        along = _offset_of(tile.start + tile.places, args.sizes.along, strides)
    return args.pointers[index] + offsets + along


@triton.jit
def _row_offsets(config: Config, args: Args, rows: Rows, name: tl.constexpr) -> tl.tensor:
    index: tl.constexpr = index_of(config, name)
    operand: tl.constexpr = config.operands[index]
    outer = _offset_of(rows.outer, args.sizes.outer, args.strides[index].outer)
    if config.is_contiguous or not operand.is_packed:
        return outer + _offset_of(rows.first + _row_numbers(config), args.sizes.across, args.strides[index].across)
    elif operand.is_aligned:
        return (outer + rows.first) // config.rows_per_thread * config.rows_per_thread + _row_numbers(config)
    else:
        return outer + rows.first + _row_numbers(config)


@triton.jit
def _offset_of(flat_index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Unravels an index over axes that are given innermost first, and returns its offset in memory."""
    offset = tl.full((), 0, tl.int64)
    for axis in tl.static_range(len(strides) - 1):
        offset += flat_index % sizes[axis] * strides[axis]
        flat_index //= sizes[axis]
    return offset + flat_index * strides[len(strides) - 1]


@triton.jit
def _vectors(config: Config) -> tl.tensor:
    """The position in the tile at which each vector starts."""
    return (numbered(REPEATS, config.repeats) * config.lanes + numbered(LANES, config.lanes)) * config.slots


@triton.jit
def _slots(config: Config) -> tl.tensor:
    return numbered(SLOTS, config.slots)


@triton.jit
def _row_numbers(config: Config) -> tl.tensor:
    return numbered(ROWS, config.rows)
