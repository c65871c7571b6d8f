"""What the commands that read array files share: options, and how results are printed."""

import re
from collections.abc import Callable
from typing import Annotated

import typer

from halfmax.cli.console import console
from halfmax.cli.files import MissingDtypeError
from halfmax.core.arguments import Shape
from halfmax.core.formats import Array

KeyOption = Annotated[str | None, typer.Option(help="Read only this array of a .npz or .safetensors file.")]
ShapeOption = Annotated[str | None, typer.Option(help="The shape of a raw dump, such as 128,1500.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def parse_shape(text: str | None) -> Shape | None:
    if text is None:
        return None
    lengths = re.split(r"\s*[,xX]\s*|\s+", text.strip("()[], "))
    if not all(length.isdecimal() for length in lengths):
        raise ValueError(f"--shape is {text!r}; accepted: lengths such as 128,1500 or 128x1500")
    return tuple(map(int, lengths))


def load(loader: Callable[[], Array], dtype_option: str) -> Array:
    """The array, or an error that names the option for its missing format."""
    try:
        return loader()
    except MissingDtypeError as error:
        raise ValueError(f"{error}; give it with {dtype_option}") from None


def print_report(name: str | None, report: object) -> None:
    console().print(str(report) if name is None else f"{name}: {report}", soft_wrap=True)
