"""`F.scaled_dot_product_attention` in terms of `hm.attention`."""

from typing import Any

import torch
from torch import Tensor

from halfmax.frontends.torch.autograd import wants_gradient
from halfmax.models import choices
from halfmax.models.mixins import note_fallback
from halfmax.ops.attention import attention

DROPOUT = "the call has dropout"
WEIGHTS = "the call asks for attention weights"


def try_attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
    is_eager: bool = False,
) -> Tensor | None:
    """`F.scaled_dot_product_attention` by the kernel, or None if the stock code should run."""
    reason = DROPOUT if dropout_p else choices.against_cpu_kernel(query, key, value, attn_mask)
    if reason is None:
        dtype = choices.autocast_format(query)
        is_usual = _has_usual_shapes(query, key, value, enable_gqa) and not (is_causal and attn_mask is not None)
        if not is_usual or (is_causal and key.shape[-2] < query.shape[-2]):
            reason = "its shapes or masks are unusual"
        elif choices.autocast_format(key) != dtype or choices.autocast_format(value) != dtype:
            reason = "its inputs differ in format"
        else:
            reason = choices.against_attention(dtype, query, key, wants_gradient((query, key, value)), is_eager)
    if reason is not None:
        note_fallback(module, "attention", reason)
        return None
    if is_causal:  # PyTorch aligns the first query with the first key, so no query sees the keys past these.
        key, value = key[..., : query.shape[-2], :], value[..., : query.shape[-2], :]
    if not query.dtype == key.dtype == value.dtype == dtype:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    where, bias = (attn_mask, None) if attn_mask is None or attn_mask.dtype == torch.bool else (None, attn_mask)
    return attention(query, key, value, where=where, bias=bias, causal=is_causal, scale=scale, softcap=softcap)


def _has_usual_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) >= 3 and q[:-3] == k[:-3] and k[:-1] == v[:-1] and q[-1] == k[-1] and k[-3] > 0):
        return False
    return q[-3] == k[-3] or (enable_gqa and q[-3] % k[-3] == 0)
