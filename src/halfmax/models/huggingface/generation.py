"""`generate`: drawing tokens with `hm.sample`, and the loop's cache.

transformers' own loop still runs. Its filters are replaced by one logits processor, which draws the token and leaves
no other, and the loop is told to take the best.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessor, LogitsProcessorList
from transformers.generation import logits_process

from halfmax.models import choices
from halfmax.models.huggingface.cache import appending_in_place
from halfmax.models.mixins import Decisions, Mixin, mix_in, note_fallback, stock_class
from halfmax.ops.sampling import sample

# In the order in which both transformers and `sample` apply them.
_FILTERS = {
    "temperature": logits_process.TemperatureLogitsWarper,
    "top_k": logits_process.TopKLogitsWarper,
    "top_p": logits_process.TopPLogitsWarper,
    "min_p": logits_process.MinPLogitsWarper,
}


class Draw(LogitsProcessor):
    """Scores of 0 for one token a row, drawn as transformers' filters and softmax would, and -inf for the others."""

    def __init__(self, **settings: Any) -> None:
        self.settings = settings

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = sample(scores, keep_ties=True, **self.settings)
        return torch.full_like(scores, -math.inf).scatter_(-1, tokens[:, None], 0.0)


def with_draw(processors: list[Any]) -> LogitsProcessorList:
    """The processors, with a `Draw` in place of the filters at their end."""
    kept, settings = list(processors), {}
    for name, cls in reversed(_FILTERS.items()):
        last = kept[-1] if kept else None
        is_plain = getattr(last, "min_tokens_to_keep", 1) == 1 and getattr(last, "filter_value", -math.inf) == -math.inf
        if type(last) is cls and is_plain:
            settings[name] = getattr(kept.pop(), name)
    if settings.get("top_p") == 0:  # It keeps one token.
        settings["top_p"] = math.ulp(1.0)
    return LogitsProcessorList([*kept, Draw(**settings)])


def _against_drawing(processors: list[Any], config: Any, input_ids: Tensor) -> str | None:
    if config.output_scores and config.return_dict_in_generate:
        return "the call asks for scores"
    for each in processors:
        if type(each).__module__ != logits_process.__name__:
            return f"the call has a custom logits processor, {type(each).__name__}"
    return None if input_ids.is_cpu else choices.OTHER_DEVICE


class Generating(Mixin):
    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if generation_config.do_sample:
            if reason := _against_drawing(logits_processor, generation_config, input_ids):
                note_fallback(self, "sampling", reason)
            else:
                logits_processor, generation_config = with_draw(logits_processor), copy.copy(generation_config)
                generation_config.do_sample = False
        cache = kwargs.get("cache", kwargs.get("past_key_values")) if input_ids.is_cpu else None
        is_seen = generation_config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        with appending_in_place(cache, is_seen):
            return GenerationMixin._sample(
                self, input_ids, logits_processor, stopping_criteria, generation_config, *args, **kwargs
            )


def replace(model: Any) -> Decisions:
    if not isinstance(model, GenerationMixin):
        return
    stock_loop = getattr(GenerationMixin, "_sample", None)
    if stock_loop is None or stock_class(model)._sample is not stock_loop:
        reason: str | None = "the model has a decoding loop of its own"
    else:
        reason = choices.against_device(model)
    if reason is None:
        mix_in(model, Generating)
    yield "sampling", reason
    yield "cache", reason
