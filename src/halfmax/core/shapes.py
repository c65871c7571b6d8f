"""The shapes of an op's operands, which follow from its declaration.

Operands travel in the shapes that users give. Kernels and formulas see them *aligned*: all with one rank, so that they
broadcast against each other. A value for each row then has size 1 on the reduced axes.
"""

from collections.abc import Sequence
from typing import Any

from halfmax.core.arguments import Shape, format_name
from halfmax.core.declaration import Op, Operand, Request


def missing_axes(operand: Operand, ndim: int, rank: int, axes: tuple[int, ...]) -> tuple[int, ...]:
    """Where an operand with `ndim` axes needs new ones of size 1, to be aligned at `rank`."""
    if ndim == rank or ndim == 0 or operand.per == "element":
        return tuple(range(rank - ndim))
    if operand.per == "call":  # Its axes are those that `vmap` added.
        return tuple(range(ndim, rank))
    return axes if operand.per == "row" else tuple([axis for axis in range(rank) if axis not in axes])


def rank_of(op: Op, ndims: Sequence[int | None]) -> int:
    return max(
        [ndim for operand, ndim in zip(op.inputs, ndims, strict=True) if ndim is not None and operand.per == "element"]
    )


def with_axes(values: Sequence[Any], missing: tuple[int, ...], filler: Any) -> tuple[Any, ...]:
    """A shape, strides or an index, with `filler` inserted at the missing axes."""
    longer = list(values)
    for axis in missing:
        longer.insert(axis, filler)
    return tuple(longer)


def expanded(array: Any, missing: tuple[int, ...]) -> Any:
    """A view with new axes of size 1."""
    return array.reshape(with_axes(array.shape, missing, 1)) if missing else array


def aligned(request: Request, inputs: Sequence[Any]) -> list[Any]:
    """Views of the inputs, of any library, with one rank. An input that the call lacks stays None."""
    arrays, operands = list(inputs), request.op.inputs
    rank = rank_of(request.op, [None if each is None else each.ndim for each in inputs])
    for place, each in enumerate(inputs):
        if each is not None and each.ndim < rank:
            arrays[place] = expanded(each, missing_axes(operands[place], each.ndim, rank, request.axes))
    return arrays


def aligned_shapes(op: Op, input_shapes: Sequence[Shape | None], axes: tuple[int, ...]) -> dict[str, Shape]:
    rank = rank_of(op, [None if each is None else len(each) for each in input_shapes])
    return {
        operand.name: with_axes(shape, missing_axes(operand, len(shape), rank, axes), 1)
        for operand, shape in zip(op.inputs, input_shapes, strict=True)
        if shape is not None
    }


def broadcast(shape: Sequence[int], other: Sequence[int]) -> Shape:
    """Of two shapes with one rank, unchecked. Sizes may be symbolic, so NumPy's function will not do."""
    return tuple([theirs if size == 1 else size for size, theirs in zip(shape, other, strict=True)])


def full_shape(op: Op, input_shapes: Sequence[Shape | None], axes: tuple[int, ...]) -> Shape:
    """The shape to which the inputs broadcast."""
    full, *others = aligned_shapes(op, input_shapes, axes).values()
    for own in others:
        full = broadcast(full, own)
    return full


def shapes_of(arrays: Sequence[Any]) -> list[Shape | None]:
    return [None if each is None else tuple(each.shape) for each in arrays]


def collapsed_axes(request: Request, name: str, rank: int) -> tuple[int, ...]:
    """The axes on which a result has size 1 while it is aligned."""
    per = request.op.result(name).per
    return () if per == "element" else request.axes if per == "row" else tuple(range(request.batch_axes, rank))


def dropped_axes(request: Request, name: str, rank: int) -> tuple[int, ...]:
    """The axes that an aligned result loses on its way to the caller."""
    return () if request.keepdims else collapsed_axes(request, name, rank)


def aligned_result_shape(request: Request, name: str, shape: Shape) -> Shape:
    collapsed = collapsed_axes(request, name, len(shape))
    return tuple([1 if axis in collapsed else size for axis, size in enumerate(shape)])


def result_shapes(request: Request, input_shapes: Sequence[Shape | None]) -> dict[str, Shape]:
    """The aligned shape of each requested result, by name."""
    op = request.op
    if op.result_shapes is None:
        full = full_shape(op, input_shapes, request.axes)
        return {name: aligned_result_shape(request, name, full) for name in request.results}
    every = op.result_shapes(request, aligned_shapes(op, input_shapes, request.axes))
    return {name: every[name] for name in request.results}


def result_format(request: Request, name: str, input_dtypes: Sequence[Any]) -> str:
    result = request.op.result(name)
    if result.kind != "float":
        return "int64"
    dtype = request.dtype
    if result.like is not None:
        dtype = format_name(input_dtypes[[each.name for each in request.op.inputs].index(result.like)], result.like)
    return "float32" if result.wide and dtype != "float64" else dtype


def without_axes(values: Sequence[Any], dropped: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple([each for axis, each in enumerate(values) if axis not in dropped])


def squeezed(array: Any, dropped: tuple[int, ...]) -> Any:
    return array.squeeze(dropped) if dropped else array
