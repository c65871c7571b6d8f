"""`halfmax bench --race NAME`."""

import pkgutil
from collections.abc import Iterable
from importlib import import_module
from statistics import geometric_mean
from typing import Any, NamedTuple

import typer
from rich.table import Column, Table

from halfmax.cli.bench import races
from halfmax.cli.bench.timing import median_times
from halfmax.cli.console import console, print_json
from halfmax.cli.info import environment

RACES = [each.name for each in pkgutil.iter_modules(races.__path__) if not each.name.startswith("_")]


class Result(NamedTuple):
    group: str
    case: str
    seconds: float
    ratios: dict[str, float]
    """Each peer's time over ours. "fastest" is the least of them."""
    within_bound: bool


def bench_race(name: str, seed: int, quick: bool, as_json: bool) -> None:
    run_races(import_module(f"{races.__name__}.{name}").races(seed, quick), as_json)


def run_races(jobs: Iterable[races.Race], as_json: bool, gpu: Any = None) -> None:
    """Time and print them. Exits with 1 if a result is out of bound."""
    results, facts = [_measure(each) for each in jobs], environment(gpu)
    if as_json:
        print_json({"environment": facts, "races": [each._asdict() for each in results]})
    else:
        out = console()
        out.width = max(out.width, 130)
        machine = facts.get("card") or f"{facts['cpu']}, {facts['target']}, {facts['threads']} threads"
        out.print(f"{machine}. Ratios are a peer's time over ours.")
        for group in dict.fromkeys(each.group for each in results):
            out.print()
            out.print(_table([each for each in results if each.group == group]))
    if not all(each.within_bound for each in results):
        raise typer.Exit(1)


def _measure(race: races.Race) -> Result:
    calls = {"halfmax": race.ours, **race.peers}
    for call in calls.values():
        call()
    seconds = median_times(calls, peers=())
    ratios = {peer: seconds[peer] / seconds["halfmax"] for peer in race.peers}
    if len(ratios) > 1:
        ratios["fastest"] = min(ratios.values())
    return Result(race.group, race.case, seconds["halfmax"], ratios, bool(race.is_within_bound()))


def _table(results: list[Result]) -> Table:
    peers = sorted(dict.fromkeys(peer for each in results for peer in each.ratios), key="fastest".__eq__)
    table = Table(results[0].group, *(Column(each, justify="right") for each in ("ms", *peers)), box=None)
    for each in results:
        ratios = [f"{each.ratios[peer]:.2f}x" if peer in each.ratios else "-" for peer in peers]
        table.add_row(each.case + ("" if each.within_bound else " OUT OF BOUND"), f"{each.seconds * 1e3:,.3f}", *ratios)
    columns = [[each.ratios[peer] for each in results if peer in each.ratios] for peer in peers]
    table.add_row("geometric mean", "", *(f"{geometric_mean(each):.2f}x" for each in columns))
    table.add_row("worst", "", *(f"{min(each):.2f}x" for each in columns))
    return table
