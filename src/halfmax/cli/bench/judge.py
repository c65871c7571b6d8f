"""Measuring a timed call's error."""

import math
from typing import Any

import numpy as np

from halfmax import reference
from halfmax.cli.bench.peers import Task
from halfmax.core.formats import FLOAT64, Array, Format, require_format
from halfmax.reference.bounds import ALLOWANCES, RECORDS

JUDGED_ELEMENTS = 200_000


class Judge:
    """Exact values for evenly spaced rows of a task: the reference is too slow for all of them."""

    def __init__(self, task: Task, stored: Format, result: Array) -> None:
        """`result` is the forward result, from which the gradient of softmax is taken."""
        self.task = task
        rows = np.moveaxis(task.inputs[0], task.axis, -1)
        count = math.prod(rows.shape[:-1])
        chosen = np.linspace(0, count - 1, min(count, max(1, JUDGED_ELEMENTS // rows.shape[-1]))).astype(int)
        self.chosen = np.unravel_index(chosen, (1, *rows.shape[:-1]))
        self.inputs = [self._sample(each) for each in task.inputs]
        self.options: dict[str, Any] = {"axis": -1, "compute": None if stored is FLOAT64 else FLOAT64}
        self.op = f"{task.op}_backward" if task.with_gradient else task.op
        if task.op == "cross_entropy":
            self.op, self.options = "cross_entropy_grad", self.options | {"reduction": "sum", "grad_scale": 1 / count}
        elif task.op == "log_prob_and_entropy":
            self.op, stored = "entropy", require_format(result.dtype, "the result")
        elif task.with_gradient:  # Softmax's gradient is of its stored result, and log-softmax's of the exact one.
            exact_result = reference.OPS[task.op](self.inputs[0], **self.options)
            self.inputs[0] = self._sample(result) if task.op == "softmax" else exact_result
        exact, allowed = reference.exact_and_bound(self.op, *self.inputs, dtype=stored, **self.options)
        # Where terms cancel, an ULP is taken at their size. None is finer than what may be flushed.
        size = np.fmax(np.abs(exact), RECORDS[self.op].terms(*self.inputs, **self.options).scale)
        self.exact, self.allowed, self.unit = exact, allowed, np.maximum(stored.ulp(size), ALLOWANCES[stored].floor)

    def ulps(self, result: Array) -> float:
        return float((reference.errors(self._sample(result), self.exact) / self.unit).max())

    def is_within_bound(self, result: Array) -> bool:
        return not (reference.errors(self._sample(result), self.exact) > self.allowed).any()

    def _sample(self, array: Array) -> Array:
        is_per_row = array.ndim < self.task.inputs[0].ndim
        return (array if is_per_row else np.moveaxis(array, self.task.axis, -1))[None][self.chosen]
