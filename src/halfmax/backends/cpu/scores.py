"""Plans for the losses' two kernels, from the layouts of a call's arrays."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from halfmax.backends.cpu.calls import Layout, dense_strides, operand_of
from halfmax.backends.cpu.job import FIRST, INDEX, MASK, OUT, PER_ROW_SLOTS, SECOND
from halfmax.backends.cpu.plan import Plan, make_plan
from halfmax.core.arguments import Shape
from halfmax.core.layouts import innermost_first
from halfmax.core.old_scores import ScoreRequest

_SLOT_COUNT = max(PER_ROW_SLOTS.values()) + 1


class ScoreCall(NamedTuple):
    plan: Plan
    slots: tuple[int, ...]
    """Of the inputs that are given, and then of the results."""
    result: Layout
    """Of each new array."""

    def by_slot(self, operands: Sequence[Any]) -> list[Any]:
        """The given inputs and the results, as a job takes them. It ignores what is in the other slots."""
        placed = [operands[0]] * _SLOT_COUNT
        for slot, operand in zip(self.slots, operands, strict=True):
            placed[slot] = operand
        return placed


@lru_cache(maxsize=1024)
def prepare_scores(request: ScoreRequest, inputs: tuple[Any, ...], gradient: np.dtype[Any] | None) -> ScoreCall:
    """`inputs` are the layouts of the logits, which are not empty, and of the index, soft and weight or None.

    For the gradient, whose dtype is then given, those of the statistics and the upstream gradients follow.
    """
    shape, strides, _ = inputs[0]
    if gradient is None:
        op = request.op
        dtype, results = np.dtype(request.dtype), [PER_ROW_SLOTS[name] for name in request.results]
        rows = request.per_row(shape)
        result = rows, dense_strides(rows, innermost_first(request.per_row(strides)), dtype.itemsize), dtype
        slots = [FIRST, INDEX, SECOND, MASK, *results]
    else:
        op, results = "score_gradient", [OUT]
        result = shape, dense_strides(shape, innermost_first(strides), gradient.itemsize), gradient
        slots = [FIRST, INDEX, SECOND, MASK, *(PER_ROW_SLOTS[n] for n in request.statistics + request.wanted), OUT]
    layouts = {slot: each for slot, each in zip(slots, [*inputs, *[result] * len(results)], strict=True) if each}
    operands = [
        operand_of(_at_full_rank(slot, layouts[slot], request.axis, shape), len(shape)) if slot in layouts else None
        for slot in range(_SLOT_COUNT)
    ]
    plan = make_plan(op, shape, (request.axis,), operands, request.scalars, is_new=True)
    return ScoreCall(plan, tuple(layouts), result)


def _at_full_rank(slot: int, layout: Layout, axis: int, logits_shape: Shape) -> Layout:
    shape, strides, dtype = layout
    if slot == MASK:
        after = len(logits_shape) - axis - 1
        return (*shape, *[1] * after), (*strides, *[0] * after), dtype
    if slot >= INDEX:
        return (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]), dtype
    return layout
