"""`halfmax bench`."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Column, Table

from halfmax.cli import gpus
from halfmax.cli.bench import plot as bench_plot
from halfmax.cli.bench.cells import INTERFACES, Cell, Setting, measure, summarize
from halfmax.cli.bench.gaussians_command import bench_gaussians
from halfmax.cli.bench.model import bench_model
from halfmax.cli.bench.ops import OPS
from halfmax.cli.bench.peers import PEERS, installed_peers
from halfmax.cli.bench.race_command import RACES, bench_race
from halfmax.cli.bench.workloads import CALL_COST, DATA, GRID, Workload, fresh_workloads, own_workload
from halfmax.cli.console import console, print_json, progress_bar
from halfmax.cli.files import read_array
from halfmax.cli.info import environment
from halfmax.core.arguments import real_array, reduced_axes
from halfmax.core.formats import KERNEL_FORMATS
from halfmax.core.memory import require_memory
from halfmax.plotting import new_figure

FORMATS = {each.name: each for each in KERNEL_FORMATS}
NAMED = {each.name: each for each in (*GRID, CALL_COST)}
QUICK_OPS = ["softmax"]
QUICK_FORMATS = ["float16", "bfloat16", "float32"]
QUICK_SHAPES = ["miopen", "classifier", "token", "segmentation"]

Names = list[str] | None


def bench(
    op: Annotated[Names, typer.Option(help=f"Only these ops: {', '.join(OPS)}.")] = None,
    dtype: Annotated[Names, typer.Option(help=f"Only these formats: {', '.join(FORMATS)}.")] = None,
    shape: Annotated[Names, typer.Option(help=f"Like 512x768 (see --axis), or: {', '.join(NAMED)}.")] = None,
    data: Annotated[Names, typer.Option(help=f"Any of: {', '.join(DATA)}. Default: normal.")] = None,
    peer: Annotated[Names, typer.Option(help=f"Only these peers: {', '.join(PEERS)}.")] = None,
    interface: Annotated[
        str | None, typer.Option(help=f"The arrays that halfmax is given: {', '.join(INTERFACES)}. Default: numpy.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, or cuda or cuda:N, which imply --interface torch.")] = "cpu",
    after_matmul: Annotated[bool, typer.Option("--after-matmul", help="Run a torch matmul before each call.")] = False,
    fresh: Annotated[int, typer.Option(min=0, max=1000, help="Draw this many shapes from the seed.")] = 0,
    own: Annotated[Path | None, typer.Option("--input", help="Time your own logits, from a .npy file.")] = None,
    axis: Annotated[int, typer.Option(help="The axis to reduce, for --input and sizes in --shape.")] = -1,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    quick: Annotated[bool, typer.Option("--quick", help="Softmax on four shapes in three formats.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every measurement as JSON.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw speed and error into this file.")] = None,
    model: Annotated[
        str | None, typer.Option(help="Time this Hugging Face model instead, before and after hm.accelerate.")
    ] = None,
    gaussians: Annotated[bool, typer.Option("--gaussians", help="Time gaussians.chi2 instead.")] = False,
    race: Annotated[str | None, typer.Option(help=f"Time one of these instead: {', '.join(RACES)}.")] = None,
) -> None:
    """Time halfmax against the installed peers, and measure everyone's error.

    Filters may be repeated or hold commas. With none, the softmax family runs on the whole grid, which takes
    many minutes. The losses run only if --op names them.
    """
    has_filters = any([op, shape, data, peer, after_matmul, fresh, own, plot, interface])
    if model is not None:
        if has_filters or race or gaussians or device != "cpu" or len(_split(dtype)) > 1:
            raise ValueError("--model takes only one --dtype, --seed, --quick and --json")
        return bench_model(model, next(iter(_chosen("--dtype", dtype, FORMATS)), None), quick, seed, as_json)
    if race is not None:
        if has_filters or dtype or gaussians or device != "cpu":
            raise ValueError("--race takes only --seed, --quick and --json")
        if race not in RACES:
            raise ValueError(f"--race is {race!r}; accepted: {', '.join(RACES)}")
        return bench_race(race, seed, quick, as_json)
    if gaussians:
        if has_filters or dtype:
            raise ValueError("--gaussians takes only --device, --seed, --quick and --json")
        return bench_gaussians(device, seed, quick, as_json)
    gpu = None if device == "cpu" else gpus.find_gpu(device)
    interfaces = list(INTERFACES) if gpu is None else ["torch"]
    (interface,) = _chosen("--interface", [interfaces[0] if interface is None else interface], interfaces)
    if after_matmul and gpu is not None:
        raise ValueError(f"--after-matmul is about the CPU's threads, but --device is {device!r}")
    has_autograd = interface != "numpy"
    offered = [name for name, each in OPS.items() if has_autograd or each.ours_with_gradient or not each.with_gradient]
    ops = _chosen("--op", op, offered) or (QUICK_OPS if quick else [name for name in offered if not OPS[name].is_loss])
    formats = _chosen("--dtype", dtype, FORMATS) or (QUICK_FORMATS if quick else list(FORMATS))
    own_library = [name for name in PEERS if name.partition(".")[0] == interface]
    peers = _peers(_chosen("--peer", peer, own_library or PEERS) or own_library)
    if after_matmul:
        _peers(["torch"])
    setting = Setting(interface, peers, after_matmul, seed, gpu)
    generated = [_workload(text, axis) for text in _split(shape)] + fresh_workloads(fresh, seed)
    if not generated and not own:
        generated = [NAMED[name] for name in (QUICK_SHAPES if quick else NAMED)]
    kinds = _chosen("--data", data, DATA) or ["normal"]
    workloads = [replace(each, data=kind) for each, kind in product(generated, kinds)]
    if own:
        workloads.append(own_workload(own.name, real_array(read_array(own), own.name), axis))
    for workload in workloads:
        # About ten arrays: two inputs, our result, two for the copy, and a peer's copies and temporaries.
        needed = 10 * math.prod(workload.shape) * max(4, *(FORMATS[each].itemsize for each in formats))
        require_memory(needed, f"the shape {workload.name}")
    figure = new_figure(plot) if plot else None

    cells: list[Cell] = []
    with progress_bar() as progress:
        bar = progress.add_task("", total=len(workloads) * len(ops) * len(formats))
        for workload in workloads:
            logits = workload.make_logits(seed)
            for name, stored in product(ops, formats):
                progress.update(bar, completed=len(cells), description=f"{name} {stored}", refresh=True)
                cells.append(measure(name, FORMATS[stored], workload, logits, setting))

    if as_json:
        summaries = [asdict(each) for each in summarize(cells)]
        print_json({"environment": environment(gpu), "cells": [asdict(c) for c in cells], "summary": summaries})
    else:
        _print_tables(cells, peers, gpu)
    if figure:
        bench_plot.draw(figure, cells)
        figure.savefig(plot)
    if not all(cell.within_bound for cell in cells):
        raise typer.Exit(1)


def _split(values: Names) -> list[str]:
    return list(dict.fromkeys(part.strip() for value in values or [] for part in value.split(",")))


def _chosen(option: str, values: Names, accepted: Collection[str]) -> list[str]:
    for value in _split(values):
        if value not in accepted:
            raise ValueError(f"{option} is {value!r}; accepted: {', '.join(accepted)}")
    return _split(values)


def _peers(wanted: list[str]) -> list[str]:
    installed = installed_peers()
    for name in wanted:
        if name not in installed:
            raise ModuleNotFoundError(f"{name} is not installed: install halfmax with its [peers] extra")
    return wanted or installed


def _workload(text: str, axis: int) -> Workload:
    if text in NAMED:
        return NAMED[text]
    sizes = text.split("x")
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError(f"--shape is {text!r}; accepted: positive sizes like 512x768, or {', '.join(NAMED)}")
    return Workload(text, tuple(map(int, sizes)), reduced_axes(axis, len(sizes)))


def _print_tables(cells: Sequence[Cell], peers: Sequence[str], gpu: Any) -> None:
    out, facts = console(), environment(gpu)
    machine = facts.get("card") or f"{facts['cpu']}, {facts['target']}, {facts['threads']} threads"
    out.print(f"{machine}; peers: {', '.join(peers) or 'none'}")
    for op in dict.fromkeys(cell.op for cell in cells):
        numbers = [Column(name, justify="right") for name in ("us", "GB/s", "copy", "ratio", "ULP")]
        table = Table(op, "format", *numbers, "best peer", Column("its ULP", justify="right"), box=None)
        table.padding = (0, 1, 0, 0)
        for cell in cells:
            if cell.op == op:
                table.add_row(*_row(cell))
        out.print()
        out.print(table, width=max(out.width, 120), crop=False)
    copy = "one-thread copy" if gpu is None else "copy on the GPU"
    out.print(f"\ncopy: GB/s of a {copy}. ratio: the best peer's time over ours.")
    for each in summarize(cells):
        out.print(
            f"{each.format_class}: {each.geometric_mean:.2f}x over {each.cells} cells (geometric mean); "
            f"worst {each.worst_ratio:.2f}x, {each.worst_cell}",
            soft_wrap=True,
        )


def _row(cell: Cell) -> list[str]:
    label = "x".join(map(str, cell.shape))
    if cell.axes != (len(cell.shape) - 1,):
        label += f" @{','.join(map(str, cell.axes))}"
    if cell.data not in ("normal", "own"):
        label += f" {cell.data}"
    seconds = cell.seconds_with_out if cell.best_peer and PEERS[cell.best_peer].reuses_output else cell.seconds
    return [
        label,
        cell.format,
        f"{seconds * 1e6:,.1f}",
        f"{cell.bytes / seconds / 1e9:.0f}",
        f"{cell.bytes / cell.copy_seconds / 1e9:.0f}",
        f"{cell.ratio:.1f}x" if cell.ratio else "-",
        f"{cell.ulps:.2f}" + ("" if cell.within_bound else " OUT OF BOUND"),
        cell.best_peer or "-",
        f"{cell.peers[cell.best_peer].ulps:.3g}" if cell.best_peer else "-",
    ]
