"""Per-row numbers that wait in scratch between passes. In every vector here, each lane is another row.

A thread's table has a column for each number. It holds the tile at hand, and can be read from any lane.
"""

from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.job import MAX_NUMBERS_PER_ROW, SUMMARIES_AT, TABLE_PITCH, TABLES_AT
from halfmax.backends.cpu.kernels.elementary import Frame
from halfmax.backends.cpu.loops.operands import Tile, lane_count
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.lanes import spread_lane
from halfmax.backends.cpu.simd.memory import load, load_record, store_record, stream
from halfmax.backends.cpu.simd.types import Lanes, Stream, Vec


class Summary(NamedTuple):
    """All that must be known of a stretch of a row: a wide sum, and the level that sets its scale."""

    level: Vec
    high: Vec
    low: Vec
    top: Vec
    """If the op `omits_top`, the largest term, which is then not in the sum."""


class Summaries(NamedTuple):
    """Of an op with two components."""

    first: Summary
    second: Summary


class Scale(NamedTuple):
    """What a row's terms are measured against."""

    level: Vec
    frame: Frame


LEVEL, HIGH, LOW, TOP = range(4)
"""The columns of a summary, from its component's `job.summary_column` on."""
PENDING = MAX_NUMBERS_PER_ROW
SCALE = PENDING + 1
CONCLUSION = 2 * MAX_NUMBERS_PER_ROW


@kernel
def note(job: Job, column: int, lane: int, record: Any) -> None:
    """A vector, or a record of them."""
    store_record(_column(job, column), lane, TABLE_PITCH, record)


@kernel
def recall(job: Job, lanes: Lanes, column: int, lane: int) -> Vec:
    return load(lanes, _column(job, column), lane, lanes.width)


@kernel
def recall_record(job: Job, lanes: Lanes, kind: Any, column: int, lane: int) -> Any:
    return load_record(lanes, kind, _column(job, column), lane, TABLE_PITCH)


@kernel
def recall_for_row(job: Job, kind: Any, column: int, row: int) -> Any:
    """One row's record, in every lane."""
    return spread_lane(recall_record(job, job.lanes, kind, column, row), 0)


@kernel
def note_conclusion(job: Job, lane: int, conclusion: Any) -> None:
    note(job, CONCLUSION, lane, spread_lane(conclusion, 0) if job.is_split else conclusion)


@kernel
def note_for_part(job: Job, unit: Tile, part: int, lane: int, record: Any) -> None:
    """Keep a summary or a conclusion where all of a unit's threads can find it."""
    store_record(_part_slot(job, unit, part, lane), 0, job.width, record)


@kernel
def recall_for_part(job: Job, kind: Any, unit: Tile, part: int, lane: int) -> Any:
    return load_record(job.lanes, kind, _part_slot(job, unit, part, lane), 0, job.width)


@kernel
def _column(job: Job, column: int) -> Stream:
    return stream(job.compute, job.scratch + TABLES_AT + column * TABLE_PITCH * job.compute.itemsize)


@kernel
def _part_slot(job: Job, unit: Tile, part: int, lane: int) -> Stream:
    index = MAX_NUMBERS_PER_ROW * (part * lane_count(job, unit) + lane)
    return stream(job.compute, job.shared + SUMMARIES_AT + index * job.compute.itemsize)
