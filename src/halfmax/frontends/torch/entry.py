"""A public call on tensors: its checks, and the choice between the kernels, autograd and the formula."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from halfmax.core import arguments
from halfmax.core.old_ops import TANGENTS, WEIGHTED, Request, second_name
from halfmax.frontends.requests import as_asked, checked_request, format_name, with_rank
from halfmax.frontends.torch import card
from halfmax.frontends.torch.autograd import Eager, differentiable, is_differentiated, is_ordinary
from halfmax.frontends.torch.launch import DTYPES, launch
from halfmax.frontends.torch.operator import are_readable, by_formula, has_kernels, is_plain


def apply(
    op: str,
    inputs: tuple[Any, ...],
    axis: Any,
    where: Any,
    dtype: Any,
    out: Any,
    temperature: Any,
    alpha: Any,
    beta: Any,
    keepdims: bool,
) -> Tensor:
    first = inputs[0]
    second: Any = inputs[1] if len(inputs) == 2 else None
    # The usual call skips to checks that are cached.
    is_usual = (
        where is dtype is out is None
        and (type(axis) is int or axis is None)
        and type(temperature) is type(alpha) is type(beta) is float
    )
    if is_usual and is_ordinary(first):
        if len(inputs) == 1 and first.requires_grad and beta == 0 and torch.is_grad_enabled():
            request = _plain_request(op, first.dtype, first.ndim, axis, temperature, alpha)
            return as_asked(request, Eager.apply(first, None, None, request), keepdims)
        if len(inputs) == 1 or (
            op not in WEIGHTED and is_plain(second) and second.dtype in DTYPES and not is_differentiated(first, second)
        ):
            return launch(op, first, second, None, axis, None, None, temperature, alpha, beta, keepdims)
    elif is_usual and len(inputs) == 1 and beta == 0 and is_ordinary(first, True) and not _autocast_widens(first):
        request = _plain_request(op, first.dtype, first.ndim, axis, temperature, alpha)
        return as_asked(request, differentiable(request, first, None, None), keepdims)

    first = float_tensor(first, "x", first, False)
    if len(inputs) == 2:
        second = float_tensor(second, second_name(op), first, op in WEIGHTED)
        if op in WEIGHTED:
            first = first.expand(arguments.weighted_shape(tuple(first.shape), tuple(second.shape)))
    mask = None if where is None else _mask(where, first)
    if dtype is None and out is None and op in TANGENTS and _autocast_widens(first):
        dtype = torch.float32
    request = checked_request(op, first, second, mask, axis, dtype, temperature, alpha)
    beta = arguments.real_number(beta, "beta")
    arguments.check_scalars(1.0, 1.0, beta, out is not None)
    second, mask = with_rank(second, first.ndim), with_rank(mask, first.ndim)
    if out is not None:
        _check_out(out, first, second, None if dtype is None else request.dtype)
        return _write(request, first, second, mask, out, beta)
    return as_asked(request, _evaluate(request, first, second, mask), keepdims)


def _evaluate(request: Request, first: Tensor, second: Tensor | None, mask: Tensor | None) -> Tensor:
    return (differentiable if has_kernels(first) else by_formula)(request, first, second, mask)


@lru_cache(maxsize=256)
def _plain_request(op: str, dtype: Any, ndim: int, axis: Any, temperature: float, alpha: float) -> Request:
    like_the_input = torch.empty((0,) * ndim, dtype=dtype, device="meta")
    return checked_request(op, like_the_input, None, None, axis, None, temperature, alpha)


def _autocast_widens(tensor: Tensor) -> bool:
    """Autocast runs PyTorch's softmax in float32 on accelerators, and leaves it alone on the CPU."""
    device = tensor.device.type
    return device not in ("cpu", "meta") and tensor.dtype.itemsize == 2 and torch.is_autocast_enabled(device)


def float_tensor(values: Any, argument: str, first: Tensor, number_takes_its_format: bool) -> Tensor:
    if number_takes_its_format and isinstance(values, int | float):
        return torch.full((), values, dtype=first.dtype, device=first.device)
    if not isinstance(values, Tensor):
        array = arguments.real_array(values, argument)
        dtype = getattr(torch, format_name(array.dtype, argument)) if array is values else torch.get_default_dtype()
        return torch.tensor(array.astype("float64"), dtype=dtype, device=first.device)
    check_beside(values, argument, first)
    if values.dtype.is_complex:
        raise arguments.not_real(argument, values.dtype)
    return values if values.dtype.is_floating_point else values.to(torch.get_default_dtype())


def _mask(where: Any, first: Tensor) -> Tensor:
    if not isinstance(where, Tensor):
        return torch.tensor(arguments.mask_array(where, tuple(first.shape)).copy(), device=first.device)
    check_beside(where, "where", first)
    if where.dtype != torch.bool:
        raise arguments.not_boolean(where.dtype)
    return where


def check_beside(tensor: Tensor, argument: str, first: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{argument} is a sparse or nested tensor; accepted: a dense one")
    if tensor.device != first.device:
        raise ValueError(f"{argument} is on {tensor.device}; it must be on the input's device, {first.device}")


def _check_out(out: Any, first: Tensor, second: Tensor | None, dtype: str | None) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out is a {type(out).__name__}; accepted: a tensor, as the input is one")
    check_beside(out, "out", first)
    arguments.check_out(tuple(out.shape), format_name(out.dtype, "the format of out"), tuple(first.shape), dtype)
    if is_differentiated(first, second) or is_differentiated(out, None):
        raise RuntimeError("out= does not support automatic differentiation, but an argument requires a derivative")


def _write(request: Request, first: Tensor, second: Any, mask: Any, out: Tensor, beta: float) -> Tensor:
    op, axes, temperature, alpha, _ = request
    if not are_readable((first, second, mask, out)):
        dtype = format_name(out.dtype if beta == 0 or out.dtype == torch.float64 else torch.float32, "out")
        result = _evaluate(Request(op, axes, temperature, alpha, dtype), first, second, mask)
        return out.copy_(result + beta * out.to(result.dtype) if beta else result)
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out is an inference tensor, which is read-only outside inference mode")
    first, second, mask = (_apart_from(out, each) for each in (first, second, mask))
    if first.is_cpu:
        launch(op, first, second, mask, axes, None, out, temperature, alpha, beta, True)
    else:
        arguments.check_own_memory(out.shape, tuple([each * out.itemsize for each in out.stride()]), out.itemsize)
        card.run_rows(request, first, second, mask, out, beta)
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
