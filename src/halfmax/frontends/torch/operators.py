"""Each op as an operator in `torch.ops.halfmax`, so that compilers, tracers and `vmap` can see a call.

`torch.export` stores calls of these operators. So a schema may gain arguments with defaults, but any other change needs
a migration like those in `version_1`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfmax.core.declaration import Op, Request
from halfmax.core.scalars import Scalars
from halfmax.frontends.requests import batched
from halfmax.frontends.torch import launch, private


def schema(op: Op) -> str:
    tensors = [f"Tensor{'?' * each.optional} {each.name}" for each in op.inputs]
    options = ["int[] axes", "str results", "str dtype", "bool keepdims", "int batch_axes"]
    scalars = [f"{'int' if name == 'ignore_index' else 'float'} {name}" for name in op.scalars]
    arguments = tensors + options + scalars + [f"int {name}" for name in op.options]
    return f"{op.name}({', '.join(arguments)}) -> Tensor{'[]' * returns_list(op)}"


def returns_list(op: Op) -> bool:
    """False for a row op's gradient, which returns one tensor: `torch.autograd.functional` cannot batch a list."""
    gives_one = op.result_shapes is None and any([each.linear for each in op.inputs])
    return len(op.outputs + op.statistics) > 1 and not gives_one


def call(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Tensor]:
    op = request.op
    options = list(request.axes), " ".join(request.results), request.dtype, request.keepdims, request.batch_axes
    results = getattr(torch.ops.halfmax, op.name).default(
        *inputs, *options, *[getattr(scalars, name) for name in op.scalars], *map(int, request.options)
    )
    return results if returns_list(op) else [results]


def parsed(op: Op, arguments: Sequence[Any]) -> tuple[Request, Scalars, Sequence[Any]]:
    """The inverse of `call`."""
    axes, results, dtype, keepdims, batch_axes, *values = arguments[len(op.inputs) :]
    scalars = Scalars(**dict(zip(op.scalars, values, strict=False)))
    request = Request(
        op,
        tuple(axes),
        tuple(results.split()),
        dtype,
        scalars.used(),
        scalars.need_float64(),
        keepdims,
        batch_axes,
        tuple(values[len(op.scalars) :]),
    )
    return request, scalars, arguments[: len(op.inputs)]


def returned(op: Op, results: Sequence[Any]) -> Any:
    return list(results) if returns_list(op) else results[0]


def can_launch(tensors: Sequence[Any]) -> bool:
    """Whether a kernel can run on them now, with no operator."""
    return private.is_eager() and all([each is None or private.is_plain(each) for each in tensors])


def compute(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Tensor]:
    """An op's values, with no derivative."""
    layouts = private.plain_cpu_layouts(inputs)
    if layouts:
        return launch.launcher(request, scalars, layouts)(inputs)
    return (launch.by_kernel if can_launch(inputs) else call)(request, scalars, inputs)


def kernel(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Tensor]:
    """Run the op, and copy any result whose strides differ from those of `fake`, since compilers rely on them."""
    has_kernels = launch.has_kernels(inputs[0])
    values = (launch.by_kernel if has_kernels else launch.by_formula)(request, scalars, inputs)
    if has_kernels and not callable(request.op.kernel):
        return values
    promised = launch.new_results(request, inputs)
    return [
        each if each.stride() == new.stride() else new.copy_(each) for each, new in zip(values, promised, strict=True)
    ]


def fake(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Tensor]:
    return launch.new_results(request, inputs)


def vmap(op: Op, info: Any, dims: Any, *arguments: Any) -> tuple[Any, Any]:
    request, scalars, inputs = parsed(op, arguments)
    moved = [each if dim is None else each.movedim(dim, 0) for each, dim in zip(inputs, dims, strict=False)]
    request, moved = batched(request, moved, [dim is not None for dim in dims[: len(inputs)]])
    results = compute(request, scalars, moved)
    return returned(op, results), returned(op, [0] * len(results))
