"""`halfmax bench --model NAME`: a Hugging Face model's times before and after `accelerate`."""

import copy
import statistics
from typing import Any

from rich.table import Table

from halfmax.cli.console import console, print_json, progress_bar
from halfmax.core.extras import import_extra
from halfmax.models import accelerate

FORMATS = ("float16", "bfloat16", "float32")
ROUNDS = 3
SECONDS_PER_SIDE = 4.0
"""A model that has spent this long on a task is not given further rounds of it."""


def bench_model(name: str, dtype: str | None, quick: bool, seed: int, as_json: bool) -> None:
    dtype = dtype or "bfloat16"
    if dtype not in FORMATS:
        raise ValueError(f"--dtype is {dtype!r}; accepted with --model: {', '.join(FORMATS)}")
    import_extra("torch", "examples")
    import_extra("transformers", "examples").logging.disable_progress_bar()
    from halfmax.cli.bench.model_tasks import load

    results = {"model": name, "dtype": dtype} | measure(load(name, dtype), quick, seed)
    (print_json if as_json else print_results)(results)


def measure(stock: Any, quick: bool, seed: int) -> dict[str, Any]:
    from halfmax.cli.bench.model_tasks import tasks

    fast = copy.deepcopy(stock)
    report, rows = accelerate(fast), []
    with progress_bar() as bar:
        for task in bar.track(list(tasks(stock, quick, seed)), description="timing"):
            task.seconds(fast)  # It may compile kernels.
            before: list[float] = []
            after: list[float] = []
            for _ in range(ROUNDS):
                for model, times in ((stock, before), (fast, after)):
                    if sum(times) < SECONDS_PER_SIDE:
                        times.append(task.seconds(model))
            row = {"before": statistics.median(before), "after": statistics.median(after)}
            rows.append({"task": task.name, **row, "ratio": row["before"] / row["after"]})
    return {"tasks": rows, "errors": _errors(stock, fast, seed), "report": str(report)}


def _errors(stock: Any, fast: Any, seed: int) -> dict[str, float]:
    """The root-mean-square distance of each model's first output from that of the same weights in float32."""
    import torch

    from halfmax.cli.bench.model_tasks import random_inputs

    inputs = random_inputs(stock, 1, min(64, getattr(stock.config, "max_position_embeddings", 64)), seed)
    widened = {name: each.float() if each.is_floating_point() else each for name, each in inputs.items()}
    with torch.no_grad():
        exact = copy.deepcopy(stock).float()(**widened)[0]
        models = {"before": stock, "after": fast}
        return {name: (model(**inputs)[0] - exact).square().mean().sqrt().item() for name, model in models.items()}


def print_results(results: dict[str, Any]) -> None:
    table = Table("task", box=None)
    for heading in ("before, ms", "after, ms", "times faster"):
        table.add_column(heading, justify="right")
    for row in results["tasks"]:
        table.add_row(row["task"], f"{1e3 * row['before']:.1f}", f"{1e3 * row['after']:.1f}", f"{row['ratio']:.2f}")
    output, errors = console(), results["errors"]
    output.print(f"{results['model']} in {results['dtype']}", results["report"], "", sep="\n", soft_wrap=True)
    output.print(table)
    output.print(
        f"\nRMS error of the output against float32: {errors['before']:.3g} before, {errors['after']:.3g} after"
    )
