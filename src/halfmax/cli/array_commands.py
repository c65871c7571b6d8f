"""`halfmax compare` and `halfmax headroom`, which read array files."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from halfmax.cli import files
from halfmax.cli.console import console, print_json
from halfmax.core.arguments import Shape
from halfmax.core.formats import Array
from halfmax.plotting import new_figure
from halfmax.verify import comparison
from halfmax.verify.headroom import headroom as measure
from halfmax.verify.headroom import target_format
from halfmax.verify.plots import draw_headroom

KeyOption = Annotated[str | None, typer.Option(help="Read only this array of a .npz or .safetensors file.")]
ShapeOption = Annotated[str | None, typer.Option(help="The shape of a raw dump, such as 128,1500.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def compare(
    actual: Annotated[Path, typer.Argument(help="The result: .npy, .npz, .safetensors or a raw dump.")],
    expected: Annotated[Path, typer.Argument(help="What it should be, in any of the same kinds of file.")],
    rtol: Annotated[float | None, typer.Option(help="Allow this error relative to |expected|.")] = None,
    atol: Annotated[float | None, typer.Option(help="Allow this absolute error.")] = None,
    ulps: Annotated[float | None, typer.Option(help="Allow this many ULPs of the coarser format.")] = None,
    key: KeyOption = None,
    dtype: Annotated[str | None, typer.Option(help="The format of a file that does not record it.")] = None,
    expected_dtype: Annotated[str | None, typer.Option(help="The same for EXPECTED, if it differs.")] = None,
    shape: ShapeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two array files. Exits with 0 if they match, 1 if they do not, and 2 on bad input.

    With no tolerance given, one is derived from the format and the data.
    """
    raw_shape = _parse_shape(shape)
    results = files.open_arrays(actual, key=key, dtype=dtype, shape=raw_shape)
    references = files.open_arrays(expected, key=key, dtype=expected_dtype or dtype, shape=raw_shape)
    if None in results or None in references:
        results = {None: files.only_array(results, actual)}
        references = {None: files.only_array(references, expected)}
    _check_same_names(actual, results, expected, references)

    reports = {}
    for name in results:
        got, wanted = _load(results[name], "--dtype"), _load(references[name], "--dtype or --expected-dtype")
        if got.shape != wanted.shape:
            raise ValueError(
                f"{'' if name is None else f'array {name!r}: '}{actual} has shape {got.shape} and {expected} "
                f"{wanted.shape}; they must be the same (a raw dump takes its shape from --shape)"
            )
        reports[name] = comparison.compare(got, wanted, rtol=rtol, atol=atol, ulps=ulps)

    failed = [name for name, report in reports.items() if not report.ok]
    _print_reports(reports, as_json)
    if len(reports) > 1 and not as_json:
        summary = f"{len(reports) - len(failed)} of {len(reports)} arrays match"
        print(f"{summary}; not {files.list_names(failed)}" if failed else summary)
    raise typer.Exit(1 if failed else 0)


def headroom(
    file: Annotated[Path, typer.Argument(help="The values: .npy, .npz, .safetensors or a raw dump.")],
    dtype: Annotated[str, typer.Option(help="The format that the values should fit.")] = "float16",
    key: KeyOption = None,
    file_dtype: Annotated[str | None, typer.Option(help="FILE's format, if it does not record it.")] = None,
    shape: ShapeOption = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the magnitudes to this image file.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show how much of an array file would overflow, go subnormal or vanish in a format."""
    format = target_format(dtype)
    loaders = files.open_arrays(file, key=key, dtype=file_dtype, shape=_parse_shape(shape))
    figure = new_figure(plot) if plot else None
    reports = {name: measure(_load(loader, "--file-dtype"), format) for name, loader in loaders.items()}
    if figure:
        title = file.name if key is None else f"{key} of {file.name}"
        draw_headroom(figure, reports.values(), format, title)
        figure.savefig(plot)
    _print_reports(reports, as_json)


def _check_same_names(first: Path, in_first: files.Loaders, second: Path, in_second: files.Loaders) -> None:
    unpaired = [(first, in_first.keys() - in_second.keys()), (second, in_second.keys() - in_first.keys())]
    if problems := [f"only {path} has {files.list_names(names)}" for path, names in unpaired if names]:
        raise ValueError(f"the arrays' names differ: {'; '.join(problems)}; compare one with --key")


def _parse_shape(text: str | None) -> Shape | None:
    if text is None:
        return None
    lengths = re.split(r"\s*[,xX]\s*|\s+", text.strip("()[], "))
    if not all(length.isdecimal() for length in lengths):
        raise ValueError(f"--shape is {text!r}; accepted: lengths such as 128,1500 or 128x1500")
    return tuple(map(int, lengths))


def _load(loader: Callable[[], Array], dtype_option: str) -> Array:
    """The array, or an error that names the option for its missing format."""
    try:
        return loader()
    except files.MissingDtypeError as error:
        raise ValueError(f"{error}; give it with {dtype_option}") from None


def _print_reports(reports: Mapping[str | None, Any], as_json: bool) -> None:
    if as_json:
        arrays = [{"name": name, **report.to_dict()} for name, report in reports.items()]
        print_json({"ok": all(reports.values()), "arrays": arrays})
    else:
        for name, report in reports.items():
            console().print(str(report) if name is None else f"{name}: {report}", soft_wrap=True)
