"""Logits that are formed only if something reads them.

A `DeferredLogits` has the logits' shape, format and place in the autograd graph, and one element of memory. The first
function that needs its values fills it in and makes it an ordinary tensor, as happens to a lazy module's parameter.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

Step = tuple[Callable[..., Tensor], tuple[Any, ...]]
"""A function of the logits, and its further arguments."""

_PROPERTIES = (
    "shape",
    "ndim",
    "dtype",
    "device",
    "layout",
    "requires_grad",
    "grad_fn",
    "is_cpu",
    "is_cuda",
    "is_nested",
)
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__, Tensor.__hash__),
}
_WATCH_THE_GRADIENT = {Tensor.retain_grad, Tensor.register_hook, torch.autograd.grad, torch.autograd.backward}
MULTIPLY = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
DIVIDE = {Tensor.div, Tensor.__truediv__, torch.div}
TANH = {Tensor.tanh, torch.tanh}


@dataclass
class Source:
    """How to compute the logits: `project(hidden, weight, bias)`, and then each step."""

    project: Callable[..., Tensor]
    inputs: tuple[Any, ...]
    kept: tuple[Any, ...]
    """The inputs' values at the time of the call."""
    versions: list[int]
    dtype: Any
    steps: tuple[Step, ...] = ()
    is_open: list[bool] = field(default_factory=lambda: [True])
    """Whether the model is still running. Until then, what it does to cap or scale its logits is deferred too."""
    is_watched: bool = False
    """Whether the program wants the gradient by the logits."""

    def compute(self, inputs: Sequence[Any]) -> Tensor:
        with torch.autocast(inputs[0].device.type, enabled=False):
            values = self.project(*inputs)
            for function, arguments in self.steps:
                values = function(values, *arguments)
        return values

    def values(self) -> Tensor:
        kept = [each for each in self.kept if each is not None]
        if [each._version for each in kept] != self.versions or not all(each.untyped_storage().size() for each in kept):
            raise RuntimeError("the frozen output layer has changed since this call; read outputs.logits before that")
        with torch.inference_mode(False), torch.no_grad():
            return self.compute(self.kept)


def defer(project: Callable[..., Tensor], hidden: Tensor, weight: Tensor, bias: Any, dtype: Any) -> "DeferredLogits":
    """An optimizer may step before the logits are read, so whatever it could change is copied."""
    inputs = (hidden, weight, bias)
    kept = tuple(
        each if each is None else each.detach().clone() if each.requires_grad or each is hidden else each.detach()
        for each in inputs
    )
    return _new(Source(project, inputs, kept, [each._version for each in kept if each is not None], dtype))


def _new(source: Source) -> "DeferredLogits":
    logits = _Placeholder.apply(source, *source.inputs)
    logits.__class__, logits.source = DeferredLogits, source
    return logits


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Source, hidden: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias)
        ctx.source = replace(source, inputs=(), kept=())
        shape = (*hidden.shape[:-1], weight.shape[0])
        return hidden.new_empty_strided(shape, [0] * len(shape), dtype=source.dtype).fill_(math.nan)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Any, ...]:
        if upstream is None:
            return None, None, None, None
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            # As views, so that the gradient by a tied weight stops here and does not follow `hidden` back to it.
            inputs = [each if each is None else each.view_as(each) for each in ctx.saved_tensors]
            values = ctx.source.compute(inputs)
        wanted = [each for each, is_wanted in zip(inputs, ctx.needs_input_grad[1:], strict=True) if is_wanted]
        gradients = iter(torch.autograd.grad(values, wanted, upstream, create_graph=is_differentiated))
        return tuple(next(gradients) if is_wanted else None for is_wanted in ctx.needs_input_grad)


class DeferredLogits(Tensor):
    source: Source

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _NEED_NO_VALUES:
            return Tensor.__torch_function__(function, (Tensor,), args, kwargs)
        if args and type(args[0]) is cls and not kwargs and (later := args[0]._then(function, args[1:])) is not None:
            return later
        _form_all((args, kwargs), function in _WATCH_THE_GRADIENT)
        return function(*args, **kwargs)

    def _then(self, function: Any, arguments: tuple[Any, ...]) -> Tensor | None:
        """The result of a function, still deferred; or None if the function needs values."""
        source = self.source
        if function is Tensor.float and source.dtype == torch.float32:
            return self
        is_scaling = function in MULTIPLY | DIVIDE and [type(each) for each in arguments] in ([int], [float])
        # Mixed-precision wrappers call `float` on every output.
        if torch.is_grad_enabled() and (
            function is Tensor.float or (source.is_open[0] and (is_scaling or function in TANH))
        ):
            dtype = torch.float32 if function is Tensor.float else source.dtype
            return _new(replace(source, dtype=dtype, steps=(*source.steps, (function, arguments))))
        return None


def _form_all(value: Any, is_watched: bool) -> None:
    if type(value) is DeferredLogits:
        source = value.source
        values = source.values()
        source.is_watched |= is_watched
        source.inputs = source.kept = ()
        del value.source
        value.__class__ = Tensor
        value.data = values
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _form_all(each, is_watched)
