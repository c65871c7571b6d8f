"""Logits that are formed only if something reads them.

A `DeferredLogits` stands for an ordinary tensor, which has the logits' shape, format and place in the autograd graph,
and at first one element of memory. Every function gets that tensor in its place, filled in if it needs values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

Step = tuple[Callable[..., Tensor], tuple[Any, ...]]
"""A function of the logits, and its further arguments."""

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad_fn", "is_cpu", "is_cuda")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_WATCH_THE_GRADIENT = {Tensor.retain_grad, Tensor.register_hook, torch.autograd.grad, torch.autograd.backward}
MULTIPLY = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
DIVIDE = {Tensor.div, Tensor.__truediv__, torch.div}
TANH = {Tensor.tanh, torch.tanh}


@dataclass
class Recipe:
    """How to compute the logits: `project(hidden, weight, bias)`, and then each step. It holds no tensor."""

    project: Callable[..., Tensor]
    dtype: Any
    steps: tuple[Step, ...] = ()
    is_watched: bool = field(default=False, init=False)
    """Whether the program has asked to see the gradient by the logits."""

    def compute(self, inputs: Sequence[Any]) -> Tensor:
        with torch.autocast(inputs[0].device.type, enabled=False):
            values = self.project(*inputs)
            for function, arguments in self.steps:
                values = function(values, *arguments)
        return values


class Layer:
    """One call of the output layer."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.inputs = (hidden, weight, bias)
        # An optimizer may step before the logits are read, so whatever it could change is copied.
        self.kept: list[Any] = [hidden.detach().clone(), _kept(weight), None if bias is None else _kept(bias)]
        self.version = self.kept[1]._version, bias is not None and self.kept[2]._version
        self.is_in_model = True
        """Until the model returns, what it does to cap or scale its logits is deferred too."""

    def inputs_as_they_were(self) -> list[Any]:
        _, weight, bias = self.kept
        # Sharded training frees a layer's memory between its uses.
        if (weight._version, bias is not None and bias._version) != self.version or not weight.untyped_storage().size():
            raise RuntimeError("the frozen output layer has changed since this call; read outputs.logits before that")
        return self.kept


def _kept(parameter: Tensor) -> Any:
    return parameter.detach().clone() if parameter.requires_grad else parameter.detach()


def defer(recipe: Recipe, layer: Layer) -> "DeferredLogits":
    tensor = _Placeholder.apply(recipe, *layer.inputs)
    logits = _StandIn.apply(tensor)
    logits.tensor, logits.recipe, logits.layer = tensor, recipe, layer
    return logits


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, hidden: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias)
        ctx.recipe = recipe
        shape = (*hidden.shape[:-1], weight.shape[0])
        return hidden.new_empty_strided(shape, [0] * len(shape), dtype=recipe.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Any, ...]:
        if upstream is None:
            return None, None, None, None
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            # As views, so that the gradient by a tied weight stops here and does not follow `hidden` back to it.
            inputs = [each if each is None else each.view_as(each) for each in ctx.saved_tensors]
            values = ctx.recipe.compute(inputs)
        wanted = [each for each, is_wanted in zip(inputs, ctx.needs_input_grad[1:], strict=True) if is_wanted]
        gradients = iter(torch.autograd.grad(values, wanted, upstream, create_graph=is_differentiated))
        return tuple(next(gradients) if is_wanted else None for is_wanted in ctx.needs_input_grad)


class _StandIn(torch.autograd.Function):
    """The stand-in is in the graph too, since autograd records a custom Function's inputs without asking them."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return Tensor._make_wrapper_subclass(DeferredLogits, tensor.shape, dtype=tensor.dtype, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream


class DeferredLogits(Tensor):
    tensor: Tensor
    recipe: Recipe
    layer: Layer | None
    """None once the logits are formed."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(args[0]) is cls and not kwargs:
            if function in _NEED_NO_VALUES:
                return function(args[0].tensor, *args[1:])
            if (later := args[0]._deferred_result(function, args[1:])) is not None:
                return later
        args, kwargs = _formed((args, kwargs or {}), function in _WATCH_THE_GRADIENT)
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For the few functions, such as `torch.tensor`, that pass `__torch_function__` by."""
        args, kwargs = _formed((args, kwargs or {}), False)
        return function(*args, **kwargs)

    def _deferred_result(self, function: Any, arguments: tuple[Any, ...]) -> Tensor | None:
        recipe, layer = self.recipe, self.layer
        if layer is None or not torch.is_grad_enabled():
            return None
        if function is Tensor.contiguous and not arguments:
            return self
        if function is Tensor.float:  # Mixed-precision wrappers call it on every output.
            if recipe.dtype == torch.float32:
                return self
            recipe = replace(recipe, dtype=torch.float32)
        else:
            is_scaling = function in MULTIPLY | DIVIDE and [type(each) for each in arguments] in ([int], [float])
            if not (layer.is_in_model and (is_scaling or function in TANH)):
                return None
        return defer(replace(recipe, steps=(*recipe.steps, (function, arguments))), layer)


def _formed(value: Any, is_watched: bool) -> Any:
    """The arguments of a function, with real logits in place of deferred ones."""
    if type(value) is DeferredLogits:
        if value.layer is not None:
            with torch.inference_mode(False), torch.no_grad():
                value.tensor.data = value.recipe.compute(value.layer.inputs_as_they_were())
            value.layer = None
        value.recipe.is_watched |= is_watched
        return value.tensor
    if type(value) is dict and any(isinstance(each, Tensor | list | tuple) for each in value.values()):
        return {name: _formed(each, is_watched) for name, each in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [_formed(each, is_watched) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return value
