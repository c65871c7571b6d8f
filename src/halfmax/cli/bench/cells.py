"""Measuring one cell, which is one op on one workload in one format, and summing up many."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import halfmax
from halfmax.cli.bench.judge import Judge
from halfmax.cli.bench.peers import PEERS, Task, on_tensors, under_jit
from halfmax.cli.bench.timing import median_times, median_times_on_card
from halfmax.cli.bench.workloads import CALL_COST, LOSSES, Workload, forward_result, inputs_for
from halfmax.core.formats import Array, Format
from halfmax.verify.arrays import as_numpy

BOTH_WAYS = ("softmax+backward", "log_softmax+backward", "cross_entropy+backward")
LOSS_OPS = ("cross_entropy+backward", "log_prob_and_entropy")


def _on_arrays(task: Task, function: Any) -> Callable[[], Any]:
    called: Any = halfmax.cross_entropy_and_grad if task.with_gradient else function
    return partial(called, *task.inputs, task.axis)


INTERFACES = {"numpy": _on_arrays, "torch": on_tensors, "jax": under_jit}
FORMAT_CLASSES = {"16-bit": ("float16", "bfloat16"), "float32": ("float32",), "float64": ("float64",)}


@dataclass(frozen=True)
class Score:
    seconds: float
    ulps: float


@dataclass(frozen=True)
class Cell:
    op: str
    interface: str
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
    """For NumPy to move as many bytes on one thread, or for the card to."""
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


class Setting(NamedTuple):
    interface: str = "numpy"
    peers: Sequence[str] = ()
    after_matmul: bool = False
    seed: int = 0
    card: Any = None


@np.errstate(all="ignore")
def measure(name: str, stored: Format, workload: Workload, logits: Array, setting: Setting) -> Cell:
    op, axis, with_gradient = name.removesuffix("+backward"), workload.axes[0], name in BOTH_WAYS
    inputs = inputs_for(op, logits, axis, stored, setting.seed, with_gradient, setting.card)
    task = Task(op, inputs, axis, halfmax.get_num_threads(), with_gradient, setting.card)
    function = getattr(halfmax, op)
    ours = INTERFACES[setting.interface](task, function)
    result = _judged(ours(), name)
    judge = Judge(
        task, stored, forward_result(op, inputs[0], axis, task.card) if name == "softmax+backward" else result
    )
    own_ulps, within_bound = judge.ulps(result), judge.is_within_bound(result)
    rivals = {peer: call for peer in setting.peers if (call := PEERS[peer].prepare(task))}
    rival_ulps = {peer: judge.ulps(_judged(call(), peer)) for peer, call in rivals.items()}

    passes = 1 if not with_gradient else 2 if op in LOSSES else 3
    moved = passes * result.nbytes + sum(each.nbytes for each in task.inputs)
    calls: dict[str, Callable[[], Any]] = {"new": ours, "copy": _copy(task, moved // 2)}
    if op not in ("logsumexp", *LOSSES) and setting.interface == "numpy":
        calls["out"] = partial(function, *inputs, axis, out=result)
    if task.card is None:
        times = median_times(calls | rivals, rivals, _matmul(task.threads) if setting.after_matmul else None)
    else:
        times = median_times_on_card(calls | rivals, task.copies, with_host=workload.name == CALL_COST.name)
    times.setdefault("out", times["new"])
    ratios = {name: times[name] / times["out" if PEERS[name].reuses_output else "new"] for name in rivals}
    best = min(ratios, key=ratios.__getitem__, default=None)
    return Cell(
        op=name,
        interface=setting.interface,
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


def _copy(task: Task, size: int) -> Callable[[], Any]:
    if task.card is None:
        return partial(np.copyto, *np.ones((2, size), "u1"))
    copy = on_tensors(task._replace(inputs=[np.ones(size, "u1")], with_gradient=False), lambda x, axis: x.clone())
    copy()
    return copy


def _judged(results: Any, name: str) -> Array:
    """Of two results, the second: a loss's gradient, or the entropy."""
    return as_numpy(results[1] if isinstance(results, tuple) else results, name)


def _matmul(threads: int) -> Callable[[], Any]:
    """Large enough that PyTorch uses its threads, which then spin as they do inside a model."""
    import torch

    torch.set_num_threads(threads)
    square = torch.ones(192, 192)
    return lambda: square @ square


def summarize(cells: Sequence[Cell]) -> list[Summary]:
    summaries = []
    for group, (name, formats) in itertools.product(dict.fromkeys(map(_group, cells)), FORMAT_CLASSES.items()):
        rated = [
            (cell.ratio, f"{cell.op} {cell.format} {cell.workload} {cell.data}")
            for cell in cells
            if cell.ratio and cell.format in formats and cell.workload != CALL_COST.name and _group(cell) == group
        ]
        if rated:
            mean = statistics.geometric_mean(ratio for ratio, _ in rated)
            summaries.append(Summary(name + group, len(rated), mean, *min(rated)))
    return summaries


def _group(cell: Cell) -> str:
    return f" {cell.op}" if cell.op in LOSS_OPS else " forward plus backward" if cell.op in BOTH_WAYS else ""
