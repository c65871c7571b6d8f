"""A public call on tensors: checking its arguments, and `out=`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from halfmax.core.arguments import format_name
from halfmax.core.declaration import Op, Request
from halfmax.core.scalars import Scalars
from halfmax.frontends.requests import as_arrays, cached_request, checked_request, need_conversion, plain_axis
from halfmax.frontends.torch import conversions, launch, operators, private
from halfmax.frontends.torch.autograd import Call, apply_to_plain_tensors, differentiable, wants_gradient


def apply(
    op: Op,
    inputs: tuple[Any, ...],
    axis: Any,
    scalars: Scalars,
    results: tuple[str, ...],
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    options: tuple[int, ...] = (),
) -> Sequence[Tensor]:
    if type(axis) is not int and axis is not None:
        axis = plain_axis(axis)
    if dtype is not None:
        dtype = format_name(dtype, "dtype")
    # A fast path for plain CPU tensors. On small ones, the general path's overhead would dominate.
    layouts = private.plain_cpu_layouts(inputs) if out is None else None
    call = layouts and _plain_call(op, layouts, axis, scalars, results, dtype, keepdims, options)
    if call:
        return apply_to_plain_tensors(call, *inputs) if wants_gradient(inputs) else call.launcher(inputs)

    tensors, dtype = as_arrays(conversions, op, inputs, dtype, out)
    if any([type(each).__name__ == "DTensor" for each in tensors]):
        import halfmax.frontends.torch.dtensor as dtensor  # Not earlier, since DTensor is slow to import.

        tensors = dtensor.on_one_mesh(tensors)
    if out is not None:
        _check_out(out, tensors)
    elif dtype is None and op.gradient is not None and op.result_shapes is None and _autocast_widens(tensors):
        dtype = "float32"
    check = cached_request if private.is_eager() else checked_request
    *described, described_out = [None if each is None else (each.shape, each.dtype) for each in (*tensors, out)]
    request = check(op, tuple(described), axis, scalars, results, dtype, described_out, keepdims, options)
    return differentiable(request, scalars, tensors) if out is None else [_write(request, scalars, tensors, out)]


@lru_cache(maxsize=4096)
def _plain_call(
    op: Op, layouts: Any, axis: Any, scalars: Scalars, results: Any, dtype: Any, keepdims: bool, options: Any
) -> Any:
    """A `Call` with its launcher, or None if the inputs must be converted first."""
    if need_conversion(op, [each and each[2] for each in layouts]):
        return None
    request = checked_request(op, layouts, axis, scalars, results, dtype, None, keepdims, options)
    return Call(request, scalars, launch.launcher(request, scalars, layouts))


def _autocast_widens(tensors: Sequence[Any]) -> bool:
    """Autocast runs PyTorch's softmax in float32 on accelerators, and leaves it alone on the CPU."""
    device, is_double = (
        tensors[0].device.type,
        any([each is not None and each.dtype == torch.float64 for each in tensors]),
    )
    return device not in ("cpu", "meta") and not is_double and torch.is_autocast_enabled(device)


def _check_out(out: Any, tensors: Sequence[Any]) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out is a {type(out).__name__}; accepted: a tensor, as the input is one")
    conversions.check_beside(out, "out", tensors[0])
    if wants_gradient([*tensors, out]) or any([private.has_tangent(each) for each in (*tensors, out)]):
        raise RuntimeError("out= does not support automatic differentiation, but an argument requires a derivative")


def _write(request: Request, scalars: Scalars, inputs: Sequence[Any], out: Tensor) -> Tensor:
    beta = scalars.beta
    if not (launch.has_kernels(out) and operators.can_launch([*inputs, out])):
        # The result is kept wide until it is blended, so that it is still rounded only once.
        dtype = request.dtype if beta == 0 or request.dtype == "float64" else "float32"
        (result,) = differentiable(
            request.for_op(request.op, request.results, dtype), scalars._replace(beta=0.0), inputs
        )
        return out.copy_(result + beta * out.to(result.dtype) if beta else result)
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out is an inference tensor, which is read-only outside inference mode")
    launch.by_kernel(request, scalars, [_apart_from(out, each) for each in inputs], out)
    torch.autograd.graph.increment_version(out)
    return out


def _apart_from(out: Tensor, tensor: Any) -> Any:
    """`tensor`, or a copy if writing `out` could change an element of it that is still to be read."""
    if tensor is None or not (tensor.data_ptr() < _end(out) and out.data_ptr() < _end(tensor)):
        return tensor
    own, other = ((each.data_ptr(), each.shape, each.stride(), each.itemsize) for each in (tensor, out))
    return tensor if own == other else tensor.clone()


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
