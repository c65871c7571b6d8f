"""Calling an op's gradient op, the same way for PyTorch's autograd and JAX's transposition."""

from typing import Any

from halfmax.core import shapes
from halfmax.core.arguments import Shape
from halfmax.core.declaration import Op, Request
from halfmax.core.formulas import Framework, Runner


def has_gradient_kernel(request: Request, name: str) -> bool:
    """Whether the gradient op gives the gradient by this input."""
    op = request.gradient_op()
    return op is not None and "d" + name in [each.name for each in op.outputs]


def saved_names(op: Op) -> list[str]:
    """What a gradient op needs of the forward call's inputs and results."""
    return [each.name for each in op.inputs if not each.linear]


def input_gradient(
    framework: Framework,
    run: Runner,
    request: Request,
    scalars: Any,
    known: dict[str, Any],
    name: str,
    shape: Shape,
    dtype: str,
) -> Any:
    """The gradient by the input with this name, shape and dtype.

    `known` has the saved arrays and the upstream gradients. `scalars` are in whatever form `run` takes them.
    """
    op: Any = request.op.gradient
    inputs = [known.get(each.name) for each in op.inputs]
    full = shapes.full_shape(op, [None if each is None else tuple(each.shape) for each in inputs], request.axes)
    own = (1,) * (len(full) - len(shape)) + tuple(shape)
    summed = tuple([axis for axis in range(len(full)) if own[axis] != full[axis]])
    # The gradient of an input that was broadcast is summed before it is rounded.
    wide = dtype if not summed or dtype == "float64" else "float32"
    (gradient,) = run(request.for_op(op, ("d" + name,), wide), scalars, inputs)
    if summed:
        gradient = framework.cast(framework.sum(gradient, summed), getattr(framework.xp, dtype))
    return gradient if gradient.ndim == len(shape) else gradient.reshape(shape)
