"""The tiling for contiguous rows: vectors lie along a row, and its lanes are then folded into one.

Each pass goes over all the tile's rows before the next begins, so that one row's folding overlaps the next
row's arithmetic, and so that logarithms and reciprocals are taken for all the rows at once.
"""

from typing import Any

from halfmax.cpu.compiler.functions import kernel
from halfmax.cpu.job import FIRST, KEPT_AT, OUT, SECOND
from halfmax.cpu.kernels.operands import Tile, address_of, close_line, open_line
from halfmax.cpu.kernels.runs import run_finish, run_peak, run_sum
from halfmax.cpu.vectors.arithmetic import minimum, splat
from halfmax.cpu.vectors.jobs import Job
from halfmax.cpu.vectors.lanes import max_of_lanes, spread_lane, sum_of_lanes, with_lane
from halfmax.cpu.vectors.memory import stream
from halfmax.cpu.vectors.types import Stream, Vec


class Rows:
    is_along = True

    @kernel
    def fetch(job: Job, tile: Tile) -> None:
        """Rows are read where they lie."""

    deliver = fetch

    @kernel
    def peaks(job: Job, tile: Tile, group: int) -> Vec:
        peaks = splat(job.lanes, 0.0)
        for row in range(tile.rows):
            line = open_line(job, tile, row, 0, tile.length)
            peaks = with_lane(peaks, row, max_of_lanes(run_peak(job, line, tile.length)))
        return peaks

    @kernel
    def sums(job: Job, tile: Tile, group: int, scale: Any) -> tuple[Vec, Vec, Vec]:
        highs = lows = counts = splat(job.lanes, 0.0)
        for row in range(tile.rows):
            line, kept = open_line(job, tile, row, 0, tile.length), _kept(job, tile, row)
            high, low, ties = run_sum(job, line, tile.length, spread_lane(scale, row), kept, _upcoming(job, tile, row))
            high, low = _fold(job, high, low)
            highs, lows = with_lane(highs, row, high), with_lane(lows, row, low)
            counts = with_lane(counts, row, sum_of_lanes(ties))
        return highs, lows, counts

    @kernel
    def finish(job: Job, tile: Tile, group: int, conclusions: Any) -> None:
        for row in range(tile.rows):
            line = open_line(job, tile, row, 0, tile.length)
            run_finish(job, line, tile.length, spread_lane(conclusions, row), _kept(job, tile, row))
            close_line(job, tile, row, 0, tile.length)


@kernel
def _fold(job: Job, high: Vec, low: Vec) -> tuple[Vec, Vec]:
    """The wide sum of all lanes, in every lane."""
    if not job.is_precise:
        return sum_of_lanes(high), low
    # Rounded to multiples of one coarse unit, the lanes add up exactly; what that leaves over is tiny.
    pivot = minimum(4.0 * sum_of_lanes(abs(high)), job.largest / 4)
    coarse = (high + pivot) - pivot
    return sum_of_lanes(coarse), sum_of_lanes(low + (high - coarse))


@kernel
def _kept(job: Job, tile: Tile, row: int) -> Stream:
    padded_length = (tile.length + job.width - 1) & -job.width
    index = tile.start + row * padded_length
    return stream(job.lanes, job.compute, job.shared + KEPT_AT + index * job.compute.itemsize)


@kernel
def _upcoming(job: Job, tile: Tile, row: int) -> tuple[int, int, int]:
    """The inputs of the next tile, and the result of this one."""
    next_row, position = (row, tile.length) if job.is_long else (row + tile.rows, 0)
    first, second = (
        address_of(job, tile, FIRST, next_row, position),
        address_of(job, tile, SECOND, next_row, position),
    )
    return first, second, address_of(job, tile, OUT, row, 0)
