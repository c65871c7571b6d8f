"""`halfmax driver`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from halfmax.cli import gpus
from halfmax.cli.driver import commands, launches
from halfmax.cli.driver.commands import Command
from halfmax.cli.driver.stream import SEED
from halfmax.core.formats import KERNEL_FORMATS, require_format

_WORDS = f"{' | '.join(commands.FORMATS)}, and then any of:\n\n" + "\n\n".join(
    f"{flag.short} --{name}: {flag.meaning}; default {getattr(Command, name)}" for name, flag in commands.FLAGS.items()
)


def driver(
    words: Annotated[list[str] | None, typer.Argument(help=_WORDS, show_default=False)] = None,
    log: Annotated[Path | None, typer.Option(help="Replay each distinct softmax call in this MIOpen log.")] = None,
    device: Annotated[str, typer.Option(help="Where to run: cpu, cuda or cuda:N.")] = "cpu",
    accumulate: Annotated[str | None, typer.Option(help="Emulate MIOpen's old kernel, summing in this format.")] = None,
) -> None:
    """Run MIOpenDriver's softmax commands, and judge every element by halfmax's bound.

    Flags given with --log apply to every call in it. Exits with 1 if a result fails.
    """
    if device != "cpu" and accumulate is not None:
        raise ValueError(f"--accumulate is emulated on the CPU, but --device is {device!r}")
    gpu = None if device == "cpu" else gpus.find_gpu(device)
    narrow = require_format(accumulate, "--accumulate", KERNEL_FORMATS) if accumulate is not None else None
    if log:
        overrides = commands.parse_flags(words or [])
        calls = {replace(command, **overrides): text for command, text in commands.read_log(log).items()}
    else:
        calls = {commands.parse(words or []): ""}
    for command in calls:
        launches.check_fits(command, narrow)

    failed = 0
    for command, text in calls.items():
        if log:
            print(f"MIOpenDriver {text}")
        print(f"PRNG seed: {SEED}")
        passed = [
            _report(command, outcome, "CPU" if gpu is None else "GPU") for outcome in launches.run(command, narrow, gpu)
        ]
        failed += not all(passed)
    if log:
        print(f"Distinct calls: {len(calls)}; failed: {failed}")
    if failed:
        raise typer.Exit(1)


def _report(command: Command, outcome: launches.Outcome, processor: str) -> bool:
    name, verdict = f"{outcome.direction} Softmax", outcome.verdict
    if command.wall:
        print(f"Wall-clock Time {name} Elapsed: {outcome.wall_seconds * 1e3:f} ms")
    if command.time or command.wall:
        print(f"{processor} Kernel Time {name} Elapsed: {outcome.kernel_seconds * 1e3:f} ms")
    if verdict and verdict.outside_bound:
        print(f"{name} FAILED: {verdict.err:g}")
        print(f"{verdict.outside_bound:,} of {verdict.elements:,} elements are outside the error bound")
        return False
    if verdict:
        print(f"{name} Verifies on CPU (err={verdict.err:f})")
    return True
