"""Derivatives. A first-order gradient runs the op's gradient op; every other derivative comes from its formula."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfmax.core.declaration import Request
from halfmax.core.scalars import Scalars
from halfmax.frontends.derivatives import has_gradient_kernel, input_gradients
from halfmax.frontends.torch import launch, onnx, operators, private


def differentiable(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """An op's results, with whatever derivatives PyTorch may ask for."""
    if not wants_gradient(inputs) and (layouts := private.plain_cpu_layouts(inputs)):
        return launch.launcher(request, scalars, layouts)(inputs)
    is_eager = private.is_eager() and not private.is_in_forward_mode()
    if not launch.has_kernels(inputs[0]):
        # Differentiating a formula that works in blocks would keep every block.
        if is_eager and request.op.result_shapes and request.op.gradient and wants_gradient(inputs):
            return Eager.apply(Call(request, scalars), *inputs)
        return launch.by_formula(request, scalars, inputs)
    if is_eager:
        if wants_gradient(inputs):
            return Eager.apply(Call(request, scalars), *inputs)
        return operators.compute(request, scalars, inputs)
    if onnx.is_exporting():
        return onnx.by_standard_operators(request, scalars, inputs)
    if _functions_fail():
        return _with_derivatives_of_the_formula(request, scalars, inputs)
    if private.are_transforms_active():
        return _Transformable.apply(Call(request, scalars), *inputs)
    return operators.call(request, scalars, inputs)  # It comes back through `autograd_kernel`.


