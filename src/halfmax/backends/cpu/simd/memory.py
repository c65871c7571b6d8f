"""Loading and storing vectors at any alignment.

Nothing is stored past `count`, and a load looks past it only within the same page, where it cannot fault.
Only single vectors can be partial; a bundle is always whole.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from halfmax.backends.cpu.jit.functions import CONTEXT, Value, intrinsic
from halfmax.backends.cpu.simd import quads
from halfmax.backends.cpu.simd.conversions import decode, encode, in_lane_order
from halfmax.backends.cpu.simd.lanes import halvings, lanes_below
from halfmax.backends.cpu.simd.types import (
    BIT,
    BYTE,
    I32,
    WORD,
    Builder,
    CrossedType,
    FlagsType,
    Lanes,
    StreamType,
    VecType,
    call,
    filled,
    repeated,
    shuffled,
    suffix,
    tiled,
)

CACHE_LINE = 64
SMALLEST_PAGE = 4096


@intrinsic
def stream(builder: Builder, storage: Value, address: Value) -> Value:
    """A typed pointer to contiguous elements, or None if `storage` is None."""
    if storage.type == types.none:
        return Value(types.none, CONTEXT.get_dummy_value())
    return Value(StreamType(storage.type.held), builder.inttoptr(address.ir, BYTE.as_pointer()))


@intrinsic
def crossed(builder: Builder, storage: Value, address: Value, step: Value) -> Value:
    """A pointer to one row for each lane, `step` bytes apart. Loads and stores through it transpose; see `quads`."""
    if storage.type == types.none:
        return Value(types.none, CONTEXT.get_dummy_value())
    return Value(CrossedType(storage.type.held), cgutils.pack_array(builder, [address.ir, step.ir]))


@intrinsic
def load(builder: Builder, lanes: Value, source: Value, index: Value, count: Value) -> Value:
    """`count` elements from `index` on, widened; the other lanes hold anything. Zeros if there is no stream."""
    vec = VecType(lanes.type.held)
    if source.type == types.none:
        return Value(vec, filled(vec.lanes.floats, 0.0))
    values = decode(builder, vec.lanes, source.type.storage, _bits_of(builder, vec.lanes, source, index.ir, count.ir))
    return Value(vec, quads.exchanged(builder, values) if isinstance(source.type, CrossedType) else values)


@intrinsic
def load_flags(builder: Builder, lanes: Value, source: Value, index: Value, count: Value) -> Value:
    """Like `load`, for booleans. All true if there is no stream."""
    flags = FlagsType(lanes.type.held)
    if source.type == types.none:
        return Value(flags, filled(flags.lanes.of(BIT), 1))
    bits = _bits_of(builder, flags.lanes, source, index.ir, count.ir)
    bits = in_lane_order(builder, flags.lanes, source.type.storage, bits)
    if isinstance(source.type, CrossedType):
        bits = quads.exchanged(builder, builder.zext(bits, flags.lanes.integers))
    return Value(flags, builder.icmp_unsigned("!=", bits, filled(bits.type, 0)))


@intrinsic
def store(builder: Builder, destination: Value, index: Value, count: Value, values: Value) -> None:
    """Round the first `count` lanes and store them from `index` on, if there is a stream."""
    if destination.type == types.none:
        return
    lanes, pointer = values.type.lanes, _pointer(builder, destination, index.ir)
    if isinstance(destination.type, CrossedType):
        bits = encode(builder, lanes, destination.type.storage, quads.exchanged(builder, values.ir))
        quads.store_pieces(builder, bits, pointer, builder.extract_value(destination.ir, 1))
        return
    bits = encode(builder, lanes, destination.type.storage, values.ir)
    if lanes.vectors > 1:
        _store_vector(builder, bits, pointer)
        return
    with builder.if_else(builder.icmp_signed("==", count.ir, WORD(lanes.width))) as (whole, partial):
        with whole:
            _store_vector(builder, bits, pointer)
        with partial:
            if lanes.target.is_avx512:
                name, active = f"llvm.masked.store.{suffix(bits.type)}.p0", lanes_below(builder, lanes, count.ir)
                call(builder, name, ir.VoidType(), bits, _as_bytes(builder, pointer), I32(1), active)
            else:
                _store_in_pieces(builder, bits, pointer, count.ir)


@intrinsic
def store_record(builder: Builder, destination: Value, index: Value, pitch: Value, record: Value) -> None:
    """Store the vectors of a nested tuple, `pitch` elements apart."""
    places, members = _places(builder, index, pitch), [record]
    while members:
        member = members.pop(0)
        if isinstance(member.type, VecType):
            # Without the fence LLVM turns an updated maximum into a masked store, which takes AMD's cores 12 cycles.
            vector = call(builder, f"llvm.arithmetic.fence.{suffix(member.ir.type)}", member.ir.type, member.ir)
            _store_vector(builder, vector, _pointer(builder, destination, next(places).ir))
        else:
            members[:0] = map(Value, member.type, cgutils.unpack_tuple(builder, member.ir))


@intrinsic
def prefetch(builder: Builder, lanes: Value, elements: Value, index: Value) -> None:
    """Ask for the cache lines of one load. Any address will do: a prefetch never faults."""
    if elements.type == types.none or elements.type.storage.is_broadcast:
        return
    start = _as_bytes(builder, _pointer(builder, elements, index.ir))
    for offset in range(0, lanes.type.held.width * elements.type.storage.itemsize, CACHE_LINE):
        for_reading, into_every_level, of_data = I32(0), I32(3), I32(1)
        line = builder.gep(start, [WORD(offset)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, into_every_level, of_data)


def _places(builder: Builder, index: Value, pitch: Value) -> Iterator[Value]:
    return (Value(types.int64, builder.add(index.ir, builder.mul(pitch.ir, WORD(each)))) for each in itertools.count())


def _pointer(builder: Builder, elements: Value, index: Any) -> Any:
    kind = ir.IntType(8 * elements.type.storage.itemsize).as_pointer()
    if isinstance(elements.type, CrossedType):
        return builder.gep(builder.inttoptr(builder.extract_value(elements.ir, 0), kind), [index])
    return builder.gep(builder.bitcast(elements.ir, kind), [index])


def _bits_of(builder: Builder, lanes: Lanes, source: Value, index: Any, count: Any) -> Any:
    if source.type.storage.is_broadcast:
        return repeated(builder, builder.load(_pointer(builder, source, WORD(0)), align=1), lanes.width)
    pointer = _pointer(builder, source, index)
    if isinstance(source.type, CrossedType):
        return quads.load_pieces(builder, lanes.width, pointer, builder.extract_value(source.ir, 1))
    return _load_bits(builder, lanes, pointer, count)


def _as_bytes(builder: Builder, pointer: Any) -> Any:
    return builder.bitcast(pointer, BYTE.as_pointer())


def _load_vector(builder: Builder, pointer: Any, width: int) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, width).as_pointer()), align=1)


def _store_vector(builder: Builder, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def _load_bits(builder: Builder, lanes: Lanes, pointer: Any, count: Any) -> Any:
    if lanes.vectors > 1:
        return _load_vector(builder, pointer, lanes.width)
    vector_type = lanes.of(pointer.type.pointee)
    zeros = filled(vector_type, 0)
    if lanes.target.is_avx512:
        name, active = f"llvm.masked.load.{suffix(vector_type)}.p0", lanes_below(builder, lanes, count)
        return call(builder, name, vector_type, _as_bytes(builder, pointer), I32(1), active, zeros)
    result = cgutils.alloca_once_value(builder, zeros)
    in_page = builder.and_(builder.ptrtoint(pointer, WORD), WORD(SMALLEST_PAGE - 1))
    stays_in_page = builder.icmp_unsigned(
        "<=", in_page, WORD(SMALLEST_PAGE - lanes.width * vector_type.element.width // 8)
    )
    is_safe = builder.or_(builder.icmp_signed("==", count, WORD(lanes.width)), stays_in_page)
    with builder.if_else(is_safe, likely=True) as (whole, partial):
        with whole:
            builder.store(_load_vector(builder, pointer, lanes.width), result)
        with partial:
            # From the end backwards, so that each piece goes in front of the rest by a fixed shuffle.
            for size in reversed(halvings(lanes.width)):
                with builder.if_then(_has_piece(builder, count, size)):
                    piece = _load_vector(builder, _piece_at(builder, pointer, count, size), size)
                    piece = tiled(builder, piece, lanes.width)
                    order = [*range(size), *range(lanes.width, 2 * lanes.width - size)]
                    builder.store(shuffled(builder, piece, builder.load(result), order), result)
    return builder.load(result)


def _store_in_pieces(builder: Builder, bits: Any, pointer: Any, count: Any) -> None:
    """Without masked moves, a partial vector is one piece for each bit of its count, the largest first."""
    width = bits.type.count
    rest = cgutils.alloca_once_value(builder, bits)
    for size in halvings(width):
        with builder.if_then(_has_piece(builder, count, size)):
            vector = builder.load(rest)
            piece = shuffled(builder, vector, vector, range(size))
            _store_vector(builder, piece, _piece_at(builder, pointer, count, size))
            builder.store(shuffled(builder, vector, vector, [size + lane % size for lane in range(width)]), rest)


def _has_piece(builder: Builder, count: Any, size: int) -> Any:
    return builder.icmp_unsigned("!=", builder.and_(count, WORD(size)), WORD(0))


def _piece_at(builder: Builder, pointer: Any, count: Any, size: int) -> Any:
    return builder.gep(pointer, [builder.and_(count, WORD(-2 * size))])
