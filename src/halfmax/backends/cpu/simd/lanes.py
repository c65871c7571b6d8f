"""Cross-lane intrinsics: masks, broadcasts and reductions."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from halfmax.backends.cpu.jit.functions import Value, intrinsic
from halfmax.backends.cpu.simd.arithmetic import maximum
from halfmax.backends.cpu.simd.types import (
    I32,
    Builder,
    FlagsType,
    Lanes,
    VecType,
    bundled,
    repeated,
    shuffled,
    unbundled,
)


@intrinsic
def first_lanes(builder: Builder, lanes: Value, count: Value) -> Value:
    """True in the first `count` lanes."""
    return Value(FlagsType(lanes.type.held), lanes_below(builder, lanes.type.held, count.ir))


@intrinsic
def all_true(builder: Builder, flags: Value) -> Value:
    packed = ir.IntType(flags.type.lanes.width)
    return Value(types.boolean, builder.icmp_unsigned("==", builder.bitcast(flags.ir, packed), packed(-1)))


@intrinsic
def spread_lane(builder: Builder, vectors: Value, lane: Value) -> Value:
    """Broadcast one lane of a vector, or of each vector in a tuple, to all lanes."""
    if not isinstance(vectors.type, types.BaseTuple):
        chosen = builder.extract_element(vectors.ir, lane.ir)
        return Value(vectors.type, repeated(builder, chosen, vectors.type.lanes.width))
    result = vectors.ir
    for index, member_type in enumerate(vectors.type):
        member = Value(member_type, builder.extract_value(vectors.ir, index))
        result = builder.insert_value(result, spread_lane.definition(builder, member, lane).ir, index)
    return Value(vectors.type, result)


@intrinsic
def vectors_of(builder: Builder, bundle: Value) -> Value:
    """A bundle's vectors as a tuple. A single vector is a tuple of one."""
    vectors = unbundled(builder, bundle.ir, bundle.type.lanes.vectors)
    vec = VecType(bundle.type.lanes._replace(vectors=1))
    return Value(types.UniTuple(vec, len(vectors)), cgutils.pack_array(builder, vectors))


@intrinsic
def bundle_of(builder: Builder, *vectors: Value) -> Value:
    lanes = vectors[0].type.lanes._replace(vectors=len(vectors))
    return Value(VecType(lanes), bundled(builder, [each.ir for each in vectors]))


@intrinsic
def in_step(builder: Builder, bundle: Value) -> Value:
    """A scheduling barrier (empty inline assembly): all the bundle's vectors are computed before any is used.

    Otherwise, with AVX2's 16 registers, LLVM finishes one vector before it starts the next, and stalls on latency.
    """
    lanes = bundle.type.lanes
    if lanes.vectors == 1 or lanes.target.name != "avx2":
        return bundle
    vectors = unbundled(builder, bundle.ir, lanes.vectors)
    kinds = [each.type for each in vectors]
    constraints = ",".join(["=x"] * lanes.vectors + [str(place) for place in range(lanes.vectors)])
    tied = builder.asm(ir.FunctionType(ir.LiteralStructType(kinds), kinds), "", constraints, vectors, side_effect=False)
    tied.attributes.update(["readnone", "nounwind", "willreturn"])  # Or no load would be hoisted out of its loop.
    return Value(bundle.type, bundled(builder, [builder.extract_value(tied, place) for place in range(lanes.vectors)]))


@intrinsic
def max_of_vectors(builder: Builder, bundle: Value) -> Value:
    return _as_tree(builder, bundle, maximum.definition)


@intrinsic
def sum_of_vectors(builder: Builder, bundle: Value) -> Value:
    return _as_tree(builder, bundle, lambda _, a, b: Value(a.type, builder.fadd(a.ir, b.ir)))


@intrinsic
def spread_max(builder: Builder, vector: Value) -> Value:
    """The largest lane, in every lane. The vector must hold no NaN."""
    return _across_lanes(builder, vector, maximum.definition)


@intrinsic
def spread_sum(builder: Builder, vector: Value) -> Value:
    """The sum of the lanes, in every lane."""
    return _across_lanes(builder, vector, lambda _, a, b: Value(a.type, builder.fadd(a.ir, b.ir)))


def lanes_below(builder: Builder, lanes: Lanes, count: Any) -> Any:
    numbers = lanes.of(I32)(list(range(lanes.width)))
    return builder.icmp_signed("<", numbers, repeated(builder, builder.trunc(count, I32), lanes.width))


def _as_tree(builder: Builder, bundle: Value, combine: Callable[..., Value]) -> Value:
    vec = VecType(bundle.type.lanes._replace(vectors=1))
    vectors = [Value(vec, each) for each in unbundled(builder, bundle.ir, bundle.type.lanes.vectors)]
    while len(vectors) > 1:
        vectors = [combine(builder, *vectors[pair : pair + 2]) for pair in range(0, len(vectors), 2)]
    return vectors[0]


def _across_lanes(builder: Builder, vector: Value, combine: Callable[..., Value]) -> Value:
    width = vector.type.lanes.width
    for size in halvings(width):
        partners = shuffled(builder, vector.ir, vector.ir, [lane ^ size for lane in range(width)])
        vector = combine(builder, vector, Value(vector.type, partners))
    return vector


def halvings(width: int) -> list[int]:
    return [width >> level for level in range(1, width.bit_length())]
