"""The two registered operators under the losses, and their kernels. Nothing here has a derivative."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from halfmax.backends.cpu.scores import ScoreCall, prepare_scores
from halfmax.core import loss_arguments
from halfmax.core.old_scores import ScoreRequest
from halfmax.frontends import score_formulas
from halfmax.frontends.torch import card
from halfmax.frontends.torch.launch import DTYPES, layout_of, run
from halfmax.frontends.torch.operator import (
    FRAMEWORK,
    KERNEL_KEYS,
    LIBRARY,
    any_on_card,
    are_readable,
    batch_first,
    empty_in_order,
)

_INPUTS = "Tensor logits, Tensor? index, Tensor? soft, Tensor? weight"
_REQUEST = (
    "int axis, str wanted, float temperature, float softcap, int ignore_index, float keep, float spread, str dtype"
)
# Not a list, which `torch.autograd.functional` could not batch.
_MOST_PER_ROW = 6
_PER_ROW = ", ".join(f"Tensor? per_row_{place}" for place in range(_MOST_PER_ROW))
LIBRARY.define(f"scores({_INPUTS}, {_REQUEST}) -> Tensor[]")
LIBRARY.define(f"score_gradient({_INPUTS}, {_PER_ROW}, str result_dtype, {_REQUEST}) -> Tensor")
SCORES, GRADIENT = torch.ops.halfmax.scores.default, torch.ops.halfmax.score_gradient.default


def compute_scores(request: ScoreRequest, inputs: Sequence[Any]) -> list[Tensor]:
    if are_readable(inputs):
        return _scores_by_kernel(request, inputs)
    return SCORES(*inputs, *_options(request))


def compute_gradient(request: ScoreRequest, inputs: Sequence[Any], per_row: Sequence[Tensor], dtype: str) -> Tensor:
    if are_readable([*inputs, *per_row]):
        return _gradient_by_kernel(request, inputs, per_row, dtype)
    return GRADIENT(*inputs, *per_row, *[None] * (_MOST_PER_ROW - len(per_row)), dtype, *_options(request))


def as_request(axis: int, wanted: str, *others: Any) -> ScoreRequest:
    return ScoreRequest(axis, tuple(wanted.split()), *others)


def gradient_arguments(*given: Any) -> tuple[ScoreRequest, Sequence[Any], Sequence[Any], str]:
    """From the operator's arguments to those of `compute_gradient`."""
    request = as_request(*given[5 + _MOST_PER_ROW :])
    return request, given[:4], given[4 : 4 + len(request.results)], given[4 + _MOST_PER_ROW]


def _options(request: ScoreRequest) -> tuple[Any, ...]:
    return request.axis, " ".join(request.wanted), *request[2:]


def _scores_by_kernel(request: ScoreRequest, inputs: Sequence[Any]) -> list[Tensor]:
    logits, index = inputs[:2]
    if index is not None and index.is_cpu:
        loss_arguments.check_index_range(index.numpy(), logits.shape[request.axis], request.ignore_index)
    if logits.numel() == 0:
        with torch.no_grad():
            values = score_formulas.results(FRAMEWORK, request, *inputs)
        return [new.copy_(each) for new, each in zip(_new_scores(request, logits), values, strict=True)]
    if any_on_card(inputs):
        results = _new_scores(request, logits)
        card.run_scores(request, inputs, results, None)
        return results
    return _launch(request, inputs, None, len(request.results))


def _gradient_by_kernel(request: ScoreRequest, inputs: Sequence[Any], per_row: Sequence[Tensor], dtype: str) -> Tensor:
    if inputs[0].numel() == 0:
        return _new_gradient(inputs[0], dtype)
    if any_on_card([*inputs, *per_row]):
        gradient = _new_gradient(inputs[0], dtype)
        card.run_scores(request, inputs, per_row, gradient)
        return gradient
    return _launch(request, [*inputs, *per_row], getattr(torch, dtype), 1)[0]


def _launch(request: ScoreRequest, inputs: Sequence[Any], gradient_dtype: Any, count: int) -> list[Tensor]:
    layouts = tuple([None if each is None else (each.shape, each.stride(), each.dtype) for each in inputs])
    call, shape, strides, dtype = _prepare(request, layouts, gradient_dtype)
    results = [inputs[0].new_empty_strided(shape, strides, dtype=dtype) for _ in range(count)]
    run(call.plan, b"", *call.by_slot([each.data_ptr() for each in (*inputs, *results) if each is not None]))
    return results


@lru_cache(maxsize=1024)
def _prepare(request: ScoreRequest, layouts: Any, gradient_dtype: Any) -> tuple[ScoreCall, Any, Any, Any]:
    in_bytes = tuple([each and layout_of(*each) for each in layouts])
    call = prepare_scores(request, in_bytes, gradient_dtype and DTYPES[gradient_dtype])
    shape, strides, dtype = call.result
    return call, shape, tuple([each // dtype.itemsize for each in strides]), getattr(torch, dtype.name)


def _new_scores(request: ScoreRequest, logits: Tensor) -> list[Tensor]:
    shape, strides = request.per_row(logits.shape), request.per_row(logits.stride())
    return [empty_in_order(shape, strides, request.dtype, logits.device) for _ in request.results]


def _new_gradient(logits: Tensor, dtype: str) -> Tensor:
    return empty_in_order(logits.shape, logits.stride(), dtype, logits.device)


def _vmap_scores(info: Any, dims: Any, *arguments: Any) -> tuple[list[Tensor], list[int]]:
    results = _batched(compute_scores, as_request(*arguments[4:]), info.batch_size, arguments[:4], dims[:4])
    return results, [0] * len(results)


def _vmap_gradient(info: Any, dims: Any, *arguments: Any) -> tuple[Tensor, int]:
    request, inputs, per_row, dtype = gradient_arguments(*arguments)

    def compute(request: ScoreRequest, tensors: Sequence[Any]) -> list[Tensor]:
        return [compute_gradient(request, tensors[:4], tensors[4:], dtype)]

    return _batched(compute, request, info.batch_size, [*inputs, *per_row], dims[: 4 + len(per_row)])[0], 0


def _batched(compute: Any, request: ScoreRequest, size: int, tensors: Sequence[Any], dims: Any) -> list[Tensor]:
    moved = [batch_first(each, dim, size) for each, dim in zip(tensors, dims, strict=True)]
    if dims[3] is None:
        return compute(request.batched(), [*moved[:3], tensors[3], *moved[4:]])
    # A kernel takes one set of weights.
    each_alone = [compute(request, [None if each is None else each[i] for each in moved]) for i in range(size)]
    return [torch.stack(results) for results in zip(*each_alone, strict=True)]


for _key in KERNEL_KEYS:
    LIBRARY.impl("scores", lambda *given: _scores_by_kernel(as_request(*given[4:]), given[:4]), _key)
    LIBRARY.impl("score_gradient", lambda *given: _gradient_by_kernel(*gradient_arguments(*given)), _key)
torch.library.register_fake(SCORES, lambda *given: _new_scores(as_request(*given[4:]), given[0]), lib=LIBRARY)
torch.library.register_fake(GRADIENT, lambda *given: _new_gradient(given[0], given[4 + _MOST_PER_ROW]), lib=LIBRARY)
torch.library.register_vmap(SCORES, _vmap_scores, lib=LIBRARY)
torch.library.register_vmap(GRADIENT, _vmap_gradient, lib=LIBRARY)
