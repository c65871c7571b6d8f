"""The kernels' entry points: the order in which a unit's tiles are summarised and finished."""

from typing import Any

from halfmax.cpu.compiler.functions import kernel
from halfmax.cpu.job import CONCLUDE, FINISH, SUMMARIES_AT, SUMMARIZE
from halfmax.cpu.kernels.columns import group_count
from halfmax.cpu.kernels.elementary import change_of_frame, frame_at
from halfmax.cpu.kernels.operands import Tile, unit_tile
from halfmax.cpu.kernels.ops import Row
from halfmax.cpu.kernels.statistics import Summary
from halfmax.cpu.vectors.jobs import Job, as_job
from halfmax.cpu.vectors.memory import load, store, stream
from halfmax.cpu.vectors.types import Stream


@kernel
def work(
    spec: Any,
    header: int,
    operands: int,
    scratch: int,
    shared: int,
    first_unit: int,
    end_unit: int,
    stages: int,
    first_part: int,
    end_part: int,
) -> None:
    job = as_job(spec, header, operands, scratch, shared)
    for unit in range(first_unit, end_unit):
        job.schedule(job, unit_tile(job, unit), stages, first_part, end_part)


@kernel
def short_rows(job: Job, tile: Tile, stages: int, first_part: int, end_part: int) -> None:
    """Rows of one block: every pass finds the tile still in the cache."""
    job.tiling.fetch(job, tile)
    for group in range(group_count(job, tile)):
        job.finish(job, tile, group, job.op.conclude(job, job.op.summarize(job, tile, group)))
    job.deliver(job, tile)


@kernel
def long_rows(job: Job, unit: Tile, stages: int, first_part: int, end_part: int) -> None:
    """Rows of many blocks. Where parts begin depends only on the length, so threads cannot change a bit."""
    if stages & SUMMARIZE:
        for part in range(first_part, end_part):
            _summarize_part(job, unit, part)
    if stages & CONCLUDE:
        _conclude(job, unit)
    if stages & FINISH and not job.reduces:
        for part in range(first_part, end_part):
            _finish_part(job, unit, part)


@kernel
def _summarize_part(job: Job, unit: Tile, part: int) -> None:
    start = part * job.part_length
    while start < min((part + 1) * job.part_length, job.length):
        tile = _block_at(job, unit, start)
        job.tiling.fetch(job, tile)
        for group in range(group_count(job, tile)):
            summary, slot = job.op.summarize(job, tile, group), _slot(job, unit, part, group)
            if start > part * job.part_length:
                summary = job.op.merge(job, _recall(job, slot), summary)
            _note(job, slot, summary)
        start += job.block


@kernel
def _conclude(job: Job, unit: Tile) -> None:
    for group in range(group_count(job, unit)):
        summary = _recall(job, _slot(job, unit, 0, group))
        for part in range(1, job.parts):
            summary = job.op.merge(job, summary, _recall(job, _slot(job, unit, part, group)))
        row = job.op.conclude(job, summary)
        _note(job, _slot(job, unit, job.parts, group), Summary(row.level, row.value, row.value))
        if job.reduces:
            job.finish(job, unit, group, row)


@kernel
def _finish_part(job: Job, unit: Tile, part: int) -> None:
    start = part * job.part_length
    while start < min((part + 1) * job.part_length, job.length):
        tile = _block_at(job, unit, start)
        job.tiling.fetch(job, tile)
        for group in range(group_count(job, tile)):
            level, value, _ = _recall(job, _slot(job, unit, job.parts, group))
            if job.keeps_terms:  # They are in the frame of their own part, which is then one block.
                own_level = _recall(job, _slot(job, unit, part, group)).level
                value *= change_of_frame(job, frame_at(job, own_level), frame_at(job, level))
            job.finish(job, tile, group, Row(level, value))
        job.deliver(job, tile)
        start += job.block


@kernel
def _block_at(job: Job, unit: Tile, start: int) -> Tile:
    return Tile(unit.origins, unit.rows, start, min(job.block, job.length - start))


@kernel
def _slot(job: Job, unit: Tile, part: int, group: int) -> Stream:
    """Room for one summary. The part after the last holds the conclusions."""
    index = 3 * job.width * (part * group_count(job, unit) + group)
    return stream(job.lanes, job.compute, job.shared + SUMMARIES_AT + index * job.compute.itemsize)


@kernel
def _note(job: Job, slot: Stream, summary: Summary) -> None:
    store(slot, 0, job.width, summary.level)
    store(slot, job.width, job.width, summary.high)
    store(slot, 2 * job.width, job.width, summary.low)


@kernel
def _recall(job: Job, slot: Stream) -> Summary:
    lanes, width = job.lanes, job.width
    return Summary(load(lanes, slot, 0, width), load(lanes, slot, width, width), load(lanes, slot, 2 * width, width))
