"""`F.scaled_dot_product_attention` in terms of `hm.attention`."""

from typing import Any

import torch
from torch import Tensor

from halfmax.frontends.torch.autograd import wants_gradient
from halfmax.models import choices
from halfmax.ops.attention import attention


def against_call(
    query: Any, key: Any, value: Any, mask: Any, dropout: float, shares_keys: bool, is_eager: bool = False
) -> str | None:
    """Why the stock code should run this call, or None."""
    if dropout:
        return "the call has dropout"
    if reason := choices.against_cpu_kernel(query, key, value, mask):
        return reason
    dtype = choices.autocast_format(query)
    if not _has_usual_shapes(query, key, value, shares_keys):
        return "its shapes are unusual"
    if choices.autocast_format(key) != dtype or choices.autocast_format(value) != dtype:
        return "its inputs differ in format"
    return choices.against_attention(dtype, query, key, wants_gradient((query, key, value)), is_eager)


def _has_usual_shapes(query: Tensor, key: Tensor, value: Tensor, shares_keys: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) >= 3 and q[:-3] == k[:-3] and k[:-1] == v[:-1] and q[-1] == k[-1] and k[-3] > 0):
        return False
    return q[-3] == k[-3] or (shares_keys and q[-3] % k[-3] == 0)


def causal_mask(query: Tensor, key: Tensor) -> Tensor:
    """PyTorch's `is_causal` aligns the first query with the first key, and `hm.attention` the last with the last."""
    return torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=key.device).tril()


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, scale: Any, softcap: Any = None
) -> Tensor:
    """A call has a mask or is causal, but not both."""
    queries, dtype = query.shape[-2], choices.autocast_format(query)
    if is_causal and key.shape[-2] < queries:
        mask, is_causal = causal_mask(query, key), False
    elif is_causal:  # No query sees the later keys.
        key, value = key[..., :queries, :], value[..., :queries, :]
    if not query.dtype == key.dtype == value.dtype == dtype:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    where, bias = (mask, None) if mask is None or mask.dtype == torch.bool else (None, mask)
    return attention(query, key, value, where=where, bias=bias, causal=is_causal, scale=scale, softcap=softcap)
