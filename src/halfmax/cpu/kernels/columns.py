"""The tilings that give each lane a row of its own, for inner axes and for very short rows.

A tile is widened into a staging area, worked on there and then delivered. Staging reads each cache line
once, even where the stride is a power of two and all the tile's lines compete for one cache set.
"""

from typing import Any

from halfmax.cpu.compiler.functions import kernel
from halfmax.cpu.job import SECOND, STAGE_AT, STAGE_BYTES
from halfmax.cpu.kernels.operands import Line, Tile, close_line, open_line
from halfmax.cpu.kernels.runs import read, run_finish, run_peak, run_sum, write
from halfmax.cpu.vectors.jobs import Job
from halfmax.cpu.vectors.memory import load, store, stream, transpose_square
from halfmax.cpu.vectors.types import Vec


class Staged:
    """A *group* is as many rows as a vector has lanes. Staged, it is one run: a vector for each position."""

    @kernel
    def peaks(job: Job, tile: Tile, group: int) -> Vec:
        return run_peak(job, _staged(job, tile, group), tile.length * job.width)

    @kernel
    def sums(job: Job, tile: Tile, group: int, scale: Any) -> tuple[Vec, Vec, Vec]:
        line = _staged(job, tile, group)
        return run_sum(job, line, tile.length * job.width, scale, line.first, (0, 0, 0))

    @kernel
    def finish(job: Job, tile: Tile, group: int, conclusions: Any) -> None:
        line = _staged(job, tile, group)
        run_finish(job, line, tile.length * job.width, conclusions, line.first)


class Columns(Staged):
    """Neighbouring rows are neighbours in memory."""

    is_along = False

    @kernel
    def fetch(job: Job, tile: Tile) -> None:
        whole, rest = divmod(tile.rows, job.width)
        for position in range(tile.length):
            line = open_line(job, tile, 0, position, tile.rows)
            for group in range(whole):
                _stage(job, _staged(job, tile, group), position, line, group * job.width, job.width)
            if rest:
                _stage(job, _staged(job, tile, whole), position, line, whole * job.width, rest)

    @kernel
    def deliver(job: Job, tile: Tile) -> None:
        whole, rest = divmod(tile.rows, job.width)
        for position in range(tile.length):
            line = open_line(job, tile, 0, position, tile.rows)
            for group in range(whole):
                _unstage(job, _staged(job, tile, group), position, line, group * job.width, job.width)
            if rest:
                _unstage(job, _staged(job, tile, whole), position, line, whole * job.width, rest)
            close_line(job, tile, 0, position, tile.rows)


class Transposed(Staged):
    """A row's elements are neighbours in memory, so squares of them are transposed on the way in and out."""

    is_along = True

    @kernel
    def fetch(job: Job, tile: Tile) -> None:
        for group in range(group_count(job, tile)):
            staged, first_row = _staged(job, tile, group), group * job.width
            for position in range(0, tile.length, job.width):
                count = min(job.width, tile.length - position)
                for lane in range(min(job.width, tile.rows - first_row)):
                    line = open_line(job, tile, first_row + lane, position, count)
                    _stage(job, staged, position + lane, line, 0, count)
                transpose_square(staged.first, position * job.width)
                if job.itemsizes[SECOND]:
                    transpose_square(staged.second, position * job.width)

    @kernel
    def deliver(job: Job, tile: Tile) -> None:
        for group in range(group_count(job, tile)):
            staged, first_row = _staged(job, tile, group), group * job.width
            for position in range(0, tile.length, job.width):
                count = min(job.width, tile.length - position)
                transpose_square(staged.out, position * job.width)
                for lane in range(min(job.width, tile.rows - first_row)):
                    line = open_line(job, tile, first_row + lane, position, count)
                    _unstage(job, staged, position + lane, line, 0, count)
                    close_line(job, tile, first_row + lane, position, count)


@kernel
def group_count(job: Job, tile: Tile) -> int:
    return (tile.rows + job.width - 1) // job.width


@kernel
def _staged(job: Job, tile: Tile, group: int) -> Line:
    # Whole squares for transposing, and an odd number of vectors so that groups start in different cache sets.
    vectors = ((tile.length + job.width - 1) & -job.width if job.tiling.is_along else tile.length) | 1
    address = job.scratch + STAGE_AT + group * vectors * job.width * job.compute.itemsize
    first = stream(job.lanes, job.compute, address)
    return Line(first, stream(job.lanes, job.compute, address + STAGE_BYTES), None, first, False)


@kernel
def _stage(job: Job, staged: Line, vector: int, line: Line, index: int, count: int) -> None:
    first, second = read(job, line, index, count)
    store(staged.first, vector * job.width, job.width, first)
    if job.itemsizes[SECOND]:
        store(staged.second, vector * job.width, job.width, second)


@kernel
def _unstage(job: Job, staged: Line, vector: int, line: Line, index: int, count: int) -> None:
    write(job, line, index, count, load(job.lanes, staged.out, vector * job.width, job.width))
