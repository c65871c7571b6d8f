"""`losses.Scorer` for JAX arrays: one primitive for the scores, their tangents and their gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from halfmax.backends.cpu.scores import prepare_scores
from halfmax.core import loss_arguments
from halfmax.core.old_scores import ScoreRequest
from halfmax.frontends import score_formulas
from halfmax.frontends.jax.rows import FRAMEWORK, call_kernel, float_array, layout_of, require_available
from halfmax.frontends.losses import Inputs
from halfmax.frontends.requests import format_name

__all__ = ["FRAMEWORK", "as_floats", "as_index", "gradient", "run", "scores", "widest"]


class Step(NamedTuple):
    """The operands are the given inputs; for a derivative, the statistics follow, and then what it is linear in."""

    kind: str
    """"scores", "tangent" (from a change in the logits) or "gradient" (from the upstream gradients)."""
    request: ScoreRequest
    given: tuple[bool, ...]
    dtype: str
    """Of the logits' gradient."""

    def split(self, operands: Sequence[Any]) -> tuple[Inputs, list[Any], list[Any]]:
        remaining = iter(operands)
        inputs = Inputs(*[next(remaining) if is_given else None for is_given in self.given])
        rest, statistics = list(remaining), len(self.request.statistics)
        return inputs, rest[:statistics], rest[statistics:]


def as_floats(values: Any, argument: str, logits: Any) -> Any:
    array = float_array(values, argument)
    format_name(array.dtype, f"the format of {argument}")
    return array


def as_index(values: Any, argument: str, logits: Any, classes: int, ignore_index: int) -> Any:
    if not isinstance(values, jax.Array):
        values = loss_arguments.index_array(values, argument)
    elif values.dtype.kind not in "iu":
        raise loss_arguments.not_indices(argument, values.dtype)
    if not isinstance(values, jax.Array) or _is_on_the_host(values):
        try:
            loss_arguments.check_index_range(loss_arguments.index_array(values, argument), classes, ignore_index)
        except IndexError:
            if not isinstance(jnp.zeros(()) + 1, jax.core.Tracer):  # Under jit, constants behave like arguments.
                raise
    if isinstance(values, jax.Array) and values.dtype.kind == "i":
        return values if values.dtype.itemsize >= 4 else values.astype(int)
    # JAX's int may be narrower than these, and no index may wrap round to a class or to the ignored one.
    index, stray = values.astype(jnp.result_type(int)), -2 if ignore_index == -1 else -1
    survives = (index.astype(values.dtype) == values) & ((index < 0) == (values < 0))
    return jnp.where(survives, index, stray)


def widest(logits: Any) -> Any:
    return jnp.float64 if jax.config.jax_enable_x64 else jnp.float32


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def run(function: Callable[..., Any], scorer: Any, settings: Any, *arrays: Any) -> Any:
    return function(scorer, settings, *arrays)


def scores(request: ScoreRequest, inputs: Inputs) -> list[Any]:
    require_available(request.dtype)
    return _bind("scores", request, inputs, [], inputs.logits.dtype.name)


def gradient(request: ScoreRequest, inputs: Inputs, per_row: Sequence[Any], dtype: str) -> Any:
    return _bind("gradient", request, inputs, per_row, dtype)[0]


