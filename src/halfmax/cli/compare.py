"""`halfmax compare`: judge the arrays in one file against those in another."""

from pathlib import Path
from typing import Annotated

import typer

from halfmax.cli import files
from halfmax.cli.array_files import JsonOption, KeyOption, ShapeOption, load, parse_shape, print_report
from halfmax.cli.console import print_json
from halfmax.verify import comparison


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
    raw_shape = parse_shape(shape)
    results = files.open_arrays(actual, key=key, dtype=dtype, shape=raw_shape)
    references = files.open_arrays(expected, key=key, dtype=expected_dtype or dtype, shape=raw_shape)
    if None in results or None in references:
        results = {None: files.only_array(results, actual)}
        references = {None: files.only_array(references, expected)}
    _check_same_names(actual, results, expected, references)

    reports = {}
    for name in results:
        got, wanted = load(results[name], "--dtype"), load(references[name], "--dtype or --expected-dtype")
        if got.shape != wanted.shape:
            raise ValueError(
                f"{'' if name is None else f'array {name!r}: '}{actual} has shape {got.shape} and {expected} "
                f"{wanted.shape}; they must be the same (a raw dump takes its shape from --shape)"
            )
        reports[name] = comparison.compare(got, wanted, rtol=rtol, atol=atol, ulps=ulps)

    failed = [name for name, report in reports.items() if not report.ok]
    if as_json:
        arrays = [{"name": name, **report.to_dict()} for name, report in reports.items()]
        print_json({"ok": not failed, "arrays": arrays})
    else:
        for name, report in reports.items():
            print_report(name, report)
        if len(reports) > 1:
            summary = f"{len(reports) - len(failed)} of {len(reports)} arrays match"
            print_report(None, f"{summary}; not {files.list_names(failed)}" if failed else summary)
    raise typer.Exit(1 if failed else 0)


def _check_same_names(first: Path, in_first: files.Loaders, second: Path, in_second: files.Loaders) -> None:
    unpaired = [(first, in_first.keys() - in_second.keys()), (second, in_second.keys() - in_first.keys())]
    if problems := [f"only {path} has {files.list_names(names)}" for path, names in unpaired if names]:
        raise ValueError(f"the arrays' names differ: {'; '.join(problems)}; compare one with --key")
