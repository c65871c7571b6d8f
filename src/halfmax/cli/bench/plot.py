"""The benchmark as a picture: speed beside error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from halfmax.cli.bench.cells import Cell

OURS, THEIRS = "#1565c0", "#c62828"
OFF_SCALE = 1e4


def draw(figure: Any, cells: Sequence[Cell]) -> None:
    """One row for each op and format, and one mark for each workload."""
    labels = list(dict.fromkeys(f"{cell.op} {cell.format}" for cell in cells))
    figure.set_size_inches(10, 1.6 + 0.26 * len(labels))
    speed, error = figure.subplots(1, 2, sharey=True)
    raced = [cell for cell in cells if cell.best_peer]

    def rows(chosen: Sequence[Cell]) -> list[int]:
        return [labels.index(f"{cell.op} {cell.format}") for cell in chosen]

    speed.scatter([cell.ratio for cell in raced], rows(raced), color=OURS, alpha=0.6)
    speed.axvline(1, color=THEIRS)
    speed.set(xscale="log", title="Speed", xlabel="times as fast as the fastest peer")
    speed.set_yticks(range(len(labels)), labels)
    speed.invert_yaxis()

    theirs = [cell.peers[cell.best_peer].ulps for cell in raced if cell.best_peer]
    error.scatter(np.clip(theirs, 0.1, OFF_SCALE), rows(raced), color=THEIRS, marker="x", label="that peer")
    ours = np.clip([cell.ulps for cell in cells], 0.1, OFF_SCALE)
    error.scatter(ours, rows(cells), color=OURS, alpha=0.6, label="halfmax")
    error.set(xscale="log", title="Error", xlabel=f"largest error in ULPs, up to {OFF_SCALE:g}")
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    for axes in (speed, error):
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_formatter("{x:g}")
