"""`halfmax bench --gaussians`."""

from dataclasses import asdict
from typing import Any

import typer
from rich.table import Column, Table

from halfmax.cli.bench import gaussians
from halfmax.cli.bench.peers import installed_peers
from halfmax.cli.console import console, print_json, progress_bar
from halfmax.cli.info import environment


def bench_gaussians(device: str, seed: int, quick: bool, as_json: bool) -> None:
    gpu = None if device == "cpu" else _find_gpu(device)
    with_jax = gpu is None and "jax" in installed_peers()
    scenes = gaussians.QUICK_SCENES if quick else gaussians.SCENES
    races: list[gaussians.Race] = []
    with progress_bar() as progress:
        bar = progress.add_task("", total=len(scenes))
        for scene in scenes:
            progress.update(bar, completed=len(races), description=scene.name, refresh=True)
            races.append(gaussians.measure(scene, seed, gpu, with_jax))

    facts = environment() | {"device": device}
    if as_json:
        print_json({"environment": facts, "gaussians": [asdict(each) for each in races]})
    else:
        out = console()
        out.print(device if gpu else f"{facts['cpu']}, {facts['target']}, {facts['threads']} threads")
        slower, faster = ("jax", "float32") if with_jax else ("float32", "float16")
        out.print(_table(races, slower, faster))
        out.print(f"\nMilliseconds for chi2 and its gradient. ratio: {slower} over {faster}.")
        out.print("errors: of the gradient in float32 and float16, relative to its largest entry.")
        if gpu is None and not with_jax:
            out.print("JAX is not installed, so there is no peer: install halfmax with its [peers] extra.")
    if not all(each.is_accurate for each in races):
        raise typer.Exit(1)


def _find_gpu(device: str) -> Any:
    import torch

    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    accepted = ["cpu", "cuda", *names] if names else ["cpu"]
    if device not in accepted:
        raise ValueError(f"--device is {device!r}; PyTorch sees: {', '.join(accepted)}")
    return torch.device(device)


def _table(races: list[gaussians.Race], slower: str, faster: str) -> Table:
    names = list(races[0].seconds)
    table = Table("scene", *(Column(each, justify="right") for each in ("images", *names, "ratio", "errors")), box=None)
    for race in races:
        errors = " ".join(f"{race.errors[name]:.0e}" for name in gaussians.TOLERANCES)
        table.add_row(
            race.scene,
            f"{race.images:,}",
            *(f"{race.seconds[name] * 1e3:,.2f}" for name in names),
            f"{race.seconds[slower] / race.seconds[faster]:.1f}x",
            errors + ("" if race.is_accurate else " OUT OF BOUND"),
        )
    return table
