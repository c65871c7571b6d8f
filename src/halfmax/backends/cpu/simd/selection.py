"""Intrinsics for picking single elements out of vectors and out of memory."""

import math
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from halfmax.backends.cpu.jit.functions import CONTEXT, Value, intrinsic
from halfmax.backends.cpu.simd.types import I32, WORD, Builder, call, filled, repeated, suffix, unbundled

_COMPRESSIONS = [
    sum(lane << 4 * place for place, lane in enumerate(lane for lane in range(8) if flags >> lane & 1))
    for flags in range(256)
]
"""For each combination of 8 flags, the numbers of the flagged lanes, in 4 bits each."""


@intrinsic
def first_lane(builder: Builder, vector: Value) -> Value:
    return Value(types.float64, builder.fpext(builder.extract_element(vector.ir, I32(0)), ir.DoubleType()))


@intrinsic
def max_of_lanes(builder: Builder, vector: Value) -> Value:
    """As a float64. The vector must hold no NaN."""
    partial = vector.ir
    while partial.type.count > 1:
        a, b = unbundled(builder, partial, 2)
        partial = builder.select(builder.fcmp_ordered(">", a, b), a, b)
    return first_lane.definition(builder, Value(None, partial))


@intrinsic
def any_true(builder: Builder, flags: Value) -> Value:
    merged, *others = unbundled(builder, flags.ir, flags.type.lanes.vectors)
    for each in others:
        merged = builder.or_(merged, each)
    packed = ir.IntType(merged.type.count)
    return Value(types.boolean, builder.icmp_unsigned("!=", builder.bitcast(merged, packed), packed(0)))


@intrinsic
def next_below(builder: Builder, vector: Value) -> Value:
    """The largest number of the compute format that is below the first lane, as a float64. -inf stays as it is."""
    x = builder.extract_element(vector.ir, I32(0))
    word = ir.IntType(vector.type.lanes.bits)
    is_positive = builder.fcmp_ordered(">", x, x.type(0))
    bits = builder.bitcast(x, word)
    negative = builder.or_(bits, word(-1 << word.width - 1))  # So that 0 steps down as -0 does.
    stepped = builder.select(is_positive, builder.sub(bits, word(1)), builder.add(negative, word(1)))
    below = builder.select(builder.fcmp_ordered(">", x, x.type(-math.inf)), builder.bitcast(stepped, x.type), x)
    return Value(types.float64, builder.fpext(below, ir.DoubleType()))


@intrinsic
def append_flagged(builder: Builder, destination: Value, count: Value, flags: Value, values: Value) -> Value:
    """A compressing store: puts the flagged lanes after a stream's first `count` elements, and returns the new count.

    The stream is in the compute format. Up to one vector past the new end is overwritten.
    """
    lanes, end = values.type.lanes, count.ir
    start = builder.bitcast(destination.ir, lanes.floats.element.as_pointer())
    for chosen, vector in zip(*(unbundled(builder, each.ir, lanes.vectors) for each in (flags, values)), strict=True):
        width = vector.type.count
        if lanes.target.is_avx512 or ("avx2" in lanes.target.features and width == 8):
            bits = builder.zext(builder.bitcast(chosen, ir.IntType(width)), WORD)
            pointer = builder.bitcast(builder.gep(start, [end]), vector.type.as_pointer())
            builder.store(_compressed(builder, vector, chosen, bits, lanes.target.is_avx512), pointer, align=1)
            end = builder.add(end, builder.ctpop(bits))
        else:
            for lane in map(I32, range(width)):
                builder.store(builder.extract_element(vector, lane), builder.gep(start, [end]))
                end = builder.add(end, builder.zext(builder.extract_element(chosen, lane), WORD))
    return Value(types.int64, end)


@intrinsic
def read_item(builder: Builder, source: Value, index: Value) -> Value:
    """One element of a stream of native integers, float32 or float64, as an int64 or a float64."""
    stored, pointer = _item(builder, source, index)
    wide = types.float64 if isinstance(stored, types.Float) else types.int64
    return Value(wide, CONTEXT.cast(builder, builder.load(pointer, align=1), stored, wide))


@intrinsic
def write_item(builder: Builder, destination: Value, index: Value, number: Value) -> None:
    stored, pointer = _item(builder, destination, index)
    builder.store(CONTEXT.cast(builder, number.ir, number.type, stored), pointer, align=1)


@intrinsic
def copy_item(builder: Builder, storage: Value, destination: Value, source: Value) -> None:
    """Copy one element between two addresses, bit for bit."""
    pointer = ir.IntType(8 * storage.type.held.itemsize).as_pointer()
    item = builder.load(builder.inttoptr(source.ir, pointer), align=1)
    builder.store(item, builder.inttoptr(destination.ir, pointer), align=1)


def _item(builder: Builder, elements: Value, index: Value) -> tuple[Any, Any]:
    stored = getattr(types, elements.type.storage.name)
    return stored, builder.gep(builder.bitcast(elements.ir, CONTEXT.get_value_type(stored).as_pointer()), [index.ir])


def _compressed(builder: Builder, vector: Any, flags: Any, bits: Any, is_avx512: bool) -> Any:
    if is_avx512:
        name = f"llvm.x86.avx512.mask.compress.{suffix(vector.type)}"
        return call(builder, name, vector.type, vector, filled(vector.type, 0.0), flags)
    # AVX2 has no such instruction, so a table gives the permutation. vpermps reads only 3 bits of each lane.
    table = builder.module.globals.get("compressions")
    table = table or cgutils.global_constant(builder.module, "compressions", ir.ArrayType(I32, 256)(_COMPRESSIONS))
    entry = repeated(builder, builder.load(builder.gep(table, [WORD(0), bits])), 8)
    order = builder.lshr(entry, entry.type(list(range(0, 32, 4))))
    return call(builder, "llvm.x86.avx2.permps", vector.type, vector, order)
