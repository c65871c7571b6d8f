"""The causal language-model loss, fused with the output layer.

A model computes `logits = self.lm_head(hidden)`, may scale or cap them, and calls `self.loss_function(logits, labels)`.
In a training call with labels, the output layer gives deferred logits, and the loss works from what they were to be
made of.
"""

import functools
import inspect
import math
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from halfmax.frontends.torch import private
from halfmax.models import choices, layers
from halfmax.models.huggingface import deferred
from halfmax.models.huggingface.deferred import DeferredLogits, Layer, Recipe
from halfmax.models.mixins import Decisions, Mixin, mix_in, note_fallback, stock_class, words_in
from halfmax.ops.cross_entropy import cross_entropy
from halfmax.ops.linear import linear
from halfmax.ops.linear_losses import linear_cross_entropy, linear_log_prob


class _Call(threading.local):
    """The call with labels that this thread is in."""

    head: Any = None
    layer: Layer | None = None


_call = _Call()


class CausalModel(Mixin):
    @staticmethod
    def _methods(cls: Any) -> dict[str, Any]:
        place = list(inspect.signature(cls.forward).parameters).index("labels") - 1

        @functools.wraps(cls.forward)  # Trainer and `generate` read the signature.
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            labels = args[place] if place < len(args) else kwargs.get("labels")
            if labels is None or not _can_defer(self):
                return cls.forward(self, *args, **kwargs)
            _call.head = self.get_output_embeddings()
            try:
                return cls.forward(self, *args, **kwargs)
            finally:
                if _call.layer is not None:
                    _call.layer.is_in_model = False
                _call.head = _call.layer = None

        return {"forward": forward}

    @staticmethod
    def _restore(module: Any) -> None:
        if vars(module).get("_loss_function") is causal_lm_loss:
            del module._loss_function


def _can_defer(model: Any) -> bool:
    """Without gradients, a call is an evaluation, which usually reads its logits. A compiled graph must return them."""
    if not (torch.is_grad_enabled() and private.is_eager()) or private.is_in_forward_mode():
        return False
    if not isinstance(model.get_output_embeddings(), OutputLayer) or model.loss_function is not causal_lm_loss:
        note_fallback(model, "loss", "the output layer or the loss function has been replaced")
        return False
    return True


class OutputLayer(Mixin):
    @staticmethod
    def _methods(cls: Any) -> dict[str, Any]:
        def forward(self: Any, input: Tensor) -> Tensor:
            if torch.compiler.is_compiling() or _call.head is not self:
                return layers.Linear.forward(self, input)
            _call.head, weight, bias = None, self.weight, self.bias
            if reason := _against_fusing(input, weight, bias):
                note_fallback(self, "loss", reason)
                return layers.Linear.forward(self, input)
            dtype = choices.autocast_format(weight)
            _call.layer = Layer(input, weight, bias)
            return deferred.defer(Recipe(functools.partial(_project, dtype), dtype), _call.layer)

        return {"forward": forward}


def _against_fusing(hidden: Tensor, weight: Tensor, bias: Any) -> str | None:
    if reason := choices.against_tensors(hidden, weight, bias):
        return reason
    dtype, rows = choices.autocast_format(weight), math.prod(hidden.shape[:-1])
    if not (hidden.is_cpu or hidden.is_cuda) or choices.autocast_format(hidden) != dtype or dtype == torch.float64:
        return "this device or format gains nothing"
    if hidden.is_cpu and dtype in choices.NATIVE_FORMATS:
        return choices.against_format(dtype)
    # The stock loss holds about seven times the 16-bit logits' size.
    if weight.requires_grad and 8 * rows < weight.shape[1]:
        return "so few tokens' logits take less memory than a copy of the output layer"
    return None


