"""The scores' derivatives. The gradient by the logits runs a kernel; all others differentiate the formula."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfmax.core.old_scores import ScoreRequest
from halfmax.frontends import score_formulas
from halfmax.frontends.requests import format_name
from halfmax.frontends.torch.autograd import (
    Opaque,
    any_has_tangent,
    any_wants_gradient,
    functions_fail,
    with_derivatives_of,
)
from halfmax.frontends.torch.operator import FRAMEWORK, LIBRARY, is_eager
from halfmax.frontends.torch.score_operators import as_request, compute_gradient, compute_scores, gradient_arguments


def differentiable_scores(request: ScoreRequest, inputs: Sequence[Any]) -> Sequence[Tensor]:
    if functions_fail():
        values, formulas = (
            compute_scores(request, _detached(inputs)),
            score_formulas.scores(FRAMEWORK, request, *inputs),
        )
        return [*map(with_derivatives_of, formulas, values), *values[len(formulas) :]]
    if not is_eager():
        return _Transformable.apply(*inputs, Opaque(request))
    return _Eager.apply(*inputs, request) if any_wants_gradient(inputs) else compute_scores(request, inputs)


def differentiable_gradient(request: ScoreRequest, inputs: Sequence[Any], per_row: Sequence[Any], dtype: str) -> Tensor:
    if functions_fail():
        value = compute_gradient(request, _detached(inputs), _detached(per_row), dtype)
        return with_derivatives_of(gradient_by_formula(request, inputs, per_row, dtype), value)
    if torch.is_grad_enabled() and (not is_eager() or any_wants_gradient([*inputs, *per_row])):
        return _Gradient.apply(Opaque((request, dtype)), *inputs, *per_row)
    return compute_gradient(request, inputs, per_row, dtype)


def gradient_by_formula(request: ScoreRequest, inputs: Sequence[Any], per_row: Sequence[Any], dtype: str) -> Tensor:
    logits = inputs[0].to(getattr(torch, request.dtype))
    return _by_formula(request, [logits, *inputs[1:]], [0], per_row)[0].to(getattr(torch, dtype))


def _by_formula(request: ScoreRequest, inputs: Sequence[Any], places: list[int], per_row: Sequence[Any]) -> Any:
    upstreams = list(per_row[len(request.statistics) :])
    return _pull_back(partial(score_formulas.scores, FRAMEWORK, request), inputs, places, upstreams)


def _pull_back(function: Callable[..., Any], given: Sequence[Any], places: list[int], upstream: Any) -> dict[int, Any]:
    """The gradients of `function(*given)` by the tensors at these places."""
    everything = dict(enumerate(given))
    some = {place: everything[place] for place in places}
    return torch.func.vjp(lambda some: function(*{**everything, **some}.values()), some)[1](upstream)[0]


def _detached(tensors: Sequence[Any]) -> list[Any]:
    return [None if each is None else each.detach() for each in tensors]


def _save(ctx: Any, request: ScoreRequest, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
    ctx.request, statistics = request, results[len(request.wanted) :]
    ctx.mark_non_differentiable(*statistics)
    ctx.save_for_backward(*inputs, *statistics)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Any, soft: Any, weight: Any, request: ScoreRequest) -> Any:
        results = compute_scores(request, (logits, index, soft, weight))
        ctx.set_materialize_grads(False)
        _save(ctx, request, (logits, index, soft, weight), results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> Any:
        saved = ctx.saved_tensors
        inputs, (request, per_row) = saved[:4], ctx.request.for_gradient(saved[4:], upstreams)
        places = [place for place in (2, 3) if per_row and ctx.needs_input_grad[place]]
        gradients = _by_formula(request, inputs, places, per_row) if places else {}
        if per_row and ctx.needs_input_grad[0]:
            gradients[0] = differentiable_gradient(request, inputs, per_row, format_name(inputs[0].dtype, "logits"))
        return tuple([gradients.get(place) for place in range(5)])


class _Transformable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor, index: Any, soft: Any, weight: Any, request: Opaque) -> Any:
        return tuple(compute_scores(request.held, (logits, index, soft, weight)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[4].held, inputs[:4], output)

    backward = _Eager.backward


class _Gradient(torch.autograd.Function):
    """`torch.func.grad` always asks for a gradient that can be differentiated again, and should get the kernel's."""

    generate_vmap_rule = True

    @staticmethod
    def forward(settings: Opaque, *tensors: Any) -> Tensor:
        return compute_gradient(settings.held[0], tensors[:4], tensors[4:], settings.held[1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.request, ctx.dtype = inputs[0].held
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        def formula(*tensors: Any) -> Tensor:
            return gradient_by_formula(ctx.request, tensors[:4], tensors[4:], ctx.dtype)

        needed = ctx.needs_input_grad[1:]
        gradients = _pull_back(formula, ctx.saved_tensors, [i for i in range(len(needed)) if needed[i]], upstream)
        return None, *[gradients.get(place) for place in range(len(needed))]


def _scores_through_the_dispatcher(*given: Any) -> list[Tensor]:
    """For the operator called on its own, as in an exported graph."""
    inputs, request = given[:4], as_request(*given[4:])
    if any_has_tangent(inputs):
        return list(differentiable_scores(request, inputs))
    if any_wants_gradient(inputs):
        return list(_Eager.apply(*inputs, request))
    with torch._C._AutoDispatchBelowAutograd():
        return compute_scores(request, inputs)


def _gradient_through_the_dispatcher(*given: Any) -> Tensor:
    request, inputs, per_row, dtype = gradient_arguments(*given)
    tensors = [*inputs, *per_row]
    if any_wants_gradient(tensors) or any_has_tangent(tensors):
        return differentiable_gradient(request, inputs, per_row, dtype)
    with torch._C._AutoDispatchBelowAutograd():
        return compute_gradient(request, inputs, per_row, dtype)


LIBRARY.impl("scores", _scores_through_the_dispatcher, "Autograd")
LIBRARY.impl("score_gradient", _gradient_through_the_dispatcher, "Autograd")
