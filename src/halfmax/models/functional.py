"""Modules that call `F.scaled_dot_product_attention` or `F.linear` themselves, as `nn.MultiheadAttention` does.

While such a module runs on 16-bit input, a function mode sends those calls to the kernels. A mode adds a few
microseconds to every other call, which is why it is not put around the whole model. `torch.compile`
cannot trace some functions under a mode, so there these modules run as they are.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfmax.models import choices, layers
from halfmax.models.attention import against_call, attend
from halfmax.models.mixins import Decisions, Mixin, mix_in, note_fallback, stock_class, words_in
from halfmax.ops.linear import linear

_redispatch = getattr(torch.overrides, "redispatch_function", None)
_GROUPED_MM = getattr(torch, "_grouped_mm", None)  # What `F.grouped_mm` calls.


class _Redirect(TorchFunctionMode):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if function is nn.functional.scaled_dot_product_attention:
            result = _try_attention(self.module, *args, **kwargs)
        elif function is nn.functional.linear and len(args) >= 2 and "out" not in kwargs:
            result = layers.try_linear(self.module, args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"))
        elif function is _GROUPED_MM and len(args) == 2:
            result = _try_grouped(args[0], args[1], **kwargs)
        elif function is nn.functional.multi_head_attention_forward and _redispatch is not None:
            with self:  # It is written in Python, and makes both calls.
                return _redispatch(function, types, args, kwargs)
        return function(*args, **kwargs) if result is None else result


def _try_attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    reason = against_call(query, key, value, attn_mask, dropout_p, enable_gqa)
    if reason or (is_causal and attn_mask is not None):
        note_fallback(module, "attention", reason or "the call is both masked and causal")
        return None
    result = attend(query, key, value, attn_mask, is_causal, scale)
    if query.is_contiguous() or result.shape != query.shape:
        return result
    # PyTorch's result has the query's memory order, on which a `view` that follows may rely.
    return torch.empty_like(query, dtype=result.dtype).copy_(result)


def _try_grouped(x: Any, weights: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """A mixture's experts: the rows of x up to `offs[i]`, from the previous offset, times `weights[i]`."""
    if choices.against_cpu_kernel(x, weights) or offs is None or bias is not None or out_dtype is not None:
        return None
    ends = offs.tolist()
    if (x.ndim, weights.ndim, x.dtype) != (2, 3, weights.dtype) or len(ends) != len(weights) or ends[-1:] != [len(x)]:
        return None
    groups = zip(x.tensor_split(ends[:-1]), weights.mT.unbind(), strict=True)
    results = [linear(rows, weight) for rows, weight in groups if len(rows)]
    return torch.cat(results) if results else None


class Functional(Mixin):
    @staticmethod
    def _methods(cls: Any) -> dict[str, Any]:
        @functools.wraps(cls.forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not _gains(self, [*args, *kwargs.values()]):
                return cls.forward(self, *args, **kwargs)
            with _Redirect(self):
                return cls.forward(self, *args, **kwargs)

        return {"forward": forward}


def _gains(module: Any, arguments: list[Any]) -> bool:
    """Judged by the first input, or by the parameters if that holds no floats."""
    first = arguments[0] if arguments else None
    if not (isinstance(first, Tensor) and first.is_floating_point()):
        first = next(module.parameters(), None)
    if first is None:
        return False
    reason = choices.against_cpu_kernel(first) or choices.against_format(choices.autocast_format(first))
    if reason is not None:
        note_fallback(module, _parts(module)[0], reason)
    return reason is None


def _parts(module: Any) -> list[str]:
    # An encoder layer has a fused path that would bypass its modules. Under a mode it does not take that.
    if isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer):
        return ["attention"]
    words = words_in(stock_class(module).forward)
    parts = ["attention"] if "scaled_dot_product_attention" in words else []
    if "linear" in words and not words.isdisjoint(("F", "functional")) and not hasattr(module, "linear"):
        parts.append("linear")
    return parts


def replace(module: Any) -> Decisions:
    if parts := _parts(module):
        reason = layers.OWN_FORWARD if "forward" in vars(module) else choices.against_device(module)
        if isinstance(module, nn.MultiheadAttention) and _redispatch is None:
            reason = "this version of PyTorch cannot redirect the calls in MultiheadAttention"
        if reason is None:
            mix_in(module, Functional)
        if not isinstance(module, nn.TransformerEncoderLayer):
            yield from ((part, reason) for part in parts)
    if "attention" not in parts and "attention" in type(module).__name__.lower() and _has_softmax(module):
        yield "attention", "an unknown variant, which the module computes step by step"


def _has_softmax(module: Any) -> bool:
    methods = [each for each in vars(stock_class(module)).values() if inspect.isfunction(each)]
    return any("softmax" in word.lower() for each in methods for word in words_in(each))
