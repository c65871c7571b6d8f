"""Turning what users pass into tensors on the first input's device."""

from typing import Any

import torch
from torch import Tensor

from halfmax.core import arguments, loss_arguments
from halfmax.core.arguments import FORMAT_NAMES, format_name
from halfmax.frontends.torch.launch import FRAMEWORK

__all__ = ["FRAMEWORK"]

_DTYPES = frozenset(getattr(torch, name) for name in FORMAT_NAMES)


def as_floats(values: Any, argument: str, first: Any) -> Tensor:
    # Lists, plain numbers and integer tensors get PyTorch's default dtype, or float64 if `first` is float64.
    if not isinstance(values, Tensor):
        array = arguments.real_array(values, argument)
        dtype = getattr(torch, format_name(array.dtype, argument)) if array is values else _default_dtype(first)
        return torch.tensor(array.astype("float64"), dtype=dtype, device=first.device)
    check_beside(values, argument, first)
    if values.dtype in _DTYPES:
        return values
    if values.dtype.is_complex:
        raise arguments.not_real(argument, values.dtype)
    tensor = values if values.dtype.is_floating_point else values.to(_default_dtype(first))
    format_name(tensor.dtype, f"the format of {argument}")
    return tensor


def as_mask(values: Any, first: Tensor) -> Tensor:
    if not isinstance(values, Tensor):
        return torch.tensor(arguments.boolean_array(values).copy(), device=first.device)
    check_beside(values, "where", first)
    if values.dtype != torch.bool:
        raise arguments.not_boolean(values.dtype)
    return values


def as_index(values: Any, argument: str, logits: Tensor, axis: int, ignore_index: int) -> Tensor:
    if not isinstance(values, Tensor):
        values = torch.tensor(loss_arguments.index_array(values, argument).copy(), device=logits.device)
    check_beside(values, argument, logits)
    if values.dtype.is_floating_point or values.dtype.is_complex or values.dtype == torch.bool:
        raise loss_arguments.not_indices(argument, values.dtype)
    loss_arguments.check_index_shape(argument, tuple(values.shape), tuple(logits.shape), axis)
    if values.dtype == torch.uint64:
        signed = values.long()
        return torch.where(signed < 0, loss_arguments.LARGEST_INDEX, signed)
    return values if values.dtype in (torch.int64, torch.int32) else values.long()


def number(value: float, dtype: Any, first: Tensor) -> Tensor:
    return torch.full((), value, dtype=dtype, device=first.device)


def _default_dtype(first: Any) -> Any:
    return torch.float64 if first is not None and first.dtype == torch.float64 else torch.get_default_dtype()


def check_beside(tensor: Tensor, argument: str, first: Any) -> None:
    if type(tensor) is not Tensor:
        arguments.refuse_masked_array(tensor, argument)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{argument} is a sparse or nested tensor; accepted: a dense one")
    if first is not None and tensor.device != first.device:
        raise ValueError(f"{argument} is on {tensor.device}; it must be on the input's device, {first.device}")
