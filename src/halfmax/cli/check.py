"""`halfmax check`: load someone's kernel, run it as a black box, and name its faults."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer
from typer import Argument, Option

from halfmax.cli import gpus
from halfmax.cli.console import console, print_json, progress_bar
from halfmax.plotting import new_figure
from halfmax.verify import checking
from halfmax.verify.checking.libraries import LAYOUTS
from halfmax.verify.checking.ops import OPS
from halfmax.verify.plots import draw_errors


def check(
    kernel: Annotated[str, Argument(help="module:function or file.py:function.")],
    op: Annotated[str, Option(help=f"What it computes: {', '.join(OPS)}.")] = "softmax",
    dtype: Annotated[str, Option(help="float16, bfloat16, float32 or float64.")] = "float16",
    array: Annotated[
        str | None, Option(help="The arrays that it takes: numpy, torch or jax. Default: numpy, or torch on cuda.")
    ] = None,
    device: Annotated[str | None, Option(help="Where they live, such as cpu or cuda:0.")] = None,
    seed: Annotated[int, Option(help="Fixes every input.")] = 0,
    widths: Annotated[str | None, Option(help="Try only these row lengths, such as 64,128.")] = None,
    min_width: Annotated[int, Option(help="The shortest row that it claims.")] = 1,
    max_width: Annotated[int | None, Option(help="The longest row that it claims.")] = None,
    multiple_of: Annotated[int, Option(help="Try only row lengths that are a multiple of this.")] = 1,
    layouts: Annotated[str | None, Option(help=f"Try only these, of {', '.join(LAYOUTS)}.")] = None,
    json: Annotated[bool, Option("--json", help="Print the verdict as JSON.")] = False,
    plot: Annotated[Path | None, Option(help="Draw error against row length to this file.")] = None,
) -> None:
    """Check a kernel that works along the last axis of 2-D arrays. Exits with 1 if it has a fault."""
    figure = new_figure(plot) if plot else None
    library, place = "numpy" if array is None else array, device
    if device is not None and device.startswith("cuda") and array in (None, "torch"):
        library, place = "torch", gpus.find_gpu(device)
    # What the kernel prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), progress_bar() as bar:
        task = bar.add_task("loading")

        def show(probe: str, done: int, total: int) -> None:
            bar.update(task, description=probe, completed=done, total=total, refresh=True)

        verdict = checking.check(
            _load_function(kernel),
            op,
            dtype,
            array=library,
            device=place,
            seed=seed,
            widths=None if widths is None else _numbers(widths),
            min_width=min_width,
            max_width=max_width,
            multiple_of=multiple_of,
            layouts=None if layouts is None else [each.strip() for each in layouts.split(",")],
            progress=show,
        )
    verdict = replace(verdict, kernel=kernel)
    if json:
        print_json(verdict.to_dict())
    else:
        console().print(str(verdict), soft_wrap=True)
    if figure:
        draw_errors(verdict, figure)
        figure.savefig(plot)
    raise typer.Exit(0 if verdict.ok else 1)


def _numbers(text: str) -> list[int]:
    try:
        return [int(each) for each in text.split(",")]
    except ValueError:
        raise ValueError(f"--widths is {text!r}; accepted: whole numbers with commas, such as 64,128") from None


def _load_function(name: str) -> Callable[..., Any]:
    """The function named by `module:function` or `file.py:function`. Its name may be dotted."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise ValueError(f"kernel is {name!r}; accepted: module:function or file.py:function")
    try:
        module = _from_file(Path(source)) if source.endswith(".py") else _from_module(source)
    except (Exception, SystemExit) as error:  # A script that exits with 0 must not look like a pass.
        raise ValueError(f"cannot load {source}: {type(error).__name__}: {error}") from error
    try:
        return attrgetter(attribute)(module)
    except AttributeError:
        raise ValueError(f"kernel is {name!r}, but {source} has no {attribute!r}") from None


def _from_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does.
    return importlib.import_module(name)


def _from_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.resolve().parent))  # As `python file.py` does.
    # The prefix keeps a file called torch.py from replacing that module in sys.modules.
    spec = importlib.util.spec_from_file_location(f"_checked_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
