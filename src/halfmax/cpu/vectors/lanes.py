"""Verbs that tell lanes apart or move values between them."""

from typing import Any

from llvmlite import ir
from numba.core import types

from halfmax.cpu.compiler.functions import Value, verb
from halfmax.cpu.vectors.arithmetic import maximum
from halfmax.cpu.vectors.types import I32, Builder, FlagsType, Lanes, repeated, shuffled


@verb
def first_lanes(builder: Builder, lanes: Value, count: Value) -> Value:
    """True in the first `count` lanes."""
    return Value(FlagsType(lanes.type.held), lanes_below(builder, lanes.type.held, count.ir))


@verb
def all_true(builder: Builder, flags: Value) -> Value:
    packed = ir.IntType(flags.type.lanes.width)
    return Value(types.boolean, builder.icmp_unsigned("==", builder.bitcast(flags.ir, packed), packed(-1)))


@verb
def with_lane(builder: Builder, vector: Value, lane: Value, source: Value) -> Value:
    """`vector`, with one lane taken from `source`."""
    chosen = _compare_lane_numbers(builder, vector.type.lanes, "==", lane.ir)
    return Value(vector.type, builder.select(chosen, source.ir, vector.ir))


@verb
def spread_lane(builder: Builder, vectors: Value, lane: Value) -> Value:
    """One lane of a vector in all its lanes; or of each vector in a tuple."""
    if not isinstance(vectors.type, types.BaseTuple):
        chosen = builder.extract_element(vectors.ir, lane.ir)
        return Value(vectors.type, repeated(builder, chosen, vectors.type.lanes.width))
    result = vectors.ir
    for index, member_type in enumerate(vectors.type):
        member = Value(member_type, builder.extract_value(vectors.ir, index))
        result = builder.insert_value(result, spread_lane.definition(builder, member, lane).ir, index)
    return Value(vectors.type, result)


@verb
def max_of_lanes(builder: Builder, x: Value) -> Value:
    """The largest lane, in every lane."""
    for distance in _halvings(x.type.lanes.width):
        x = maximum.definition(builder, x, Value(x.type, _swapped(builder, x.ir, distance)))
    return x


@verb
def sum_of_lanes(builder: Builder, x: Value) -> Value:
    """The sum of the lanes, added as a tree, in every lane."""
    total = x.ir
    for distance in _halvings(x.type.lanes.width):
        total = builder.fadd(total, _swapped(builder, total, distance))
    return Value(x.type, total)


def lanes_below(builder: Builder, lanes: Lanes, count: Any) -> Any:
    return _compare_lane_numbers(builder, lanes, "<", count)


def transposed(builder: Builder, vectors: list[Any]) -> list[Any]:
    """A square of vectors, with rows and columns exchanged."""
    width = len(vectors)
    result = list(vectors)
    for distance in _halvings(width):
        # Exchange the two off-diagonal blocks of every square whose side is twice the distance.
        upper = [lane - distance + width if lane & distance else lane for lane in range(width)]
        lower = [lane + width if lane & distance else lane + distance for lane in range(width)]
        for row in range(width):
            if not row & distance:
                pair = result[row], result[row + distance]
                result[row], result[row + distance] = (shuffled(builder, *pair, each) for each in (upper, lower))
    return result


def _compare_lane_numbers(builder: Builder, lanes: Lanes, predicate: str, number: Any) -> Any:
    numbers = lanes.of(I32)(list(range(lanes.width)))
    return builder.icmp_signed(predicate, numbers, repeated(builder, builder.trunc(number, I32), lanes.width))


def _swapped(builder: Builder, vector: Any, distance: int) -> Any:
    return shuffled(builder, vector, vector, [lane ^ distance for lane in range(vector.type.count)])


def _halvings(width: int) -> list[int]:
    return [width >> level for level in range(1, width.bit_length())]
