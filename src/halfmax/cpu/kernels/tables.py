"""Per-row numbers that wait in scratch between passes. In every vector here, each lane is another row."""

from typing import Any, NamedTuple

from halfmax.cpu.compiler.functions import kernel
from halfmax.cpu.job import CONCLUSIONS_AT, MOST_NUMBERS_PER_ROW, MOST_TILE_ROWS, SUMMARIES_AT
from halfmax.cpu.kernels.operands import Tile, group_count
from halfmax.cpu.vectors.jobs import Job
from halfmax.cpu.vectors.memory import load_record, store_record, stream
from halfmax.cpu.vectors.types import Lanes, Stream, Vec

_PITCH = MOST_TILE_ROWS + 64  # Not a power of two, which would put all of a row's numbers in one cache set.


class Summary(NamedTuple):
    """All that must be known of a stretch of a row: a wide sum, and the level that sets its scale."""

    level: Vec
    high: Vec
    low: Vec


class Conclusion(NamedTuple):
    """What an op's finisher needs to know of a whole row. For a reduction, `value` is the result."""

    value: Vec
    level: Vec
    shift: Vec
    factor: Vec


@kernel
def only(value: Vec) -> Conclusion:
    return Conclusion(value, value, value, value)


@kernel
def note_for_part(job: Job, unit: Tile, part: int, group: int, record: Any) -> None:
    """Keep a summary or a conclusion where all of a unit's threads can find it."""
    store_record(_part_slot(job, unit, part, group), 0, job.width, record)


@kernel
def recall_for_part(job: Job, kind: Any, unit: Tile, part: int, group: int) -> Any:
    return load_record(job.lanes, kind, _part_slot(job, unit, part, group), 0, job.width)


@kernel
def add_to_part(job: Job, unit: Tile, part: int, group: int, start: int, summary: Any) -> None:
    """Merge the summary of the block at `start` into that of its part."""
    if start > part * job.part_length:
        summary = job.op.merge(job, recall_for_part(job, job.op.summary, unit, part, group), summary)
    note_for_part(job, unit, part, group, summary)


@kernel
def note_for_rows(job: Job, row: int, record: Any) -> None:
    """Keep a record for the rows from `row` on, in a table of this thread's that can be read from any row."""
    store_record(stream(job.compute, job.scratch + CONCLUSIONS_AT), row, _PITCH, record)


@kernel
def recall_for_rows(job: Job, lanes: Lanes, kind: Any, row: int) -> Any:
    return load_record(lanes, kind, stream(job.compute, job.scratch + CONCLUSIONS_AT), row, _PITCH)


@kernel
def note_conclusion(job: Job, tile: Tile, group: int, conclusion: Conclusion) -> None:
    note_for_rows(job, group * job.width, conclusion)


@kernel
def _part_slot(job: Job, unit: Tile, part: int, group: int) -> Stream:
    index = MOST_NUMBERS_PER_ROW * job.width * (part * group_count(job, unit) + group)
    return stream(job.compute, job.shared + SUMMARIES_AT + index * job.compute.itemsize)