def _project(dtype: Any, hidden: Tensor, weight: Tensor, bias: Any) -> Tensor:
    if hidden.is_cpu and dtype != torch.float32:
        return linear(hidden, weight, bias, dtype=dtype)
    return nn.functional.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, with no float32 copy of the logits, and no logits if they are deferred."""
    layer = logits.layer if type(logits) is DeferredLogits else None
    if type(logits) is DeferredLogits and layer is None:
        logits = logits.tensor
    is_usual = logits.shape[-1] == vocab_size and logits.dtype != torch.float64 and (logits.is_cpu or logits.is_cuda)
    if not is_usual or (layer is None and choices.against_tensors(logits)):
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    target = shift_labels.reshape(-1).to(logits.device)
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "reduction": "mean" if num_items_in_batch is None else "sum",
    }

    def unfused(values: Tensor) -> Tensor:
        return cross_entropy(values.reshape(-1, vocab_size), target, **options)

    loss = None if layer is None else _fused(logits.recipe, layer, target, options)
    loss = unfused(logits) if loss is None else _Reroute.apply(loss, logits.tensor, logits.recipe, layer, unfused)
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch)


def _fused(recipe: Recipe, layer: Layer, target: Tensor, options: dict[str, Any]) -> Tensor | None:
    """None if the steps after the output layer are neither a scaling nor a soft cap."""
    factors = [1.0]  # The product before each tanh, and after the last.
    for function, arguments in recipe.steps:
        if function in deferred.TANH:
            factors.append(1.0)
        elif arguments and arguments[0] <= 0:
            return None
        elif arguments:
            factors[-1] *= arguments[0] if function in deferred.MULTIPLY else 1 / arguments[0]
    hidden, weight, bias = layer.inputs
    hidden = hidden.reshape(-1, hidden.shape[-1])
    if factors == [1.0] or (len(factors) == 2 and math.isclose(factors[0] * factors[1], 1, rel_tol=1e-12)):
        softcap = factors[1] if len(factors) == 2 else None
        return linear_cross_entropy(hidden, weight, target, linear_bias=bias, softcap=softcap, **options)
    if len(factors) > 1:
        return None
    ignored = options["ignore_index"]
    log_probs = linear_log_prob(
        hidden, weight, target, linear_bias=bias, temperature=1 / factors[0], ignore_index=ignored
    )
    return -log_probs.sum() / (1 if options["reduction"] == "sum" else (target != ignored).sum())


class _Reroute(torch.autograd.Function):
    """The fused loss, whose gradient goes through the logits after all if the program has asked to see it there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, placeholder: Tensor, recipe: Recipe, layer: Layer, unfused: Any) -> Tensor:
        ctx.save_for_backward(*layer.inputs)
        ctx.recipe, ctx.unfused = recipe, unfused
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        if not ctx.recipe.is_watched:
            return upstream, None, None, None, None
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            values = ctx.recipe.compute(ctx.saved_tensors)
            loss = ctx.unfused(values)
        return None, *torch.autograd.grad(loss, values, upstream, create_graph=is_differentiated), None, None, None


def replace(model: Any) -> Decisions:
    forward = stock_class(model).forward
    if not {"labels", "loss_function"} <= words_in(forward) or not model.can_generate():
        if "labels" in words_in(forward):
            yield "loss", "it is not transformers' causal language-model loss"
        return
    by_type = LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    if vars(model).get("_loss_function", by_type) not in (ForCausalLMLoss, causal_lm_loss):
        yield "loss", "it is not transformers' causal language-model loss"
        return
    if "forward" in vars(model) or "labels" not in inspect.signature(forward).parameters:
        yield "loss", layers.OWN_FORWARD
        return
    mix_in(model, CausalModel)
    model.loss_function = causal_lm_loss
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear) and layers.has_forward_of(head, nn.Linear) and not is_parametrized(head):
        mix_in(head, OutputLayer)
        yield "loss", None
    else:
        yield "loss", "the output layer is not a plain linear layer, so the loss is not fused with it"
