"""`losses.Scorer` for NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from halfmax.backends.cpu.scores import prepare_scores
from halfmax.core import loss_arguments
from halfmax.core.formats import Array
from halfmax.core.old_scores import ScoreRequest
from halfmax.frontends import formulas, score_formulas
from halfmax.frontends.losses import Inputs
from halfmax.frontends.numpy.rows import float_array, run_plan

FRAMEWORK = formulas.Framework(
    xp=np,
    cast=lambda values, dtype: values.astype(dtype, copy=False),
    sum=lambda values, axes: values.sum(axes, keepdims=True),
    peak=lambda values, axes: values.max(axes, keepdims=True),
    count_to=lambda count, _: np.arange(count),
)


def as_floats(values: Any, argument: str, logits: Any) -> Array:
    return float_array(values, argument)


def as_index(values: Any, argument: str, logits: Array, classes: int, ignore_index: int) -> Array:
    index = loss_arguments.index_array(values, argument)
    loss_arguments.check_index_range(index, classes, ignore_index)
    return index


def widest(logits: Array) -> Any:
    return np.float64


@np.errstate(all="ignore")
def run(function: Callable[..., Any], scorer: Any, settings: Any, *arrays: Any) -> Any:
    results = function(scorer, settings, *arrays)
    return tuple([each[()] for each in results]) if isinstance(results, tuple) else results[()]


def scores(request: ScoreRequest, inputs: Inputs) -> list[Array]:
    if inputs.logits.size == 0:
        return score_formulas.results(FRAMEWORK, request, *inputs)
    return _launch(request, inputs, None, len(request.results))


def gradient(request: ScoreRequest, inputs: Inputs, per_row: Sequence[Array], dtype: str) -> Array:
    if inputs.logits.size == 0:
        return np.empty_like(inputs.logits, dtype)
    return _launch(request, (*inputs, *per_row), np.dtype(dtype), 1)[0]


def _launch(request: ScoreRequest, inputs: Sequence[Any], gradient_dtype: Any, count: int) -> list[Array]:
    layouts = tuple([None if each is None else (each.shape, each.strides, each.dtype) for each in inputs])
    call = prepare_scores(request, layouts, gradient_dtype)
    shape, strides, dtype = call.result
    results: list[Array] = [np.ndarray(shape, dtype, None, 0, strides) for _ in range(count)]
    run_plan(call.plan, *call.by_slot([each for each in inputs if each is not None] + results))
    return results
