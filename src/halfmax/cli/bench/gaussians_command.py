"""`halfmax bench --gaussians`."""

from dataclasses import asdict

import typer
from rich.table import Column, Table

from halfmax.cli import gpus
from halfmax.cli.bench import gaussians
from halfmax.cli.bench.peers import installed_peers
from halfmax.cli.console import console, print_json, progress_bar
from halfmax.cli.info import environment


def bench_gaussians(device: str, seed: int, quick: bool, as_json: bool) -> None:
    gpu = None if device == "cpu" else gpus.find_gpu(device)
    with_jax = gpu is None and "jax" in installed_peers()
    scenes = gaussians.QUICK_SCENES if quick else gaussians.SCENES
    with progress_bar() as progress:
        races = [gaussians.measure(each, seed, gpu, with_jax) for each in progress.track(scenes, description="chi2")]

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
