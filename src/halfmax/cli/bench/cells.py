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
from halfmax.cli.bench.ops import OPS
from halfmax.cli.bench.peers import PEERS, Task, on_tensors, under_jit
from halfmax.cli.bench.timing import median_times, median_times_on_gpu
from halfmax.cli.bench.workloads import CALL_COST, Workload
from halfmax.core.formats import Array, Format, require_format
from halfmax.verify.arrays import as_numpy


def _on_arrays(task: Task, function: Any) -> Callable[[], Any]:
    return partial(task.op.ours_with_gradient or function, *task.inputs, task.axis)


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
    """The time to copy as many bytes: with NumPy on one thread, or on the GPU."""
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
    gpu: Any = None


@np.errstate(all="ignore")
def measure(name: str, stored: Format, workload: Workload, logits: Array, setting: Setting) -> Cell:
    op, axis = OPS[name], workload.axes[0]
    inputs = op.inputs(np.array(logits, stored.dtype, order="C"), axis, np.random.default_rng(setting.seed + 1))
    task = Task(op, inputs, axis, halfmax.get_num_threads(), setting.gpu)
    ours = INTERFACES[setting.interface](task, op.ours)
    result = _judged(ours(), name)
    judge = Judge(task, require_format(result.dtype, "the result"))
    own_ulps, within_bound = judge.ulps(result), judge.is_within_bound(result)
    peers = {peer: call for peer in setting.peers if (call := PEERS[peer].prepare(task))}
    peer_ulps = {peer: judge.ulps(_judged(call(), peer)) for peer, call in peers.items()}

    # With a gradient, the backward pass reads the logits or the result again, and softmax also writes its result.
    passes = 1 if not op.with_gradient else 2 if op.is_loss else 3
    moved = passes * result.nbytes + sum(each.nbytes for each in task.inputs)
    calls: dict[str, Callable[[], Any]] = {"new": ours, "copy": _copy(task, moved // 2)}
    if op.has_out and setting.interface == "numpy":
        calls["out"] = partial(op.ours, *inputs, axis, out=result)
    if task.gpu is None:
        times = median_times(calls | peers, peers, _matmul(task.threads) if setting.after_matmul else None)
    else:
        times = median_times_on_gpu(calls | peers, task.copies, with_host=workload.name == CALL_COST.name)
    times.setdefault("out", times["new"])
    ratios = {name: times[name] / times["out" if PEERS[name].reuses_output else "new"] for name in peers}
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
        peers={name: Score(times[name], peer_ulps[name]) for name in peers},
        best_peer=best,
        ratio=ratios[best] if best else None,
    )


def _copy(task: Task, size: int) -> Callable[[], Any]:
    if task.gpu is None:
        return partial(np.copyto, *np.ones((2, size), "u1"))
    copy = on_tensors(
        task._replace(op=task.op._replace(with_gradient=False), inputs=[np.ones(size, "u1")]), lambda x, axis: x.clone()
    )
    copy()
    return copy


def _judged(results: Any, name: str) -> Array:
    """Of two results, the second: a loss's gradient, or the entropy."""
    return as_numpy(results[1] if isinstance(results, tuple) else results, name)


def _matmul(threads: int) -> Callable[[], Any]:
    """A product large enough to wake PyTorch's threads, which then busy-wait as they do inside a model."""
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
    op = OPS[cell.op]
    return f" {cell.op}" if op.is_loss else " forward plus backward" if op.with_gradient else ""
