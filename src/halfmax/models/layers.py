"""Replacements for `torch.nn`'s linear and softmax modules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from halfmax.frontends.torch.autograd import wants_gradient
from halfmax.models import choices
from halfmax.models.mixins import Decisions, Mixin, mix_in, note_fallback, stock_class
from halfmax.ops.linear import linear
from halfmax.ops.softmax import log_softmax, softmax

OWN_FORWARD = "it has a forward of its own"


def try_linear(module: Any, x: Any, weight: Any, bias: Any) -> Tensor | None:
    """`F.linear` by the kernel, or None if PyTorch should run it. PyTorch also raises the errors."""
    if has_torch_function_unary(x) and type(x) is Tensor and not torch.compiler.is_compiling():
        # A function mode is active. As one function to it, the call is not slowed at each of its steps.
        return handle_torch_function(try_linear, (x,), module, x, weight, bias)
    reason = choices.against_cpu_kernel(weight, x, bias)
    if reason is None:
        dtype = choices.autocast_format(weight)
        if choices.autocast_format(x) != dtype or not x.is_cpu or weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
            return None
        rows = x.numel() // max(weight.shape[1], 1)
        reason = choices.against_product(dtype, rows, weight.numel(), wants_gradient((x, weight)))
    if reason is None:
        return linear(x, weight, bias, dtype=None if dtype == weight.dtype else dtype)
    note_fallback(module, "linear", reason)
    return None


class Linear(Mixin):
    def forward(self: Any, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias  # Read once, since a parametrization computes them.
        if not torch.jit.is_scripting():
            result = try_linear(self, input, weight, bias)
            if result is not None:
                return result
        return nn.functional.linear(input, weight, bias)


class Softmax(Mixin):
    def forward(self: Any, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch on this test alone.)
            if _takes_softmax(self, input):
                return softmax(input, self.dim).contiguous()
        return nn.functional.softmax(input, self.dim)


class LogSoftmax(Mixin):
    def forward(self: Any, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if _takes_softmax(self, input):
                return log_softmax(input, self.dim).contiguous()
        return nn.functional.log_softmax(input, self.dim)


def _takes_softmax(module: Any, x: Any) -> bool:
    reason = choices.against_cpu_kernel(x)
    if reason is None and x.numel() < choices.MIN_SOFTMAX_ELEMENTS:
        reason = choices.SMALL
    if reason is not None:
        note_fallback(module, "softmax", reason)
    return reason is None


def has_forward_of(module: Any, cls: Any) -> bool:
    return stock_class(module).forward is cls.forward and "forward" not in vars(module)


def replace_linear(module: Any, cls: Any, mixin: type[Mixin]) -> Decisions:
    if not has_forward_of(module, cls):
        yield "linear", OWN_FORWARD
        return
    reason = choices.against_cpu_kernel(module.weight, module.bias)
    if reason is None:
        mix_in(module, mixin)
    yield "linear", reason


def replace(module: Any) -> Decisions:
    if isinstance(module, nn.Linear):
        yield from replace_linear(module, nn.Linear, Linear)
    for cls, mixin in ((nn.Softmax, Softmax), (nn.LogSoftmax, LogSoftmax)):
        if not isinstance(module, cls):
            continue
        if not has_forward_of(module, cls):
            yield "softmax", OWN_FORWARD
        elif module.dim is None:
            yield "softmax", "it has no dim"
        else:
            mix_in(module, mixin)
            yield "softmax", None
