"""PyTorch's side of the ops that multiply matrices."""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfmax.backends.cpu.targets import formats_with_matrix_instructions
from halfmax.core.arguments import Shape
from halfmax.core.matrices import Matrices, map_rows
from halfmax.frontends.torch import private

MIN_NATIVE_ROWS, MIN_NATIVE_WEIGHTS = 17, 1 << 14
"""With fewer rows, reading the weights takes the time, and matrix instructions save none of it."""


def matmul(a: Tensor, b: Tensor, dtype: Any = None) -> Tensor:
    device, dtype = a.device.type, dtype or a.dtype
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if is_autocast else contextlib.nullcontext():
        if _suits_tensor_cores(a, b, dtype):
            product = torch.mm(a.flatten(0, -2), b.flatten(0, -2), out_dtype=dtype)
            return product.unflatten(0, a.shape[:-1])
        return a.to(dtype) @ b.to(dtype)


def _suits_tensor_cores(a: Tensor, b: Tensor, dtype: Any) -> bool:
    """Whether to use `mm` on 16-bit inputs with a float32 result, which always sums in float32 but has no autograd."""
    return (
        a.is_cuda
        and a.dtype == b.dtype
        and (a.itemsize, dtype) == (2, torch.float32)
        and b.shape[:-2].numel() == 1
        and torch.cuda.get_device_capability(a.device) >= (8, 0)
        and private.is_eager()
        and not (torch.is_grad_enabled() or private.is_in_forward_mode())
    )


@private.constant_to_the_compiler
def _native_formats() -> tuple[str, ...]:
    return formats_with_matrix_instructions()


def _native_linear(x: Tensor, weight: Any, bias: Any) -> Tensor | None:
    """oneDNN sums 16-bit products and the bias in float32. Anything unusual is left to the op, which checks it."""
    formats = _native_formats()
    if not formats or torch.compiler.is_exporting() or x.numel() < MIN_NATIVE_ROWS * x.shape[-1]:
        return None
    given = [x, weight] if bias is None else [x, weight, bias]
    is_usual = (
        str(x.dtype).removeprefix("torch.") in formats
        and all([isinstance(each, Tensor) and each.is_cpu and each.dtype == x.dtype for each in given])
        and weight.shape[1:] == x.shape[-1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and x.is_contiguous()  # Otherwise PyTorch rounds the product before it adds the bias.
        and weight.numel() >= MIN_NATIVE_WEIGHTS
        and not (private.are_transforms_active() or torch.is_autocast_enabled("cpu"))
    )
    return torch.nn.functional.linear(x, weight, bias) if is_usual and torch.backends.mkldnn.enabled else None


def _zeros(shape: Shape, like: Tensor) -> Tensor:
    return like.new_zeros(shape)


MATRICES = Matrices(_native_linear, _zeros, partial(map_rows, torch, _zeros))
