"""Attention in transformers' models, as a function registered with its `AttentionInterface`.

An attention module looks its function up by the name in `self.config`. Only those modules get a view of the config
with our name in it. The model's own config, which other models may share, still says "sdpa" or "eager", so the masks
are what the stock function expects, and any call can be handed to that.
"""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from halfmax.models import choices
from halfmax.models.attention import against_call, attend, causal_mask
from halfmax.models.mixins import Mixin, mix_in, note_fallback, stock_class, words_in

NAME = "halfmax"
_UNKNOWN = "an unknown variant of attention"
_UNDERSTOOD = frozenset(
    "module query key value attention_mask dropout scaling is_causal position_bias softcap output_attentions".split()  # noqa: SIM905
)


class ConfigView:
    """A config, except that it names our function in place of the implementation that was checked."""

    def __init__(self, config: Any, implementation: str) -> None:
        vars(self).update(stock_config=config, stock_implementation=implementation)

    @property
    def _attn_implementation(self) -> str:
        current = self.stock_config._attn_implementation
        return NAME if current == self.stock_implementation else current

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stock_config, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return ConfigView, (self.stock_config, self.stock_implementation)

    def __deepcopy__(self, memo: Any) -> "ConfigView":
        return ConfigView(copy.deepcopy(self.stock_config, memo), self.stock_implementation)


class Attention(Mixin):
    @staticmethod
    def _methods(cls: Any) -> dict[str, Any]:
        """For each stock implementation, its function and the words in it, which include every argument it reads."""
        functions = {"sdpa": sdpa_attention_forward, "eager": _eager_function(cls)}
        return {"_stock_attention": {name: (each, words_in(each)) for name, each in functions.items() if each}}

    @staticmethod
    def _restore(module: Any) -> None:
        if isinstance(module.config, ConfigView):
            module.config = module.config.stock_config


def attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    implementation = module.config.stock_implementation
    stock, words = module._stock_attention[implementation]
    given = {name: each for name, each in kwargs.items() if each is not None and name in words}
    is_eager = implementation == "eager"
    dropout = given.get("dropout", 0.0) if module.training or not is_eager else 0.0
    # Each eager function has a default scale of its own, and "sdpa" has no cap.
    is_known = "scaling" in given if is_eager else "softcap" not in given
    if args or not is_known or any([name not in _UNDERSTOOD for name in given]):
        reason: str | None = _UNKNOWN
    elif kwargs.get("output_attentions") or (is_eager and _are_weights_read(module)):
        reason = "the call asks for attention weights"
    else:
        reason = against_call(query, key, value, attention_mask, dropout, True, is_eager)
    if reason is None and attention_mask is not None and attention_mask.shape[-1] > key.shape[2]:
        reason = "its mask is longer than its keys"
    if reason is not None:
        note_fallback(module, "attention", reason)
        return stock(module, query, key, value, attention_mask, *args, **kwargs)
    mask, is_causal = _whole_mask(module, query, key, attention_mask, is_eager, given)
    result = attend(query, key, value, mask, is_causal, given.get("scaling"), given.get("softcap"))
    return result.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, attention_forward)


def _whole_mask(module: Any, query: Tensor, key: Tensor, mask: Any, is_eager: bool, given: Any) -> tuple[Any, bool]:
    """The mask with any position bias in it, and whether causality stands in for it."""
    # With "sdpa", no mask can mean a causal one. An eager function adds its mask and does nothing else.
    is_causal = False
    if not is_eager and mask is None and query.shape[2] > 1:
        is_causal = bool(given.get("is_causal", getattr(module, "is_causal", True)))
    if is_eager and mask is not None and not mask.is_floating_point():
        mask = mask.to(query.dtype)
    bias = given.get("position_bias")
    if bias is None:
        return mask, is_causal
    mask = causal_mask(query, key) if is_causal else mask
    if mask is None:
        return bias, False
    return torch.where(mask, bias, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else bias + mask, False


def _are_weights_read(module: Any) -> bool:
    """An eager function returns its weights unasked. Hooks read them: the user's, and those of `output_attentions`."""
    if module.config.stock_config.output_attentions:
        return True
    if not module._forward_hooks:
        return False
    collector = getattr(output_capturing, "_active_collector", None)
    hooks = module._forward_hooks.values()
    if collector is None or any([getattr(each, "__module__", "") != output_capturing.__name__ for each in hooks]):
        return True
    return any(["attentions" in name for name in collector.get() or ()])


def uses_interface(module: Any) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in words_in(stock_class(module).forward) and hasattr(module, "config")


def replace(module: Any, owner: Any) -> str | None:
    """Gives the reason if it leaves the module alone."""
    Attention._restore(module)
    cls, implementation = stock_class(module), module.config._attn_implementation
    if implementation not in ("sdpa", "eager"):
        return f"the model uses {implementation!r}"
    if reason := choices.against_device(module):
        return reason
    methods = [each for each in vars(cls).values() if inspect.isfunction(each) and each.__name__ != "__init__"]
    if any(implementation in words_in(each) for each in (cls.forward, *methods)):
        return f"the module has code of its own for {implementation!r}"
    if implementation == "sdpa" and ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
        return "another function is registered as 'sdpa'"
    if implementation == "eager":
        if "output_attentions" in words_in(cls.forward) or not getattr(owner, "_can_record_outputs", None):
            return "the model may read its eager attention's weights in any call"
        if not _is_standard(module, _eager_function(cls)):
            return _UNKNOWN
    mix_in(module, Attention)
    module.config = ConfigView(module.config, implementation)
    return None


def _eager_function(cls: Any) -> Any:
    forward = inspect.unwrap(cls.forward)
    names = [name for name in words_in(forward) if name.endswith("eager_attention_forward")]
    return forward.__globals__.get(names[0]) if len(names) == 1 else None


def _is_standard(module: Any, eager: Any) -> bool:
    """Whether a model's own eager function is softmax(cap(scale * q.k) + biases) @ v, judged on a random input."""
    if eager is None or not words_in(eager).isdisjoint(("sinks", "config")):
        return False
    groups = getattr(module, "num_key_value_groups", 1)
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    query, key, value = random(2, 2 * groups, 5, 8), random(2, 2, 7, 8), random(2, 2, 7, 8)
    mask, bias = random(2, 1, 5, 7), random(1, 2 * groups, 5, 7)
    options = {name: each for name, each in {"softcap": 3.0, "position_bias": bias}.items() if name in words_in(eager)}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        scores = 0.7 * query @ key.repeat_interleave(groups, 1).mT
        scores = 3.0 * torch.tanh(scores / 3.0) if "softcap" in options else scores
        weights = (scores + mask + options.get("position_bias", 0.0)).softmax(-1)
        expected = (weights @ value.repeat_interleave(groups, 1)).transpose(1, 2)
        try:
            actual = eager(module, query, key, value, mask, scaling=0.7, dropout=0.0, **options)[0]
            return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=0, atol=1e-4)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            return False  # It needs more than the standard inputs.
