"""One registered operator for all the ops, so that compilers, tracers and `vmap` can see through a call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfmax.core.layouts import innermost_first
from halfmax.core.old_ops import Request
from halfmax.frontends import formulas
from halfmax.frontends.requests import batched
from halfmax.frontends.torch import card
from halfmax.frontends.torch.launch import launch

FRAMEWORK = formulas.Framework(
    xp=torch,
    cast=lambda values, dtype: values.to(dtype),
    # To PyTorch, no axes means all of them.
    sum=lambda values, axes: values.sum(axes, keepdim=True) if axes else values,
    peak=lambda values, axes: values.detach().amax(axes, keepdim=True) if axes else values.detach(),
    count_to=lambda count, beside: torch.arange(count, device=beside.device),
)

LIBRARY = torch.library.Library("halfmax", "DEF")
LIBRARY.define(
    "rows(Tensor first, Tensor? second, Tensor? mask, str op, int[] axes, float temperature, float alpha, str dtype)"
    " -> Tensor"
)
ROWS = torch.ops.halfmax.rows.default
KERNEL_KEYS = ("CPU", "CUDA")
"""To PyTorch, a ROCm card is a CUDA device."""

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_compiling, _is_transformed = torch.compiler.is_compiling, torch._C._are_functorch_transforms_active
_dispatch_modes, _is_tracing, _has_storage = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_tracing,
    torch._C._has_storage,
)


def is_eager() -> bool:
    """Whether nothing is watching the operators that run."""
    return not (_is_compiling() or _is_transformed() or _dispatch_modes() or _is_tracing())


def is_plain(tensor: Any, on_card: bool = False) -> bool:
    """Whether a CPU kernel, or else a card's, can read this tensor through its pointer and strides."""
    return (
        type(tensor) in _PLAIN_TYPES
        and (card.is_on_card(tensor) if on_card else tensor.is_cpu)
        and _has_storage(tensor)
        and not (tensor.is_neg() or tensor._is_zerotensor() or tensor.is_nested)
    )


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or card.is_on_card(tensor)


def are_readable(tensors: Sequence[Any]) -> bool:
    """Whether a kernel can run on them now, with no operator. All but the first may be None."""
    on_card = not tensors[0].is_cpu
    return is_eager() and all([each is None or is_plain(each, on_card) for each in tensors])


def any_on_card(tensors: Sequence[Any]) -> bool:
    """An operator that is called on its own may be given tensors of both kinds, which no CPU kernel must see."""
    return any([each is not None and each.is_cuda for each in tensors])


def compute(request: Request, first: Tensor, second: Tensor | None, mask: Tensor | None) -> Tensor:
    """An op's value, with no derivative."""
    if is_eager() and is_plain(first) and (second is None or is_plain(second)) and (mask is None or is_plain(mask)):
        return _on_cpu(first, second, mask, *request)
    if are_readable((first, second, mask)):
        return _on_card(first, second, mask, *request)
    return ROWS(first, second, mask, request.op, list(request.axes), request.temperature, request.alpha, request.dtype)


def by_formula(request: Request, first: Tensor, second: Tensor | None, mask: Tensor | None) -> Tensor:
    return formulas.evaluate(FRAMEWORK, request, first, second, mask)


def as_request(op: str, axes: Any, temperature: float, alpha: float, dtype: str) -> Request:
    return Request(op, tuple(axes), temperature, alpha, dtype)


def _on_cpu(first: Tensor, second: Tensor | None, mask: Tensor | None, *options: Any) -> Tensor:
    op, axes, temperature, alpha, dtype = options
    return launch(op, first, second, mask, tuple(axes), getattr(torch, dtype), None, temperature, alpha, 0.0, True)


def _on_card(first: Tensor, second: Tensor | None, mask: Tensor | None, *options: Any) -> Tensor:
    return card.run_rows(as_request(*options), first, second, mask, _new_result(first, second, mask, *options), 0.0)


def _new_result(first: Tensor, second: Tensor | None, mask: Tensor | None, *options: Any) -> Tensor:
    request = as_request(*options)
    strides = first.stride() if first.numel() else [1] * first.ndim
    return empty_in_order(request.result_shape(tuple(first.shape)), strides, request.dtype, first.device)


def empty_in_order(shape: Any, strides: Any, dtype: str, device: Any) -> Tensor:
    """A dense tensor whose axes lie in memory in the order of these strides."""
    order = list(reversed(innermost_first(strides)))
    return torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device=device)


def _vmap(info: Any, dims: Any, first: Tensor, second: Any, mask: Any, *options: Any) -> tuple[Tensor, int]:
    tensors = [batch_first(each, dim, info.batch_size) for each, dim in zip((first, second, mask), dims, strict=False)]
    return compute(batched(as_request(*options)), *tensors), 0


def batch_first(tensor: Any, dim: int | None, size: int) -> Any:
    if tensor is None or dim is not None:
        return tensor if tensor is None else tensor.movedim(dim, 0)
    return tensor.expand(size, *tensor.shape)


for _key in KERNEL_KEYS:
    LIBRARY.impl("rows", lambda *given: (_on_card if any_on_card(given[:3]) else _on_cpu)(*given), _key)
torch.library.register_fake(ROWS, _new_result, lib=LIBRARY)
torch.library.register_vmap(ROWS, _vmap, lib=LIBRARY)
