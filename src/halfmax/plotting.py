"""Figures that go straight to a file, with no window and no change to matplotlib's global state."""

from pathlib import Path
from typing import Any

from halfmax.core.extras import import_extra


def new_figure(destination: Path, width: float = 8, height: float = 5) -> Any:
    """An empty figure, once it is known that `destination` can take it. Call this before any long work."""
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(width, height), dpi=120, layout="constrained")
    suffixes = figure.canvas.get_supported_filetypes()
    if destination.suffix[1:].lower() not in suffixes:
        raise ValueError(f"cannot plot to {destination}: the name must end in one of .{', .'.join(suffixes)}")
    if not destination.parent.is_dir():
        raise ValueError(f"cannot plot to {destination}: there is no folder {destination.parent}")
    return figure
