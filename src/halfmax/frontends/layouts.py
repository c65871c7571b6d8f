"""The memory layouts of a call's operands, and its CPU plan, whichever library holds the arrays."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np

from halfmax.backends.cpu.plan import make_plan
from halfmax.backends.cpu.runtime.interface import Plan
from halfmax.core import arguments, shapes
from halfmax.core.arguments import Shape
from halfmax.core.declaration import Request
from halfmax.core.layouts import dense_strides, innermost_first


class Layout(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]
    """In bytes, or in elements where PyTorch is the only reader."""
    dtype: Any


def aligned_layouts(request: Request, inputs: Sequence[Any]) -> dict[str, Layout]:
    """By name, the layouts of the given inputs at one rank."""
    rank, aligned = shapes.rank_of(request.op, [None if each is None else len(each[0]) for each in inputs]), {}
    for operand, layout in zip(request.op.inputs, inputs, strict=True):
        if layout is not None:
            shape, strides, dtype = layout
            missing = shapes.missing_axes(operand, len(shape), rank, request.axes)
            aligned[operand.name] = Layout(
                shapes.with_axes(shape, missing, 1), shapes.with_axes(strides, missing, 0), dtype
            )
    return aligned


def result_layouts(request: Request, inputs: Sequence[Any]) -> dict[str, Layout]:
    """New results, aligned, with strides in elements and formats by name.

    They are dense, in the memory order of the first input that is not broadcast.
    """
    input_shapes, dtypes = ([None if each is None else each[field] for each in inputs] for field in (0, 2))
    order = list(reversed(range(shapes.rank_of(request.op, [each and len(each[0]) for each in inputs]))))
    if request.op.result_shapes is None:
        full = shapes.full_shape(request.op, input_shapes, request.axes)
        whole = [each.strides for each in aligned_layouts(request, inputs).values() if each.shape == full]
        order = innermost_first(whole[0]) if whole and 0 not in full else order
    return {
        name: Layout(shape, dense_strides(shape, order, 1), shapes.result_format(request, name, dtypes))
        for name, shape in shapes.result_shapes(request, input_shapes).items()
    }


def as_returned(request: Request, results: dict[str, Layout]) -> list[Layout]:
    """The same results without the axes that the caller does not see."""
    layouts = []
    for name, (shape, strides, dtype) in results.items():
        dropped = shapes.dropped_axes(request, name, len(shape))
        layouts.append(Layout(shapes.without_axes(shape, dropped), shapes.without_axes(strides, dropped), dtype))
    return layouts


def plan_for_cpu(
    request: Request, inputs: Sequence[Any], out: Any, index: Any = np.int64
) -> tuple[Plan | None, list[Layout]]:
    """The kernel's plan, and the results to allocate. Layouts have NumPy's dtypes and strides in bytes.

    There is no plan if the input is empty, or if the op has no kernel of its own. `index` is the dtype of indices.
    """
    op, aligned = request.op, aligned_layouts(request, inputs)
    results: dict[str, Layout] = {}
    for name, (shape, strides, format_name) in result_layouts(request, inputs).items():
        dtype = np.dtype(index if format_name == "int64" else format_name)
        results[name] = Layout(shape, tuple([each * dtype.itemsize for each in strides]), dtype)
    if out is not None:
        arguments.check_own_memory(out[0], out[1], out[2].itemsize)
        results = {request.results[0]: Layout(*out)}
    plan = None
    if (op.planner or isinstance(op.kernel, str)) and not any(0 in each.shape for each in aligned.values()):
        planner: Any = resolve_name(op.planner) if op.planner else make_plan
        plan = planner(request, aligned | results, out is None)
    return plan, as_returned(request, results)
