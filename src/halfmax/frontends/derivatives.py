"""Calling an op's gradient op, the same way for PyTorch's autograd and JAX's transposition."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from halfmax.core import shapes
from halfmax.core.arguments import Shape, format_name
from halfmax.core.declaration import Op, Request
from halfmax.core.formulas import Framework, Runner


def has_gradient_kernel(request: Request, name: str) -> bool:
    """Whether the gradient op gives the gradient by this input."""
    op = request.gradient_op()
    return op is not None and "d" + name in [each.name for each in op.outputs]


def gradient_calls(op: Op, names: Sequence[str]) -> list[tuple[str, ...]]:
    """The inputs whose gradients come from one call of the gradient op: a row op's kernel writes one at a time."""
    return [tuple(names)] if names and op.result_shapes is not None else [(name,) for name in names]


def input_gradients(
    framework: Framework,
    run: Runner,
    request: Request,
    scalars: Any,
    known: dict[str, Any],
    wanted: dict[str, tuple[Shape, Any]],
) -> dict[str, Any]:
    """The gradients by the `wanted` inputs, each given as its shape and dtype.

    `known` has the saved arrays and the upstream gradients. `scalars` are in whatever form `run` takes them.
    """
    op: Any = request.op.gradient
    inputs, gradients = [known.get(each.name) for each in op.inputs], {}
    described = (request, tuple(shapes.shapes_of(inputs)), tuple(wanted.items()))
    try:
        calls = _cached_gradient_requests(*described)
    except TypeError:  # Symbolic sizes cannot key a cache.
        calls = _gradient_requests(*described)
    for inner, summed in calls:
        for (name, axes), gradient in zip(summed.items(), run(inner, scalars, inputs), strict=True):
            shape, dtype = wanted[name]
            gradient = framework.cast(framework.sum(gradient, axes) if axes else gradient, dtype)
            gradients[name] = gradient if gradient.ndim == len(shape) else gradient.reshape(shape)
    return gradients


def _gradient_requests(request: Request, input_shapes: Any, wanted: Any) -> list[tuple[Request, dict[str, Shape]]]:
    """Each call of the gradient op, and for each of its results the axes along which that input was broadcast."""
    op: Any = request.op.gradient
    wanted, calls = dict(wanted), []
    if not any([each.per == "call" and shape is not None for each, shape in zip(op.inputs, input_shapes, strict=True)]):
        # An axis that `vmap` added before is now like any other, so the op may sum a shared input's gradient over it.
        request = request._replace(batch_axes=0)
    for names in gradient_calls(request.op, list(wanted)):
        inner = request.for_op(op, tuple(["d" + name for name in names]), format_name(wanted[names[0]][1], names[0]))
        full = shapes.result_shapes(inner, input_shapes)
        summed = {name: _broadcast_axes(wanted[name][0], full["d" + name]) for name in names}
        # The gradient of a broadcast input is summed before it is rounded.
        calls.append(
            (inner._replace(dtype="float32") if summed[names[0]] and inner.dtype != "float64" else inner, summed)
        )
    return calls


_cached_gradient_requests = lru_cache(maxsize=1024)(_gradient_requests)


def _broadcast_axes(shape: Shape, full: Shape) -> tuple[int, ...]:
    own = (1,) * (len(full) - len(shape)) + tuple(shape)
    return tuple([axis for axis in range(len(full)) if own[axis] != full[axis]])
