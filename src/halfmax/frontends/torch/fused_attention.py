"""PyTorch's own fused attention: the vendor's kernels on a GPU, and the float32 backward pass on the CPU.

Both multiply a hidden key or value by 0, so a NaN there reaches their results. Each function here gives None if it
cannot express the call or if that may have happened, and the caller then computes in blocks.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfmax.core.formulas import Rows
from halfmax.core.scalars import Scalars
from halfmax.frontends.torch import private

MAX_LOGSUMEXP = 2.0**10


def by_vendor(inputs: Sequence[Any], scalars: Scalars, options: tuple[int, ...]) -> Tensor | None:
    """`scaled_dot_product_attention`, with its own derivatives. An invalid call is left to the op's checks."""
    (query, key, value, where, bias), (causal, window, scales_by_size) = inputs, options
    if scalars.softcap or scalars.scale <= 0 or not _are_plain_heads(inputs):
        return None
    is_causal = _is_causal(query, key, causal, window)
    is_masked, can_look = where is not None or bias is not None, _can_read_values(query)
    if is_causal is None or (is_masked and (is_causal or not can_look)):
        return None
    if private.is_in_forward_mode() or private.are_transforms_active():
        return None
    mask, is_grouped = _additive_mask(where, bias, query.dtype), query.shape[1] != key.shape[1]
    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.shape[2])
    if not has_fused_kernel(query, key, value, mask, is_causal, is_grouped):
        return None
    scale = None if scales_by_size else scalars.scale
    with torch.autocast(query.device.type, enabled=False):
        y = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
        )
    return None if (is_masked or is_causal) and can_look and not y.isfinite().all() else y


def has_fused_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, is_grouped: bool) -> bool:
    """Whether PyTorch can use flash or memory-efficient attention. Otherwise it forms the whole score matrix."""
    cuda = torch.backends.cuda
    call = cuda.SDPAParams(query, key, value, mask, 0.0, is_causal, is_grouped)
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def fused_gradients(
    rows: Rows, scale: float, query: Tensor, key: Tensor, value: Tensor, where: Any, bias: Any, **saved: Tensor
) -> dict[str, Tensor] | None:
    request, dy = rows.request, saved["dy"]
    is_causal = _is_causal(query, key, request.option("causal"), request.option("window"))
    if private.attention_backward is None or not query.is_cpu or is_causal is None or rows.uses("softcap"):
        return None
    if "dbias" in request.results or query.shape[-1] != value.shape[-1] or query.ndim > 4 or scale <= 0:
        return None
    if not (query.numel() and key.numel() and dy.numel()):
        return None
    # PyTorch recomputes p = exp(score - logsumexp). If a row's maximum is huge, max + log(sum) has lost log(sum).
    if not saved["logsumexp"].abs().max() < MAX_LOGSUMEXP:
        return None

    def prepared(tensor: Tensor) -> Tensor:
        tensor = tensor.to(rows.dtype)
        tensor = tensor if tensor.stride(-1) == 1 else tensor.contiguous()
        return tensor.expand(dy.shape[0] if dy.ndim == 4 else 1, *tensor.shape[-3:])

    mask = _additive_mask(where, bias, rows.dtype)
    if mask is not None:
        mask = prepared(mask.expand(*mask.shape[:-1], key.shape[-2]))
    with torch.autocast("cpu", enabled=False):
        gradients = private.attention_backward(
            *map(prepared, (dy, query, key, value, saved["unrounded"])),
            prepared(saved["logsumexp"])[..., 0],
            0.0,
            is_causal,
            attn_mask=mask,
            scale=scale,
        )
    if not all(math.isfinite(each.sum()) for each in gradients):
        return None
    gradients = [each if query.ndim == 4 else each[0] for each in gradients]
    return dict(zip(("dquery", "dkey", "dvalue"), gradients, strict=True))


def _can_read_values(tensor: Tensor) -> bool:
    return private.is_eager() and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_causal(query: Tensor, key: Tensor, causal: int, window: int) -> bool | None:
    """PyTorch's `is_causal`, which aligns the first query with the first key, or None if neither value will do."""
    queries, keys = query.shape[-2], key.shape[-2]
    if window and window < keys:
        return None
    return False if not causal or queries == 1 else True if queries == keys else None


def _additive_mask(where: Any, bias: Any, dtype: Any) -> Any:
    if where is None:
        return None if bias is None else bias.to(dtype)
    return torch.where(where, where.new_zeros((), dtype=dtype) if bias is None else bias.to(dtype), -math.inf)


def _are_plain_heads(inputs: Sequence[Any]) -> bool:
    """Whether they are dense tensors on one device and of one format, with no batch axis to add or broadcast."""
    query, key, value, where, bias = inputs
    for each in inputs:
        if each is not None and not (isinstance(each, Tensor) and each.device == query.device and not each.is_nested):
            return False
    if any([each is not None and each.ndim > 4 for each in inputs]):
        return False
    if not (query.ndim == key.ndim == value.ndim == 4 and query.dtype == key.dtype == value.dtype):
        return False
    if key.shape[:3] != value.shape[:3] or (key.shape[0], key.shape[3]) != (query.shape[0], query.shape[3]):
        return False
    if not (query.numel() and value.numel()) or query.shape[1] % key.shape[1]:
        return False
    scores = (*query.shape[:3], key.shape[2])
    for mask, dtype in ((where, torch.bool), (bias, query.dtype)):
        sizes = [] if mask is None else zip(mask.shape, scores[4 - mask.ndim :], strict=True)
        if (mask is not None and mask.dtype != dtype) or any([size != 1 and size != full for size, full in sizes]):
            return False
    return True
