"""Derivatives. First-order gradients run kernels; all others differentiate the op's formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from halfmax.core.old_ops import TANGENTS, Request
from halfmax.frontends.torch.launch import DTYPES
from halfmax.frontends.torch.operator import LIBRARY, as_request, by_formula, compute, is_eager, is_plain

_NAMES = {dtype: as_numpy.name for dtype, as_numpy in DTYPES.items()}


def is_ordinary(tensor: Tensor, on_card: bool = False) -> bool:
    """Whether this is a plain tensor in a kernel's format, with no transform or forward mode around."""
    return is_eager() and forward_ad._current_level < 0 and is_plain(tensor, on_card) and tensor.dtype in DTYPES


def is_differentiated(first: Tensor, second: Tensor | None) -> bool:
    wants_gradient = first.requires_grad or (second is not None and second.requires_grad)
    return forward_ad._current_level >= 0 or (wants_gradient and torch.is_grad_enabled())


def differentiable(request: Request, first: Tensor, second: Tensor | None, mask: Tensor | None) -> Tensor:
    if functions_fail():
        value = compute(request, first.detach(), None if second is None else second.detach(), mask)
        return with_derivatives_of(by_formula(request, first, second, mask), value)
    if not is_eager():
        return _Transformable.apply(first, second, mask, Opaque(request))
    if is_differentiated(first, second):
        return Eager.apply(first, second, mask, request)
    return compute(request, first, second, mask)


def with_derivatives_of(formula: Tensor, value: Tensor) -> Tensor:
    """The formula supplies derivatives of every order, and the kernel the value."""
    return torch.where(formula.isfinite(), value + (formula - formula.detach()), formula)


def functions_fail() -> bool:
    """Where an autograd.Function raises or, as under nested forward modes, silently has a zero derivative."""
    if forward_ad._current_level >= 0:
        return True
    return torch._C._are_functorch_transforms_active() and (
        torch.compiler.is_compiling()
        or any(each.key().name == "Functionalize" for each in torch._C._functorch.get_interpreter_stack())
    )


def _save(ctx: Any, request: Request, first: Tensor, second: Any, mask: Any, result: Tensor) -> None:
    ctx.request, ctx.dtype = request, _NAMES[first.dtype]
    ctx.has_kernel = request.op in TANGENTS and request.alpha == 1
    ctx.save_for_backward(result if ctx.has_kernel and request.op == "softmax" else first, second, mask)


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
    request, (first, second, mask) = ctx.request, ctx.saved_tensors
    if ctx.has_kernel:
        return differentiable(request.tangent().transpose(ctx.dtype), first, upstream, mask), None
    if second is None:
        return torch.func.vjp(lambda x: by_formula(request, x, None, mask), first)[1](upstream)[0], None
    return torch.func.vjp(lambda a, b: by_formula(request, a, b, mask), first, second)[1](upstream)


class Eager(torch.autograd.Function):
    """Several times quicker to apply than a Function with `setup_context`."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Any, mask: Any, request: Request) -> Tensor:
        result = compute(request, first, second, mask)
        _save(ctx, request, first, second, mask, result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return *_gradients(ctx, upstream), None, None


class _Transformable(torch.autograd.Function):
    """What `torch.func` and `torch.compile` need."""

    generate_vmap_rule = True

    @staticmethod
    def forward(first: Tensor, second: Any, mask: Any, request: Any) -> Tensor:
        return compute(request.held, first, second, mask)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        first, second, mask, request = inputs
        _save(ctx, request.held, first, second, mask, output)

    backward = Eager.backward


class Opaque:
    """Hides a request from the transforms, which would flatten the tuple."""

    def __init__(self, held: Any) -> None:
        self.held = held


def _through_the_dispatcher(first: Tensor, second: Any, mask: Any, *options: Any) -> Tensor:
    """For the operator called on its own, as in an exported graph."""
    request = as_request(*options)
    if any_has_tangent((first, second)):
        return differentiable(request, first, second, mask)
    if any_wants_gradient((first, second)):
        return Eager.apply(first, second, mask, request)
    with torch._C._AutoDispatchBelowAutograd():
        return compute(request, first, second, mask)


def any_wants_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any([each is not None and each.requires_grad for each in tensors])


def any_has_tangent(tensors: Sequence[Any]) -> bool:
    if forward_ad._current_level < 0:
        return False
    return any(each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors)


LIBRARY.impl("rows", _through_the_dispatcher, "Autograd")
