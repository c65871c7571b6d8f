"""The operators on DTensors. Importing this registers them, which `entry` does when the first DTensor appears.

Each rank runs the kernel on its own rows. Of a loss's logits it also keeps just its own classes, as in `sharded`. Any
other sharded axis is gathered first. Autograd needs nothing more, since a gradient is another operator.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from halfmax.core import formulas, shapes
from halfmax.core.declaration import OPS, Op, Operand, Request
from halfmax.core.scalars import Scalars
from halfmax.frontends.layouts import as_returned, result_layouts
from halfmax.frontends.torch import launch, operators
from halfmax.frontends.torch.sharded import Shards


def on_one_mesh(tensors: Sequence[Any]) -> list[Any]:
    """A plain tensor beside a DTensor counts as replicated."""
    mesh = next(each.device_mesh for each in tensors if isinstance(each, DTensor))
    return [each if each is None or isinstance(each, DTensor) else DTensor.from_local(each, mesh) for each in tensors]


def _compute(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Any]:
    inputs = on_one_mesh(inputs)
    if callable(request.op.kernel) and request.op.result_shapes is None:
        return _compute_composite(request, scalars, inputs)
    aligned, mesh = shapes.aligned(request, inputs), inputs[0].device_mesh
    full = shapes.full_shape(request.op, shapes.shapes_of(inputs), request.axes)
    axes = _sharded_axes(request, aligned[0], full)
    local = []
    for operand, each in zip(request.op.inputs, aligned, strict=True):
        if each is not None:
            is_whole = operand.per == "class"
            placements = [_placement(None if is_whole else axis, each.shape, full) for axis in axes]
            each = each.redistribute(mesh, placements).to_local()
        local.append(each)

    kept = request._replace(keepdims=True)
    by_class = [dimension for dimension, axis in enumerate(axes) if axis in request.axes]
    run = _shards(mesh, by_class[0], full[request.axes[0]]).run if by_class else operators.compute
    layouts = as_returned(kept, result_layouts(kept, launch.layouts_of(inputs)))
    results = []
    for name, value, (shape, strides, _) in zip(request.results, run(kept, scalars, local), layouts, strict=True):
        placements = [_placement(axis, shape, full) for axis in axes]
        whole = DTensor.from_local(value, mesh, placements, shape=torch.Size(shape), stride=strides)
        results.append(shapes.squeezed(whole, shapes.dropped_axes(request, name, len(shape))))
    return results


def _compute_composite(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Any]:
    """An op made of others. Its own arithmetic is on a few numbers a row, which every rank gathers."""

    def gathered(operands: Sequence[Operand], tensors: Sequence[Any]) -> list[Any]:
        pairs = zip(operands, tensors, strict=True)
        return [each if each is None or operand.per == "element" else each.full_tensor() for operand, each in pairs]

    def run(inner: Request, scalars: Scalars, arrays: Sequence[Any]) -> list[Any]:
        return gathered([inner.op.result(name) for name in inner.results], _compute(inner, scalars, arrays))

    results = formulas.evaluate(launch.FRAMEWORK, request, scalars, gathered(request.op.inputs, inputs), run)
    return on_one_mesh([inputs[0], *results])[1:]


def _sharded_axes(request: Request, first: DTensor, full: Any) -> list[int | None]:
    """For each dimension of the mesh, the axis that stays sharded over it, if any."""
    if request.op.result_shapes is not None:
        return [None] * len(first.placements)
    whole = [axis for axis, size in enumerate(first.shape) if size == full[axis] and size > 1]
    axes = [each.dim if type(each) is Shard and each.dim in whole else None for each in first.placements]
    # Merging the ranks' classes checks values, which a compiler does not have.
    can_merge = Shards.serves(request.op) and operators.can_launch([first.to_local()]) and launch.has_kernels(first)
    keeps_classes = can_merge and sum(axis in request.axes for axis in axes) == 1
    return [None if axis in request.axes and not keeps_classes else axis for axis in axes]


def _placement(axis: int | None, shape: Any, full: Any) -> Any:
    return Replicate() if axis is None or shape[axis] != full[axis] else Shard(axis)


def _shards(mesh: Any, dimension: int, classes: int) -> Shards:
    """DTensor divides an axis as `torch.chunk` does."""
    ranks = mesh.size(dimension)
    most = -(-classes // ranks)
    sizes = tuple([min(most, max(classes - rank * most, 0)) for rank in range(ranks)])
    return Shards(mesh.get_group(dimension), sizes, mesh.get_local_rank(dimension))


def _dispatch(op: Op, _class: Any, _operator: Any, _types: Any, arguments: Any, _keywords: Any) -> Any:
    return operators.returned(op, _compute(*operators.parsed(op, arguments)))


for _op in OPS.values():
    torch.library.register_torch_dispatch(f"halfmax::{_op.name}", DTensor, partial(_dispatch, _op))
