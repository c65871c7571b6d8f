"""Measuring a timed call's error."""

import math

import numpy as np

from halfmax import reference
from halfmax.cli.bench.peers import Task
from halfmax.core.formats import FLOAT64, Array, Format
from halfmax.reference.bounds import ALLOWANCES, RECORDS

JUDGED_ELEMENTS = 200_000


class Judge:
    """Exact values for evenly spaced rows of a task: the reference is too slow for all of them."""

    def __init__(self, task: Task, stored: Format) -> None:
        self.task = task
        rows = np.moveaxis(task.inputs[0], task.axis, -1)
        count = math.prod(rows.shape[:-1])
        chosen = np.linspace(0, count - 1, min(count, max(1, JUDGED_ELEMENTS // rows.shape[-1]))).astype(int)
        self.chosen = np.unravel_index(chosen, (1, *rows.shape[:-1]))
        inputs = [self._sample(each) for each in task.inputs]
        name, options = task.op.reference, task.op.reference_options(count)
        options |= {"axis": -1, "compute": None if stored is FLOAT64 else FLOAT64}
        exact, allowed = reference.exact_and_bound(name, *inputs, dtype=stored, **options)
        # Errors are in ULPs of the result, or of the terms that cancel in it, and no ULP is below the bound's floor.
        size = np.fmax(np.abs(exact), RECORDS[name].terms(*inputs, **options).scale)
        self.exact, self.allowed, self.unit = exact, allowed, np.maximum(stored.ulp(size), ALLOWANCES[stored].floor)

    def ulps(self, result: Array) -> float:
        return float((reference.errors(self._sample(result), self.exact) / self.unit).max())

    def is_within_bound(self, result: Array) -> bool:
        return not (reference.errors(self._sample(result), self.exact) > self.allowed).any()

    def _sample(self, array: Array) -> Array:
        is_per_row = array.ndim < self.task.inputs[0].ndim
        return (array if is_per_row else np.moveaxis(array, self.task.axis, -1))[None][self.chosen]