def _is_on_the_host(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and all(each.platform == "cpu" for each in array.devices())


def _bind(kind: str, request: ScoreRequest, inputs: Inputs, others: Sequence[Any], dtype: str) -> list[Any]:
    step = Step(kind, request, tuple(each is not None for each in inputs), dtype)
    return SCORES.bind(*(each for each in inputs if each is not None), *others, step=step)


def _abstract(logits: Any, *_: Any, step: Step) -> list[Any]:
    if step.kind == "gradient":
        return [logits.update(dtype=jnp.dtype(step.dtype), weak_type=False)]
    request = step.request
    spec = logits.sharding.spec
    sharding = logits.sharding.update(spec=jax.P(*request.per_row(spec)))
    shape, dtype = request.per_row(logits.shape), jnp.dtype(request.dtype)
    per_row = logits.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
    return [per_row] * len(request.results if step.kind == "scores" else request.wanted)


def _by_formula(*operands: Any, step: Step) -> list[Any]:
    inputs, _, linear = step.split(operands)
    if step.kind == "scores":
        return score_formulas.results(FRAMEWORK, step.request, *inputs)

    def of_logits(logits: Any) -> list[Any]:
        return score_formulas.scores(FRAMEWORK, step.request, logits, *inputs[1:])

    logits = inputs.logits.astype(step.request.dtype)
    if step.kind == "tangent":
        return jax.jvp(of_logits, [logits], [linear[0].astype(logits.dtype)])[1]
    return [jax.vjp(of_logits, logits)[1](linear)[0].astype(step.dtype)]


def _by_kernel(*operands: Any, step: Step) -> list[Any]:
    inputs, statistics, upstreams = step.split(operands)
    if step.kind == "tangent" or 0 in inputs.logits.shape:
        return _by_formula(*operands, step=step)
    layouts = tuple(map(layout_of, (*inputs, *statistics, *upstreams)))
    call = prepare_scores(step.request, layouts, np.dtype(step.dtype) if step.kind == "gradient" else None)
    result = jax.ShapeDtypeStruct(call.result[0], call.result[2])
    return call_kernel(call.plan, call.slots, operands, [result] * (len(call.slots) - len(operands)))


def _jvp(primals: Any, tangents: Any, *, step: Step) -> tuple[list[Any], list[Any]]:
    results = SCORES.bind(*primals, step=step)
    moving = [place for place, each in enumerate(tangents) if not isinstance(each, ad.Zero)]
    wanted = len(step.request.wanted) if step.kind == "scores" else len(results)
    changes = []
    if step.kind == "scores" and 0 in moving:  # The usual case, whose transpose has a kernel.
        others = [*results[wanted:], tangents[moving.pop(0)]]
        changes.append(_bind("tangent", step.request, step.split(primals)[0], others, step.dtype))
    if moving:

        def formula(*values: Any) -> list[Any]:
            replaced = dict(enumerate(primals)) | dict(zip(moving, values, strict=True))
            return _by_formula(*replaced.values(), step=step)[:wanted]

        changes.append(jax.jvp(formula, [primals[each] for each in moving], [tangents[each] for each in moving])[1])
    total = [sum(terms[1:], terms[0]) for terms in zip(*changes, strict=True)]
    return results, total + [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results[len(total) :]]


def _transpose(upstreams: Any, *operands: Any, step: Step) -> list[Any]:
    inputs, statistics, linear = step.split(operands)
    if step.kind == "gradient":
        change = ad.instantiate_zeros(upstreams[0])
        changes = _bind("tangent", step.request, inputs, [*statistics, change], step.dtype)
        results = [each if ad.is_undefined_primal(old) else None for each, old in zip(changes, linear, strict=True)]
    else:
        given = [None if isinstance(each, ad.Zero) else each for each in upstreams]
        request, per_row = step.request.for_gradient(statistics, given)
        results = [gradient(request, inputs, per_row, linear[0].aval.dtype.name) if per_row else None]
    return [None] * (len(operands) - len(results)) + results


def _batch(operands: Any, dims: Any, *, step: Step) -> tuple[list[Any], list[int]]:
    size = next(each.shape[dim] for each, dim in zip(operands, dims, strict=True) if dim is not None)
    moved = [
        jnp.broadcast_to(each, (size, *each.shape)) if dim is None else jnp.moveaxis(each, dim, 0)
        for each, dim in zip(operands, dims, strict=True)
    ]
    if step.split(dims)[0].weight is not None:  # A kernel takes one set of weights.
        results = jax.lax.map(lambda each: SCORES.bind(*each, step=step), moved)
    else:
        inputs, statistics, linear = step.split(moved)
        inputs = inputs._replace(weight=step.split(operands)[0].weight)
        results = _bind(step.kind, step.request.batched(), inputs, statistics + linear, step.dtype)
    return results, [0] * len(results)


@partial(jax.jit, static_argnames="step")
def _compiled(*operands: Any, step: Step) -> list[Any]:
    return SCORES.bind(*operands, step=step)


def _eagerly(*operands: Any, step: Step) -> list[Any]:
    with jax.disable_jit(False):
        return _compiled(*operands, step=step)


SCORES = Primitive("halfmax_scores")
SCORES.multiple_results = True
SCORES.def_impl(_eagerly)
SCORES.def_abstract_eval(_abstract)
ad.primitive_jvps[SCORES] = _jvp
ad.primitive_transposes[SCORES] = _transpose
batching.primitive_batchers[SCORES] = _batch
mlir.register_lowering(SCORES, mlir.lower_fun(_by_formula))
mlir.register_lowering(SCORES, mlir.lower_fun(_by_kernel), platform="cpu")
