"""`halfmax headroom`: whether the arrays in a file would survive a format."""

from pathlib import Path
from typing import Annotated

import typer

from halfmax.cli import files
from halfmax.cli.array_files import JsonOption, KeyOption, ShapeOption, load, parse_shape, print_report
from halfmax.cli.console import print_json
from halfmax.core.plotting import new_figure
from halfmax.verify.headroom import headroom as measure
from halfmax.verify.headroom import target_format
from halfmax.verify.headroom_plot import draw_headroom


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
    loaders = files.open_arrays(file, key=key, dtype=file_dtype, shape=parse_shape(shape))
    figure = new_figure(plot) if plot else None
    reports = {name: measure(load(loader, "--file-dtype"), format) for name, loader in loaders.items()}
    if figure:
        title = file.name if key is None else f"{key} of {file.name}"
        draw_headroom(figure, reports.values(), format, title)
        figure.savefig(plot)
    if as_json:
        arrays = [{"name": name, **report.to_dict()} for name, report in reports.items()]
        print_json({"ok": all(reports.values()), "arrays": arrays})
    else:
        for name, report in reports.items():
            print_report(name, report)
