"""The kernels' entry points: the order in which a unit's tiles are summarised and finished."""

from typing import Any

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.loops.labels import is_one_ignored_row
from halfmax.backends.cpu.loops.operands import Tile, following, lane_count, load_per_row, tile_at, unit_tile
from halfmax.backends.cpu.loops.tables import note_conclusion, note_for_part, recall_for_part, recall_record
from halfmax.backends.cpu.runtime.interface import CONCLUDE, FINISH, SUMMARIZE, Task
from halfmax.backends.cpu.simd.jobs import Job, as_job
from halfmax.backends.cpu.simd.lanes import spread_lane
from halfmax.backends.cpu.simd.records import record_reader

task_at = record_reader(Task)


@kernel
def work(spec: Any, task_address: int) -> None:
    task = task_at(task_address, 0)
    first_unit, end_unit, stages = task.first_unit, task.end_unit, task.stages
    first_part, end_part = task.first_part, task.end_part
    job = as_job(spec, task.args, task.operands, task.scratch, task.shared)
    earlier = unit_tile(job, first_unit)
    unit, is_due = earlier, False
    for number in range(first_unit + 1, end_unit + 1):
        later = unit_tile(job, number)
        waits = job.overlaps & (number < end_unit) & (later.rows == unit.rows)
        job.schedule(job, following(unit, earlier, is_due), stages & ~FINISH if waits else stages, first_part, end_part)
        earlier, unit, is_due = unit, later, waits


@kernel
def short_rows(job: Job, tile: Tile, stages: int, first_part: int, end_part: int) -> None:
    """Rows of one block: every pass finds the tile still in the cache."""
    job.tiling.fetch(job, tile)
    job.op.summarize(job, tile)
    for lane in range(0, lane_count(job, tile), job.width):
        job.op.deliver(job, tile, lane, _conclusion(job, tile, lane, _summary(job, lane)))
    if job.has_full_result and stages & FINISH:
        job.finisher.finish(job, tile)


@kernel
def long_rows(job: Job, unit: Tile, stages: int, first_part: int, end_part: int) -> None:
    """Rows of many blocks. Where parts begin depends only on the length, so threads cannot change a bit."""
    start, end = span_of(job, first_part, end_part)
    if stages & SUMMARIZE and not is_one_ignored_row(job, unit):
        _summarize(job, unit, start, end)
    if stages & CONCLUDE:
        _conclude(job, unit)
    if job.has_full_result and stages & FINISH:
        if job.keeps_terms:  # They are in the frame of their own part, which is then one block.
            for part in range(first_part, end_part):
                _fetch_conclusions(job, unit, part, 0)
                _finish_afresh(job, tile_at(job, unit, part * job.block, end, 1))
        else:
            _fetch_conclusions(job, unit, 0, 0)
            finish_blocks(job, unit, start, end)


@kernel
def span_of(job: Job, first_part: int, end_part: int) -> tuple[int, int]:
    return first_part * job.part_length, min(end_part * job.part_length, job.length)


@kernel
def finish_blocks(job: Job, unit: Tile, start: int, end: int) -> None:
    while start < end:
        tile = tile_at(job, unit, start, end, job.blocks_at_once if job.is_folded else 1)
        _finish_afresh(job, tile)
        start += job.block * _blocks_in(job, tile)


@kernel
def _finish_afresh(job: Job, tile: Tile) -> None:
    job.finisher.fetch(job, tile)
    job.finisher.finish(job, tile)


@kernel
def _summarize(job: Job, unit: Tile, start: int, end: int) -> None:
    """Merge each block's summary into that of its part, one by one however many blocks make a tile."""
    while start < end:
        tile = tile_at(job, unit, start, end, job.blocks_at_once)
        if job.overlaps and unit.is_earlier_due:
            for block in range(_blocks_in(job, tile)):
                _fetch_conclusions(job, unit, start // job.block + block, block)
        job.tiling.fetch(job, tile)
        job.op.summarize(job, tile)
        for block in range(_blocks_in(job, tile)):
            part, within = divmod(start, job.part_length)
            for lane in range(0, lane_count(job, unit), job.width):
                summary = _summary(job, lane + block)
                summary = spread_lane(summary, 0) if job.is_split else summary
                if within:
                    summary = job.op.merge(job, recall_for_part(job, job.op.summary, unit, part, lane), summary)
                note_for_part(job, unit, part, lane, summary)
            start += job.block


@kernel
def _conclude(job: Job, unit: Tile) -> None:
    for lane in range(0, lane_count(job, unit), job.width):
        summary = recall_for_part(job, job.op.summary, unit, 0, lane)
        for part in range(1, job.parts):
            summary = job.op.merge(job, summary, recall_for_part(job, job.op.summary, unit, part, lane))
        conclusion = _conclusion(job, unit, lane, summary)
        if job.op.reduces:
            job.op.deliver(job, unit, lane, conclusion)
        else:  # After the last part's summary, where every thread can find it.
            note_for_part(job, unit, job.parts, lane, conclusion)


@kernel
def _fetch_conclusions(job: Job, unit: Tile, part: int, block: int) -> None:
    for lane in range(0, lane_count(job, unit), job.width):
        conclusion = recall_for_part(job, job.op.conclusion, unit, job.parts, lane)
        if job.keeps_terms:
            conclusion = job.op.for_part(job, conclusion, recall_for_part(job, job.op.summary, unit, part, lane))
        note_conclusion(job, lane + block, conclusion)


@kernel
def _blocks_in(job: Job, tile: Tile) -> int:
    return tile.rows if job.is_split else 1


@kernel
def _summary(job: Job, lane: int) -> Any:
    return recall_record(job, job.lanes, job.op.summary, 0, lane)


@kernel
def _conclusion(job: Job, tile: Tile, lane: int, summary: Any) -> Any:
    return job.op.conclude(job, summary, load_per_row(job, tile, lane, job.upstream))
