"""Derivatives. A first-order gradient runs the op's gradient op; every other derivative comes from its formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfmax.core.declaration import Request
from halfmax.core.scalars import Scalars
from halfmax.frontends.derivatives import has_gradient_kernel, input_gradients, saved_names
from halfmax.frontends.torch import launch, operators, private


def differentiable(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """An op's results, with whatever derivatives PyTorch may ask for."""
    if not launch.has_kernels(inputs[0]):
        return launch.by_formula(request, scalars, inputs)
    if _functions_fail():
        return _with_derivatives_of_the_formula(request, scalars, inputs)
    if private.are_transforms_active():
        return _Transformable.apply(_Call(request, scalars), *inputs)
    if not private.is_eager():
        return operators.call(request, scalars, inputs)  # It comes back through `autograd_kernel`.
    if wants_gradient(inputs):
        return _Eager.apply(_Call(request, scalars), *inputs)
    return operators.compute(request, scalars, inputs)


def autograd_kernel(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """An operator's Autograd kernel, for compiled and exported graphs."""
    if any(map(private.has_tangent, inputs)):
        return _with_derivatives_of_the_formula(request, scalars, inputs)
    if wants_gradient(inputs):
        return _Eager.apply(_Call(request, scalars), *inputs)
    guard = private.below_autograd()
    if guard is None:
        return operators.kernel(request, scalars, inputs)
    with guard:
        return operators.call(request, scalars, inputs)


def wants_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any([each is not None and each.requires_grad for each in tensors])


def _functions_fail() -> bool:
    """Where an autograd.Function raises or, as under nested forward modes, silently has a zero derivative."""
    if private.is_in_forward_mode():
        return True
    return private.are_transforms_active() and (torch.compiler.is_compiling() or private.is_functionalizing())


def _with_derivatives_of_the_formula(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Tensor]:
    """The kernel gives each value. The formula, less its own value, adds 0 to that and derivatives of every order."""
    values = operators.compute(request, scalars, [None if each is None else each.detach() for each in inputs])
    results = []
    for value, formula in zip(values, launch.by_formula(request, scalars, inputs), strict=True):
        if not value.is_floating_point():
            results.append(value)
            continue
        # inf - inf is not 0, so a result that is not finite on both sides is the formula's own.
        special = torch.where(value.isfinite(), value, formula)
        results.append(torch.where(formula.isfinite(), value + (formula - formula.detach()), special))
    return results


class _Call:
    """Not a tuple, which the transforms would take apart."""

    def __init__(self, request: Request, scalars: Scalars) -> None:
        self.request, self.scalars = request, scalars


def _save(ctx: Any, call: _Call, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
    """What the gradient op needs; and all the inputs, if one of them can get its gradient only from the formula."""
    request, op = call.request, call.request.op
    names = [each.name for each in op.inputs]
    known = dict(zip([*names, *request.results], [*inputs, *results], strict=True))
    floats = [each.name for each in op.inputs if each.kind == "float" and known[each.name] is not None]
    needed = [] if op.gradient is None else saved_names(op.gradient)
    needed += [] if all([has_gradient_kernel(request, name) for name in floats]) else names
    saved = {name: each for name, each in known.items() if name in needed and each is not None}
    ctx.call, ctx.names = call, list(saved)
    ctx.described = {name: (known[name].shape, str(known[name].dtype).removeprefix("torch.")) for name in floats}
    ctx.save_for_backward(*saved.values())
    if op.statistics:
        ctx.mark_non_differentiable(*[known[each.name] for each in op.statistics if each.name in request.results])


def _backward(ctx: Any, *upstreams: Any) -> tuple[Any, ...]:
    request, scalars, op = ctx.call.request, ctx.call.scalars, ctx.call.request.op
    pairs = zip(request.results, upstreams, strict=True)
    given = {name: each for name, each in pairs if each is not None and op.result(name) not in op.statistics}
    known = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    wanted = [each.name for each, needs in zip(op.inputs, ctx.needs_input_grad[1:], strict=True) if needs and given]
    with_upstreams = known | {"d" + name: each for name, each in given.items()}
    by_kernel = {name: ctx.described[name] for name in wanted if has_gradient_kernel(request, name)}
    gradients = (
        input_gradients(launch.FRAMEWORK, differentiable, request, scalars, with_upstreams, by_kernel)
        if by_kernel
        else {}
    )
    if len(gradients) < len(wanted):

        def formula(varied: dict[str, Tensor]) -> list[Tensor]:
            inputs = [(known | varied).get(each.name) for each in op.inputs]
            return launch.by_formula(request._replace(results=tuple(given)), scalars, inputs)

        others = {name: known[name] for name in wanted if name not in gradients}
        gradients |= torch.func.vjp(formula, others)[1](list(given.values()))[0]
    return None, *[gradients.get(each.name) for each in op.inputs]


class _Eager(torch.autograd.Function):
    """Several times quicker to apply than a Function with `setup_context`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Any) -> tuple[Tensor, ...]:
        results = operators.compute(call.request, call.scalars, inputs)
        ctx.set_materialize_grads(False)
        _save(ctx, call, inputs, results)
        return tuple(results)

    backward = staticmethod(_backward)


class _Transformable(torch.autograd.Function):
    """The form of Function that `torch.func` needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(operators.compute(call.request, call.scalars, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    backward = staticmethod(_backward)
