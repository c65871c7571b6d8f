"""Intrinsics for register-blocked matrix products. A *tile* is a tuple of `rows * columns` accumulators, row by row."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from halfmax.backends.cpu.jit.functions import Value, intrinsic
from halfmax.backends.cpu.jit.statics import constant
from halfmax.backends.cpu.simd.arithmetic import fma
from halfmax.backends.cpu.simd.conversions import decode
from halfmax.backends.cpu.simd.lanes import halvings, lanes_below
from halfmax.backends.cpu.simd.memory import CACHE_LINE, load
from halfmax.backends.cpu.simd.quads import QUAD
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.types import (
    BIT,
    BYTE,
    I32,
    WORD,
    Builder,
    Lanes,
    StreamType,
    VecType,
    call,
    filled,
    repeated,
    shuffled,
    tiled,
    unbundled,
)


class Tile(NamedTuple):
    """A tile's shape. The left factor and the sums are in the compute format, and the right factor in `storage`."""

    lanes: Lanes
    storage: Storage
    rows: int
    columns: int
    steps: int = 1
    """The unroll factor along the summed axis, in `inner_steps` and `outer_steps`."""

    @property
    def width(self) -> int:
        return self.lanes.width

    @property
    def itemsize(self) -> int:
        return self.lanes.bits // 8

    @property
    def read_bytes(self) -> int:
        """The bytes of the right-hand matrix that one call of `inner_steps` or `outer_steps` loads."""
        return self.steps * self.columns * self.width * self.storage.itemsize

    @property
    def single(self) -> "Tile":
        return self._replace(steps=1)

    @property
    def half(self) -> "Tile":
        return self._replace(rows=self.rows // 2, steps=1)


@intrinsic
def zero_tile(builder: Builder, tile: Value) -> Value:
    shape = tile.type.held
    return _as_tuple(builder, shape, [filled(shape.lanes.floats, 0.0)] * (shape.rows * shape.columns))


@intrinsic
def row_addresses(builder: Builder, tile: Value, first: Value, stride: Value, available: Value) -> Value:
    """The addresses of `tile.columns` rows. If fewer are available, the last one is repeated."""
    addresses = [first.ir]
    for row in range(1, tile.type.held.columns):
        step = builder.select(builder.icmp_signed("<", WORD(row), available.ir), stride.ir, WORD(0))
        addresses.append(builder.add(addresses[-1], step))
    return Value(types.UniTuple(types.int64, len(addresses)), cgutils.pack_array(builder, addresses))


@intrinsic
def inner_steps(builder: Builder, tile: Value, sums: Value, a: Value, b: Value, index: Value, count: Value) -> Value:
    """sums[i, j] += a[i, index:] * b[j, index:], lane by lane, a vector a step. `b` is from `row_addresses`.

    Each vector has `count` valid elements, or all if `count` is None.
    """
    shape, zeros = tile.type.held, filled(tile.type.held.lanes.floats, 0.0)
    rows = [_element(builder, shape, row, index.ir) for row in _rows(builder, a, shape.rows)]
    offset = builder.mul(index.ir, WORD(shape.storage.itemsize))
    columns = [_bytes(builder, column, offset) for column in cgutils.unpack_tuple(builder, b.ir)]

    def left(step: int, row: int) -> Any:
        return builder.load(builder.gep(builder.bitcast(rows[row], zeros.type.as_pointer()), [WORD(step)]), align=1)

    def right(step: int, column: int) -> Any:
        vector = _load(builder, shape, columns[column], WORD(step * shape.width), count)
        if count.type == types.none:
            return vector
        return builder.select(lanes_below(builder, shape.lanes, count.ir), vector, zeros)

    return _add_products(builder, shape, sums, left, right)


@intrinsic
def outer_steps(builder: Builder, tile: Value, sums: Value, a: Value, index: Value, b: Value, count: Value) -> Value:
    """sums[i, j] += a[i, index + step] * the j-th vector of b[step]. `count` is as in `inner_steps`."""
    shape = tile.type.held
    rows = [_element(builder, shape, row, index.ir) for row in _rows(builder, a, shape.rows)]
    address, stride = cgutils.unpack_tuple(builder, b.ir)
    lines = [_bytes(builder, address, builder.mul(stride, WORD(step))) for step in range(shape.steps)]

    def left(step: int, row: int) -> Any:
        return repeated(builder, builder.load(builder.gep(rows[row], [WORD(step)])), shape.width)

    def right(step: int, column: int) -> Any:
        return _load(builder, shape, lines[step], WORD(column * shape.width), count)

    return _add_products(builder, shape, sums, left, right)


@intrinsic
def store_tile(builder: Builder, tile: Value, c: Value, sums: Value, accumulates: Value) -> None:
    """Write the tile to the matrix `c`, or add it."""
    _write(builder, tile.type.held, c, cgutils.unpack_tuple(builder, sums.ir), accumulates)


@intrinsic
def store_lane_sums(builder: Builder, tile: Value, c: Value, sums: Value, accumulates: Value) -> None:
    """Write the sum of each accumulator's lanes to the matrix `c`, or add it. Every shape of tile adds in one order."""
    shape, vectors, pieces = tile.type.held, cgutils.unpack_tuple(builder, sums.ir), []
    vectors += vectors[: -len(vectors) % QUAD]  # The sums of these fillers are dropped.
    for at in range(0, len(vectors), QUAD):
        first, second = (_fold(builder, vectors[pair], vectors[pair + 1], 1) for pair in (at, at + 2))
        totals = _fold(builder, first, second, 2)
        while totals.type.count > QUAD:
            totals = builder.fadd(*unbundled(builder, totals, 2))
        pieces += unbundled(builder, totals, max(1, QUAD // shape.columns))
    _write(builder, shape, c, pieces[: shape.rows], accumulates)


@intrinsic
def copy_transposed(builder: Builder, tile: Value, c: Value, b: Value, index: Value, count: Value) -> None:
    """Widen a vector from each row in `b`, from `index` on, and write that square to the matrix `c`, transposed."""
    shape, width, rows = tile.type.held, tile.type.held.width, cgutils.unpack_tuple(builder, b.ir)
    vectors = [_load(builder, shape, _bytes(builder, row, WORD(0)), index.ir, count) for row in rows]
    for size in halvings(width):  # Swap the off-diagonal blocks of each size.
        low = [lane + width - size if lane & size else lane for lane in range(width)]
        for row in (row for row in range(width) if not row & size):
            pair = vectors[row], vectors[row + size]
            vectors[row], vectors[row + size] = (shuffled(builder, *pair, [at + by for at in low]) for by in (0, size))
    for vector, pointer in zip(vectors, _places(builder, shape._replace(rows=width), c, vectors), strict=True):
        builder.store(vector, pointer, align=1)


@intrinsic
def prefetch_steps(builder: Builder, tile: Value, address: Value) -> None:
    """Prefetch `tile.read_bytes` bytes. Any address will do: a prefetch never faults."""
    for offset in range(0, tile.type.held.read_bytes, CACHE_LINE):
        for_reading, into_every_level, of_data = I32(0), I32(3), I32(1)
        line = _bytes(builder, address.ir, WORD(offset))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, into_every_level, of_data)


@intrinsic
def rarely(builder: Builder, condition: Value) -> Value:
    """The condition, marked so that LLVM tests it with a branch and keeps the rare side out of the loop."""
    return Value(types.boolean, call(builder, "llvm.expect.i1", BIT, condition.ir, BIT(0)))


def _add_products(
    builder: Builder, shape: Tile, sums: Value, left: Callable[[int, int], Any], right: Callable[[int, int], Any]
) -> Value:
    """The shorter side of the tile stays in registers, while the longer one passes through a single register."""
    pairs = [(row, column) for row in range(shape.rows) for column in range(shape.columns)]
    vec, totals = VecType(shape.lanes), cgutils.unpack_tuple(builder, sums.ir)
    for step in range(shape.steps):
        lefts: dict[int, Value] = {}
        rights: dict[int, Value] = {}
        for row, column in pairs if shape.rows > shape.columns else sorted(pairs, key=lambda pair: pair[1]):
            lefts[row] = lefts.get(row) or Value(vec, left(step, row))
            rights[column] = rights.get(column) or Value(vec, right(step, column))
            at = row * shape.columns + column
            totals[at] = fma.definition(builder, lefts[row], rights[column], Value(vec, totals[at])).ir
    return _as_tuple(builder, shape, totals)


def _fold(builder: Builder, a: Any, b: Any, run: int) -> Any:
    """In each four lanes, interleave `a` and `b` in runs of `run` lanes, and add the upper half to the lower."""
    width = a.type.count
    order = (0, width, 1, width + 1) if run == 1 else (0, 1, width, width + 1)
    low = [start + lane for start in range(0, width, QUAD) for lane in order]
    return builder.fadd(shuffled(builder, a, b, low), shuffled(builder, a, b, [lane + 2 for lane in low]))


def _write(builder: Builder, shape: Tile, c: Value, vectors: Sequence[Any], accumulates: Value) -> None:
    places = list(zip(vectors, _places(builder, shape, c, vectors), strict=True))
    with builder.if_else(accumulates.ir) as (adding, replacing):
        with adding:
            for vector, pointer in places:
                builder.store(builder.fadd(vector, builder.load(pointer, align=1)), pointer, align=1)
        with replacing:
            for vector, pointer in places:
                builder.store(vector, pointer, align=1)


def _places(builder: Builder, shape: Tile, c: Value, vectors: Sequence[Any]) -> Iterator[Any]:
    for row in _rows(builder, c, shape.rows):
        for column in range(len(vectors) // shape.rows):
            yield builder.gep(builder.inttoptr(row, vectors[0].type.as_pointer()), [WORD(column)])


def _rows(builder: Builder, matrix: Value, count: int) -> list[Any]:
    address, stride = cgutils.unpack_tuple(builder, matrix.ir)
    return [builder.add(address, builder.mul(stride, WORD(row))) for row in range(count)]


def _element(builder: Builder, shape: Tile, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, shape.lanes.floats.element.as_pointer()), [index])


def _bytes(builder: Builder, address: Any, offset: Any) -> Any:
    return builder.gep(builder.inttoptr(address, BYTE.as_pointer()), [offset])


def _load(builder: Builder, shape: Tile, start: Any, index: Any, count: Value) -> Any:
    if count.type == types.none:
        item = ir.IntType(8 * shape.storage.itemsize)
        first = builder.gep(builder.bitcast(start, item.as_pointer()), [index])
        bits = builder.load(builder.bitcast(first, shape.lanes.of(item).as_pointer()), align=1)
        return _widened(builder, shape, bits)
    source = Value(StreamType(shape.storage), start)
    return load.definition(builder, constant(builder, shape.lanes), source, Value(types.int64, index), count).ir


def _widened(builder: Builder, shape: Tile, bits: Any) -> Any:
    """On AVX2, bfloat16 usually takes two instructions. One shuffle will do if a register is free for its pattern."""
    is_bfloat = shape.storage == Storage("bfloat16", 2) and (shape.lanes.target.name, shape.lanes.bits) == ("avx2", 32)
    if not is_bfloat or shape.rows * shape.columns + min(shape.rows, shape.columns) > 14:
        return decode(builder, shape.lanes, shape.storage, bits)
    vector, zero = ir.VectorType(BYTE, 32), -128
    twice = builder.bitcast(tiled(builder, builder.bitcast(bits, ir.VectorType(WORD, 2)), 4), vector)
    pattern = vector([byte for lane in range(8) for byte in (zero, zero, 2 * lane, 2 * lane + 1)])
    return builder.bitcast(call(builder, "llvm.x86.avx2.pshuf.b", vector, twice, pattern), shape.lanes.floats)


def _as_tuple(builder: Builder, shape: Tile, vectors: Sequence[Any]) -> Value:
    return Value(types.UniTuple(VecType(shape.lanes), len(vectors)), cgutils.pack_array(builder, vectors))
