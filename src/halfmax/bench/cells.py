"""Measuring one cell, which is one op on one workload in one format, and summing up many."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import halfmax
from halfmax import reference
from halfmax.bench.peers import PEERS, Task
from halfmax.bench.timing import median_times
from halfmax.bench.workloads import CALL_COST, Workload, inputs_for
from halfmax.formats import FLOAT64, Array, Format
from halfmax.reference.bounds import ALLOWANCES, cancellation_scale
from halfmax.verify.arrays import as_numpy

JUDGED_ELEMENTS = 200_000
FORMAT_CLASSES = {"16-bit": ("float16", "bfloat16"), "float32": ("float32",), "float64": ("float64",)}


@dataclass(frozen=True)
class Score:
    seconds: float
    ulps: float


@dataclass(frozen=True)
class Cell:
    op: str
    format: str
    workload: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    data: str
    bytes: int
    """Read plus written."""
    seconds: float
    seconds_with_out: float
    copy_seconds: float
    """For NumPy to move as many bytes, on one thread."""
    ulps: float
    within_bound: bool
    peers: dict[str, Score]
    best_peer: str | None
    ratio: float | None
    """The best peer's time over ours: with `out=` if that peer reuses its output, and otherwise without."""


@dataclass(frozen=True)
class Summary:
    format_class: str
    cells: int
    geometric_mean: float
    worst_ratio: float
    worst_cell: str


@np.errstate(all="ignore")
def measure(op: str, stored: Format, workload: Workload, logits: Array, peers: Sequence[str], seed: int) -> Cell:
    axis = workload.axes[0]
    task = Task(op, inputs_for(op, logits, axis, stored, seed), axis, halfmax.get_num_threads())
    ours = partial(getattr(halfmax, op), *task.inputs, axis)
    result = np.asarray(ours())
    judge = Judge(task, stored)
    own_ulps, within_bound = judge.ulps(result), judge.is_within_bound(result)
    rivals = {name: call for name in peers if (call := PEERS[name].prepare(task))}
    rival_ulps = {name: judge.ulps(as_numpy(call(), name)) for name, call in rivals.items()}

    moved = result.nbytes + sum(each.nbytes for each in task.inputs)
    calls: dict[str, Callable[[], Any]] = {"new": ours, "copy": partial(np.copyto, *np.ones((2, moved // 2), "u1"))}
    if op != "logsumexp":
        calls["out"] = partial(ours, out=result)
    times = median_times(calls | rivals, rivals)
    times.setdefault("out", times["new"])
    ratios = {name: times[name] / times["out" if PEERS[name].reuses_output else "new"] for name in rivals}
    best = min(ratios, key=ratios.__getitem__, default=None)
    return Cell(
        op=op,
        format=stored.name,
        workload=workload.name,
        shape=workload.shape,
        axes=workload.axes,
        data=workload.data,
        bytes=moved,
        seconds=times["new"],
        seconds_with_out=times["out"],
        copy_seconds=times["copy"],
        ulps=own_ulps,
        within_bound=within_bound,
        peers={name: Score(times[name], rival_ulps[name]) for name in rivals},
        best_peer=best,
        ratio=ratios[best] if best else None,
    )


def summarize(cells: Sequence[Cell]) -> list[Summary]:
    summaries = []
    for name, formats in FORMAT_CLASSES.items():
        rated = [
            (cell.ratio, f"{cell.op} {cell.format} {cell.workload} {cell.data}")
            for cell in cells
            if cell.ratio and cell.format in formats and cell.workload != CALL_COST.name
        ]
        if rated:
            mean = statistics.geometric_mean(ratio for ratio, _ in rated)
            summaries.append(Summary(name, len(rated), mean, *min(rated)))
    return summaries


class Judge:
    """Exact values for evenly spaced rows of a task: the reference is too slow for all of them."""

    def __init__(self, task: Task, stored: Format) -> None:
        self.task, self.stored = task, stored
        rows = np.moveaxis(task.inputs[0], task.axis, -1)
        count = math.prod(rows.shape[:-1])
        chosen = np.linspace(0, count - 1, min(count, max(1, JUDGED_ELEMENTS // rows.shape[-1]))).astype(int)
        self.chosen = np.unravel_index(chosen, (1, *rows.shape[:-1]))
        self.inputs = [self._sample(each) for each in task.inputs]
        self.options: dict[str, Any] = {"axis": -1, "compute": None if stored is FLOAT64 else FLOAT64}
        self.exact = reference.OPS[task.op](*self.inputs, **self.options)
        # Where terms cancel, an ULP is taken at their size. None is finer than what may be flushed.
        scale = cancellation_scale(task.op, *self.inputs, **self.options)
        self.unit = np.maximum(stored.ulp(np.fmax(np.abs(self.exact), scale)), ALLOWANCES[stored].floor)

    def ulps(self, result: Array) -> float:
        return float((reference.errors(self._sample(result), self.exact) / self.unit).max())

    def is_within_bound(self, result: Array) -> bool:
        return not reference.violations(self._sample(result), self.task.op, *self.inputs, **self.options).any()

    def _sample(self, array: Array) -> Array:
        is_per_row = array.ndim < self.task.inputs[0].ndim
        return (array if is_per_row else np.moveaxis(array, self.task.axis, -1))[None][self.chosen]
