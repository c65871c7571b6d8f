"""The passes of the tilings that give each lane a row of its own.

A line is one position of all the tile's rows. Each is swept from end to end, so memory is read in long stretches
and each cache line once a pass, even where all lines compete for one cache set. What a row has summed so far
waits in the table.
"""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.job import STAGE_AT
from halfmax.backends.cpu.kernels.exact import add_to_wide
from halfmax.backends.cpu.loops.lines import finish_at, level_at, sweep, term_at
from halfmax.backends.cpu.loops.operands import Line, Tile, earlier_of, lane_count
from halfmax.backends.cpu.loops.tables import (
    CONCLUSION,
    HIGH,
    LEVEL,
    LOW,
    PENDING,
    SCALE,
    TOP,
    Scale,
    note,
    recall,
    recall_record,
)
from halfmax.backends.cpu.simd.arithmetic import maximum, splat
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.lanes import demoted
from halfmax.backends.cpu.simd.memory import stream
from halfmax.backends.cpu.simd.types import Lanes, Stream


class _Turn(NamedTuple):
    """What a line's terms need. A few are added plainly, and then join the wide sum together."""

    kept: Stream
    is_far: bool
    settles: bool
    earlier: Line
    is_earlier_due: bool


class Lanewise:
    """Its tilings say where a `line` is, its `line_length`, and what memory to ask for `ahead_of` each pass."""

    @kernel
    def peaks(job: Job, tile: Tile) -> None:
        """NaN is skipped here, and reaches the result through the sum."""
        for lane in range(0, lane_count(job, tile), job.width):
            note(job, job.summary_column + LEVEL, lane, splat(job.lanes, job.op.padding))
        for position in range(tile.length):
            line, length = job.tiling.line(job, tile, position), job.tiling.line_length(job, tile)
            sweep(job, _peak_step, line, length, job.tiling.ahead_of_peaks(job, tile, position), 0)

    @kernel
    def sums(job: Job, tile: Tile, is_far: bool) -> None:
        zeros, room = splat(job.lanes, 0.0), job.plain_terms
        for lane in range(0, lane_count(job, tile), job.width):
            note(job, job.summary_column + HIGH, lane, (zeros, zeros, zeros))
            note(job, PENDING, lane, zeros)
        for position in range(tile.length):
            line, length = job.tiling.line(job, tile, position), job.tiling.line_length(job, tile)
            earlier = job.tiling.line(job, earlier_of(tile), position) if job.overlaps else line
            turn = _Turn(stage_at(job, tile, position, 0), is_far, room == 0, earlier, tile.is_earlier_due)
            room = (room or job.plain_terms) - 1
            sweep(job, _sum_step, line, length, job.tiling.ahead_of_sums(job, tile, position), turn)
        for lane in range(0, lane_count(job, tile), job.width):
            _settle(job, job.lanes, lane)


@kernel
def finish_line(job: Job, tile: Tile, position: int) -> None:
    line, length = job.tiling.line(job, tile, position), job.tiling.line_length(job, tile)
    upcoming = job.tiling.ahead_of_finish(job, tile, position)
    sweep(job, _finish_step, line, length, upcoming, stage_at(job, tile, position, 0))


@kernel
def stage_at(job: Job, tile: Tile, position: int, offset: int) -> Stream:
    """A line's place in the thread's stage, in the compute format."""
    index = position * lane_count(job, tile)
    return stream(job.compute, job.scratch + STAGE_AT + offset + index * job.compute.itemsize)


@kernel
def _peak_step(job: Job, lanes: Lanes, line: Line, lane: int, count: int, _: int) -> None:
    column = job.summary_column + LEVEL
    note(job, column, lane, maximum(level_at(job, lanes, line, lane, count), recall(job, lanes, column, lane)))


@kernel
def _sum_step(job: Job, lanes: Lanes, line: Line, lane: int, count: int, turn: _Turn) -> None:
    if job.overlaps and turn.is_earlier_due:
        conclusion = recall_record(job, lanes, job.op.conclusion, CONCLUSION, lane)
        finish_at(job, lanes, turn.earlier, lane, count, conclusion, turn.kept)
    if turn.settles:  # Before the term, so that these additions need not wait for its long chain.
        _settle(job, lanes, lane)
        note(job, PENDING, lane, splat(lanes, 0.0))
    column, scale = job.summary_column + TOP, recall_record(job, lanes, Scale, SCALE, lane)
    term = term_at(job, lanes, line, lane, count, scale, turn.is_far, turn.kept)
    if job.op.omits_top:
        term, top = demoted(term, recall(job, lanes, column, lane))
        note(job, column, lane, top)
    note(job, PENDING, lane, recall(job, lanes, PENDING, lane) + term)


@kernel
def _settle(job: Job, lanes: Lanes, lane: int) -> None:
    """Add what is pending to the wide sum."""
    high, low = recall(job, lanes, job.summary_column + HIGH, lane), recall(job, lanes, job.summary_column + LOW, lane)
    note(job, job.summary_column + HIGH, lane, add_to_wide(high, low, recall(job, lanes, PENDING, lane)))


@kernel
def _finish_step(job: Job, lanes: Lanes, line: Line, lane: int, count: int, kept: Stream) -> None:
    finish_at(job, lanes, line, lane, count, recall_record(job, lanes, job.op.conclusion, CONCLUSION, lane), kept)
