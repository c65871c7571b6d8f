"""Per-row numbers that wait in scratch between passes. In every vector here, each lane is another row."""

from typing import NamedTuple

from halfmax.cpu.compiler.functions import kernel
from halfmax.cpu.job import CONCLUSIONS_AT, MOST_TILE_ROWS, SUMMARIES_AT
from halfmax.cpu.kernels.operands import Tile, group_count
from halfmax.cpu.vectors.jobs import Job
from halfmax.cpu.vectors.memory import load, store, stream
from halfmax.cpu.vectors.types import Lanes, Stream, Vec


class Summary(NamedTuple):
    """All that must be known of a stretch of a row: a wide sum, and the level that sets its scale."""

    level: Vec
    high: Vec
    low: Vec


class Conclusion(NamedTuple):
    """What an op's finisher needs to know of a whole row."""

    value: Vec
    level: Vec
    shift: Vec


@kernel
def note_summary(job: Job, unit: Tile, part: int, group: int, summary: tuple[Vec, Vec, Vec]) -> None:
    _note(job, _summary_slot(job, unit, part, group), 0, job.width, summary)


@kernel
def recall_summary(job: Job, unit: Tile, part: int, group: int) -> Summary:
    level, high, low = _recall(job.lanes, _summary_slot(job, unit, part, group), 0, job.width)
    return Summary(level, high, low)


@kernel
def add_to_part(job: Job, unit: Tile, part: int, group: int, start: int, summary: Summary) -> None:
    """Merge the summary of the block at `start` into that of its part."""
    if start > part * job.part_length:
        summary = job.op.merge(job, recall_summary(job, unit, part, group), summary)
    note_summary(job, unit, part, group, summary)


@kernel
def note_conclusion(job: Job, tile: Tile, group: int, conclusion: Conclusion) -> None:
    note_for_rows(job, group * job.width, conclusion)


@kernel
def recall_conclusion(job: Job, lanes: Lanes, row: int) -> Conclusion:
    value, level, shift = recall_for_rows(job, lanes, row)
    return Conclusion(value, level, shift)


@kernel
def note_for_rows(job: Job, row: int, vectors: tuple[Vec, Vec, Vec]) -> None:
    """Keep three numbers a row, from `row` on, in a table of this thread's that can be read from any row."""
    _note(job, stream(job.compute, job.scratch + CONCLUSIONS_AT), row, _PITCH, vectors)


@kernel
def recall_for_rows(job: Job, lanes: Lanes, row: int) -> tuple[Vec, Vec, Vec]:
    return _recall(lanes, stream(job.compute, job.scratch + CONCLUSIONS_AT), row, _PITCH)


_PITCH = MOST_TILE_ROWS + 64  # Not a power of two, which would put a row's three numbers in one cache set.


@kernel
def _summary_slot(job: Job, unit: Tile, part: int, group: int) -> Stream:
    index = 3 * job.width * (part * group_count(job, unit) + group)
    return stream(job.compute, job.shared + SUMMARIES_AT + index * job.compute.itemsize)


@kernel
def _note(job: Job, table: Stream, index: int, pitch: int, vectors: tuple[Vec, Vec, Vec]) -> None:
    store(table, index, job.width, vectors[0])
    store(table, index + pitch, job.width, vectors[1])
    store(table, index + 2 * pitch, job.width, vectors[2])


@kernel
def _recall(lanes: Lanes, table: Stream, index: int, pitch: int) -> tuple[Vec, Vec, Vec]:
    first, second = load(lanes, table, index, lanes.width), load(lanes, table, index + pitch, lanes.width)
    return first, second, load(lanes, table, index + 2 * pitch, lanes.width)
