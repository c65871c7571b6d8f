"""Where a program's rows and tiles lie, and the only loads and stores of operands. Offsets are 64-bit.

Triton makes an access wide if it can prove the alignment, which is what each `// n * n` here is for.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.loops.axes import LANES, REPEATS, ROWS, SLOTS, filled, numbered
from halfmax.backends.gpu.loops.job import Job, has, index_of


class Rows(NamedTuple):
    """The rows that one program works on."""

    outer: Any
    first: Any
    exist: Any


class Tile(NamedTuple):
    rows: Any
    start: Any
    left: Any
    """The positions from `start` to the end, or more than a tile has."""
    places: Any
    """Each element's position in its row, less `start`."""
    inside: Any
    present: Any
    """Inside, and not left out by the mask."""


@triton.jit
def rows_of(spec: tl.constexpr, job: Job, unit: tl.tensor) -> Rows:
    tiles_across = job.sizes.tiles_across.to(tl.int32)
    first = (unit % tiles_across).to(tl.int64) * spec.rows
    left = tl.minimum(job.sizes.rows - first, spec.rows).to(tl.int32)
    return Rows((unit // tiles_across).to(tl.int64), first, row_numbers(spec) < left // spec.abreast * spec.abreast)


@triton.jit
def row_numbers(spec: tl.constexpr) -> tl.tensor:
    return numbered(ROWS, spec.rows)


@triton.jit
def tile_at(spec: tl.constexpr, job: Job, rows: Rows, start: tl.tensor, end: tl.tensor) -> Tile:
    left = tl.minimum(end - start, 2 * spec.block).to(tl.int32)
    slots = (_slots(spec) - phase_of(spec, job, rows)) & (spec.slots - 1) if spec.is_rotated else _slots(spec)
    places = _vectors(spec) + slots
    # Comparing `places` instead would hold a register for each element through a loop.
    within = _vectors(spec) < left if spec.has_whole_vectors else slots < left - _vectors(spec)
    inside = tl.broadcast_to(within & rows.exist, (places + row_numbers(spec)).shape)
    tile = Tile(rows, start, left, places, inside, inside)
    if has(spec, "mask"):
        tile = Tile(rows, start, left, places, inside, inside & _read(spec, job, tile, "mask", 0))
    return tile


@triton.jit
def phase_of(spec: tl.constexpr, job: Job, rows: Rows) -> tl.tensor:
    """How many elements each row starts after an aligned vector does."""
    return _row_offsets(spec, job, rows, "first").to(tl.int32) & (spec.slots - 1)


@triton.jit
def load(spec: tl.constexpr, job: Job, tile: Tile, name: tl.constexpr, padding: tl.constexpr) -> tl.tensor:
    """An operand in the compute format, with `padding` for whatever is not present."""
    values = _widened(spec, _read(spec, job, tile, name, padding))
    return tl.where(tile.present, values, padding) if spec.is_rotated or has(spec, "mask") else values


@triton.jit
def store(spec: tl.constexpr, job: Job, tile: Tile, result: tl.tensor) -> None:
    if has(spec, "mask"):
        result = tl.where(tile.present, result, spec.op.left_out)
    if spec.scales:
        result *= job.numbers.alpha
    addresses = _addresses(spec, job, tile, "out")
    if spec.blends:
        result = tl.fma(_widened(spec, tl.load(addresses, tile.inside)), job.numbers.beta, result)
    _write(addresses, result, tile.inside)


@triton.jit
def load_per_row(spec: tl.constexpr, job: Job, rows: Rows, name: tl.constexpr) -> tl.tensor:
    """Floats come in the compute format. An operand that the call lacks reads as 0."""
    if has(spec, name):
        values = tl.load(job.pointers[index_of(spec, name)] + _row_offsets(spec, job, rows, name), rows.exist, 0)
        return _widened(spec, values) if values.dtype.is_floating() else values
    else:
        return filled(spec.rows, 1, 0, spec.compute)


@triton.jit
def store_per_row(spec: tl.constexpr, job: Job, rows: Rows, name: tl.constexpr, values: tl.tensor) -> None:
    """Does nothing if the call lacks the operand."""
    if has(spec, name):
        _write(job.pointers[index_of(spec, name)] + _row_offsets(spec, job, rows, name), values, rows.exist)


@triton.jit
def pick(spec: tl.constexpr, job: Job, rows: Rows, position: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    """The first operand at one position in each row; NaN, with nothing read, where that is not valid."""
    index: tl.constexpr = index_of(spec, "first")
    along = _offset_of(position.to(tl.int64), job.sizes.along, job.strides[index].along)
    addresses = job.pointers[index] + (_row_offsets(spec, job, rows, "first") + along)
    return _widened(spec, tl.load(addresses, rows.exist & is_valid, float("nan")))


@triton.jit
def _read(spec: tl.constexpr, job: Job, tile: Tile, name: tl.constexpr, padding: tl.constexpr) -> tl.tensor:
    addresses = _addresses(spec, job, tile, name)
    if spec.is_rotated and spec.operands[index_of(spec, name)].is_aligned:
        # Each vector of the row straddles two aligned ones. Taking the end of one and the start of the next gives
        # its elements, rotated. Only vectors that hold an element of the row are read.
        phase = phase_of(spec, job, tile.rows)
        lower = tl.load(addresses, tile.rows.exist & (_vectors(spec) < tile.left))
        upper = tl.load(addresses + spec.slots, tile.rows.exist & (_vectors(spec) + spec.slots - phase < tile.left))
        return tl.where(_slots(spec) >= phase, lower, upper)
    else:
        return tl.load(addresses, tile.inside, padding)


@triton.jit
def _write(addresses: tl.tensor, values: tl.tensor, where: tl.tensor) -> None:
    # Cards lack some conversions from float64 to 16 bits. The way through float32 costs at most 2**-14 ULP.
    tl.store(addresses, values if addresses.dtype.element_ty.is_fp64() else values.to(tl.float32), where)


@triton.jit
def _widened(spec: tl.constexpr, values: tl.tensor) -> tl.tensor:
    return values if values.dtype.is_fp64() else values.to(tl.float32).to(spec.compute)


@triton.jit
def _addresses(spec: tl.constexpr, job: Job, tile: Tile, name: tl.constexpr) -> tl.tensor:
    index: tl.constexpr = index_of(spec, name)
    operand: tl.constexpr = spec.operands[index]
    offsets, strides = _row_offsets(spec, job, tile.rows, name), job.strides[index].along
    if spec.is_contiguous and operand.is_aligned:
        offsets, along = (offsets + tile.start) // spec.slots * spec.slots, _vectors(spec) + _slots(spec)
    elif spec.is_contiguous and operand.is_packed:
        offsets, along = offsets + tile.start, tile.places
    elif operand.is_aligned:
        along = (tile.start + tile.places) * (strides[0] // spec.abreast * spec.abreast)
    else:
        along = _offset_of(tile.start + tile.places, job.sizes.along, strides)
    return job.pointers[index] + offsets + along


@triton.jit
def _row_offsets(spec: tl.constexpr, job: Job, rows: Rows, name: tl.constexpr) -> tl.tensor:
    index: tl.constexpr = index_of(spec, name)
    operand: tl.constexpr = spec.operands[index]
    outer = _offset_of(rows.outer, job.sizes.outer, job.strides[index].outer)
    if spec.is_contiguous or not operand.is_packed:
        return outer + _offset_of(rows.first + row_numbers(spec), job.sizes.across, job.strides[index].across)
    elif operand.is_aligned:
        return (outer + rows.first) // spec.abreast * spec.abreast + row_numbers(spec)
    else:
        return outer + rows.first + row_numbers(spec)


@triton.jit
def _offset_of(count: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Of the element that comes after `count` others, on axes given innermost first."""
    offset = tl.full((), 0, tl.int64)
    for axis in tl.static_range(len(strides) - 1):
        offset += count % sizes[axis] * strides[axis]
        count //= sizes[axis]
    return offset + count * strides[len(strides) - 1]


@triton.jit
def _vectors(spec: tl.constexpr) -> tl.tensor:
    """The place at which each vector starts."""
    return (numbered(REPEATS, spec.repeats) * spec.lanes + numbered(LANES, spec.lanes)) * spec.slots


@triton.jit
def _slots(spec: tl.constexpr) -> tl.tensor:
    return numbered(SLOTS, spec.slots)
