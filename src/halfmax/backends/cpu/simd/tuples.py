"""Intrinsics on tuples of vectors, with which one loop can keep any number of sums."""

import itertools
from typing import Any, NamedTuple, get_type_hints

from numba.core import cgutils, types

from halfmax.backends.cpu.jit.functions import CONTEXT, Function, Value, intrinsic, kernel
from halfmax.backends.cpu.jit.statics import Static
from halfmax.backends.cpu.simd.arithmetic import maximum, minimum
from halfmax.backends.cpu.simd.memory import load
from halfmax.backends.cpu.simd.types import WORD, Builder, Lanes, bundled, unbundled


class Several(NamedTuple):
    """Tells `load_record` to load a plain tuple of `length` members, all of one `kind`."""

    kind: Any
    length: int


class _Each(Function):
    """`each(function, first, ...)` calls `function` for each member of the tuple `first`, and returns a tuple.

    Further plain tuples are walked along with it, and other arguments go to every call. If one of the tuples is
    shorter, the remaining members of `first` are returned unchanged.
    """

    def result_type(self, argument_types: tuple[Any, ...]) -> Any:
        function, *given = argument_types
        results = [function.function.result_type(row) for row in _zipped(given, given, lambda _, kind: list(kind))]
        return types.BaseTuple.from_types([*results, *list(given[0])[len(results) :]])

    def lower(self, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function, kinds, results = signature.args[0].function, signature.args[1:], []
        given = list(map(Value, kinds, arguments[1:]))
        for row in _zipped(given, kinds, lambda value, _: _members(builder, value)):
            row_types, row_values = zip(*row, strict=True)
            results.append(function.lower(context, builder, function.result_type(row_types)(*row_types), row_values))
        unchanged = cgutils.unpack_tuple(builder, arguments[1])[len(results) :]
        return context.make_tuple(builder, signature.return_type, [*results, *unchanged])


def _zipped(given: Any, kinds: Any, members: Any) -> Any:
    columns = [
        members(one, kind) if isinstance(kind, types.BaseAnonymousTuple) else itertools.repeat(one)
        for one, kind in zip(given, kinds, strict=True)
    ]
    return zip(*columns, strict=False)


each = _Each(_zipped)


@intrinsic
def without_largest(builder: Builder, terms: Value, held: Value) -> Value:
    """Keeps the largest term out of a sum. Returns the terms to add, and the new `held`.

    In each lane where `terms[0]` exceeds `held[0]`, the members of `held` change places with the leading members of
    `terms`. A NaN stays among the terms. A bundle of terms meets single held vectors one vector after another.
    """
    outgoing, kept = _members(builder, terms), _members(builder, held)
    if kept:
        kind = kept[0].type
        steps = outgoing[0].type.lanes.vectors // kind.lanes.vectors
        vectors = [unbundled(builder, member.ir, steps) for member in outgoing[: len(kept)]]
        for step in range(steps):
            first = Value(kind, vectors[0][step])
            is_larger = builder.fcmp_ordered(">", first.ir, kept[0].ir)
            vectors[0][step] = minimum.definition(builder, kept[0], first).ir
            kept[0] = maximum.definition(builder, first, kept[0])
            for place in range(1, len(kept)):
                new, old = vectors[place][step], kept[place].ir
                vectors[place][step] = builder.select(is_larger, old, new)
                kept[place] = Value(kind, builder.select(is_larger, new, old))
        outgoing[: len(kept)] = [Value(outgoing[0].type, bundled(builder, member)) for member in vectors]
    return _tuple(builder, [_tuple(builder, outgoing), _tuple(builder, kept)])


@intrinsic
def load_record(builder: Builder, lanes: Value, kind: Value, source: Value, index: Value, pitch: Value) -> Value:
    """Load nested tuples of whole vectors, which lie `pitch` elements apart.

    `kind` is a NamedTuple class, a `Several`, or a NamedTuple whose values are the kinds of its fields.
    """
    numbers, width = itertools.count(), Value(types.int64, WORD(lanes.type.held.width))

    def loaded(kind: Any) -> Value:
        if isinstance(kind, Several):
            return _tuple(builder, [loaded(kind.kind) for _ in range(kind.length)])
        if isinstance(kind, tuple):
            return _tuple(builder, list(map(loaded, kind)), type(kind))
        if hasattr(kind, "_fields"):
            return _tuple(builder, list(map(loaded, get_type_hints(kind).values())), kind)
        place = builder.add(index.ir, builder.mul(pitch.ir, WORD(next(numbers))))
        return load.definition(builder, lanes, source, Value(types.int64, place), width)

    return loaded(kind.type.held if isinstance(kind.type, Static) else kind.type.instance_class)


@kernel
def zeros(lanes: Lanes, kind: Any) -> Any:
    return load_record(lanes, kind, None, 0, 0)


def _members(builder: Builder, values: Value) -> list[Value]:
    return list(map(Value, values.type, cgutils.unpack_tuple(builder, values.ir, len(values.type))))


def _tuple(builder: Builder, members: list[Value], named: type | None = None) -> Value:
    kind = types.BaseTuple.from_types([member.type for member in members], named)
    return Value(kind, CONTEXT.make_tuple(builder, kind, [member.ir for member in members]))