def autograd_kernel(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """An operator's Autograd kernel, for compiled and exported graphs."""
    if onnx.is_exporting():
        return onnx.by_standard_operators(request, scalars, inputs)
    if any(map(private.has_tangent, inputs)):
        return _with_derivatives_of_the_formula(request, scalars, inputs)
    if wants_gradient(inputs):
        return Eager.apply(Call(request, scalars), *inputs)
    guard = private.below_autograd()
    if guard is None:
        return operators.kernel(request, scalars, inputs)
    with guard:
        return operators.call(request, scalars, inputs)


def wants_gradient(tensors: Sequence[Any]) -> bool:
    for each in tensors:
        if each is not None and each.requires_grad:
            return torch.is_grad_enabled()
    return False


def _functions_fail() -> bool:
    """Whether an autograd.Function would raise now or, as under nested forward AD, silently give a zero derivative."""
    if private.is_in_forward_mode():
        return True
    return private.are_transforms_active() and (torch.compiler.is_compiling() or private.is_functionalizing())


def _with_derivatives_of_the_formula(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Tensor]:
    """kernel + (formula - formula.detach()): the kernel's values, with the formula's derivatives of every order."""
    values = operators.compute(request, scalars, [None if each is None else each.detach() for each in inputs])
    results = []
    for value, formula in zip(values, launch.by_formula(request, scalars, inputs), strict=True):
        if not value.is_floating_point():
            results.append(value)
            continue
        # inf - inf is NaN. So where the formula is not finite, take the kernel's value if finite, else the formula's.
        special = torch.where(value.isfinite(), value, formula)
        results.append(torch.where(formula.isfinite(), value + (formula - formula.detach()), special))
    return results


class Call:
    """A call's non-tensor arguments. It is not a tuple, since `torch.func` would flatten that as a pytree."""

    def __init__(self, request: Request, scalars: Scalars, launcher: Any = None) -> None:
        self.request, self.scalars, self.launcher = request, scalars, launcher
        self.savings: dict[Any, Any] = {}
        """What to save for backward, by `needs_input_grad`. A `Call` with a launcher is reused for equal layouts."""


def _save(ctx: Any, call: Call, inputs: Sequence[Any], results: Sequence[Tensor], needs: Any = None) -> None:
    if needs not in call.savings or not call.launcher:
        described = [each is not None and (each.shape, each.dtype) for each in inputs]
        call.savings[needs] = described, _what_to_save(call.request, tuple(map(bool, described)), needs)
    (described, saving), tensors = call.savings[needs], (*inputs, *results)
    ctx.call, ctx.described, ctx.saving = call, described, saving
    ctx.save_for_backward(*map(tensors.__getitem__, saving.places))
    if saving.statistics:
        ctx.mark_non_differentiable(*map(results.__getitem__, saving.statistics))


def _wanted(request: Request, needs: tuple[bool, ...] | None) -> list[str]:
    """The names of the inputs that need a gradient. `needs` is `needs_input_grad`, or None for all inputs."""
    return [each.name for place, each in enumerate(request.op.inputs, 1) if needs is None or needs[place]]


class _Saving(NamedTuple):
    names: list[str]
    places: list[int]
    """The indices of the saved tensors in (*inputs, *results)."""
    statistics: list[int]
    """The indices of the statistics among the results."""
    by_kernel: list[str]
    """The inputs whose gradients the gradient op gives."""


@lru_cache(maxsize=1024)
def _what_to_save(request: Request, is_given: tuple[bool, ...], needs: tuple[bool, ...] | None) -> _Saving:
    """What the gradient op needs; and all the inputs, if one of them can get its gradient only from the formula."""
    op = request.op
    given = [each for each, has in zip(op.inputs, is_given, strict=True) if has]
    by_kernel = [each.name for each in given if has_gradient_kernel(request, each.name)]
    wanted = [None, *_wanted(request, needs)]
    needed = [] if op.gradient is None else [each.name for each in op.gradient.inputs if each.kept_for in wanted]
    if any(each.kind == "float" and each.name not in by_kernel for each in given):
        needed += [each.name for each in given]
    places = {each.name: op.inputs.index(each) for each in given}
    places |= {name: place for place, name in enumerate(request.results, len(op.inputs))}
    names = [name for name in places if name in needed]
    statistics = [place for place, name in enumerate(request.results) if op.result(name) in op.statistics]
    return _Saving(names, [places[name] for name in names], statistics, by_kernel)


def _backward(ctx: Any, *upstreams: Any) -> tuple[Any, ...]:
    request, scalars, saving = ctx.call.request, ctx.call.scalars, ctx.saving
    known, outputs = dict(zip(saving.names, ctx.saved_tensors, strict=True)), {}
    for place, upstream in enumerate(upstreams):
        if upstream is not None and place not in saving.statistics:
            outputs[request.results[place]] = known["d" + request.results[place]] = upstream
    by_kernel, by_formula = {}, {}
    for operand, described, is_wanted in zip(request.op.inputs, ctx.described, ctx.needs_input_grad[1:], strict=True):
        if is_wanted and outputs and operand.name in saving.by_kernel:
            by_kernel[operand.name] = described
        elif is_wanted and outputs:
            by_formula[operand.name] = known[operand.name]
    gradients = (
        input_gradients(launch.FRAMEWORK, differentiable, request, scalars, known, by_kernel) if by_kernel else {}
    )
    if by_formula:

        def formula(varied: dict[str, Tensor]) -> list[Tensor]:
            inputs = [(known | varied).get(each.name) for each in request.op.inputs]
            return launch.by_formula(request._replace(results=tuple(outputs)), scalars, inputs)

        gradients |= torch.func.vjp(formula, by_formula)[1](list(outputs.values()))[0]
    return None, *[gradients.get(each.name) for each in request.op.inputs]


class Eager(torch.autograd.Function):
    """Several times quicker to apply than a Function with `setup_context`."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> tuple[Tensor, ...]:
        request, scalars = call.request, call.scalars
        if call.launcher and not callable(request.op.kernel):
            results = call.launcher(inputs)
        else:
            compute = launch.by_formula
            if launch.has_kernels(inputs[0]):
                call, compute = (
                    Call(request.keeping_for(_wanted(request, ctx.needs_input_grad)), scalars),
                    operators.compute,
                )
            # Autograd would refuse to change a result in place, as in `loss /= steps`, if it took it for a view.
            results = [each.detach() for each in compute(call.request, scalars, inputs)]
        ctx.set_materialize_grads(False)
        _save(ctx, call, inputs, results, ctx.needs_input_grad)
        return tuple(results[: len(request.results)])

    backward = staticmethod(_backward)


apply_to_plain_tensors = super(torch.autograd.Function, Eager).apply
"""`Eager.apply` without its search for the wrappers of `torch.func`."""


class _Transformable(torch.autograd.Function):
    """The form of Function that `torch.func` needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(operators.compute(call.request, call.scalars, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    backward = staticmethod(_backward)
