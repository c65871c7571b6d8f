"""Each row's target class: whether it counts, and reading or writing the one element that it names.

A whole unit is done in one tight loop, so that its cache misses overlap.
"""

from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.job import IGNORED_AT, OUTSIDE_AT, TARGET_LOGITS_AT, TARGET_RESULTS_AT, TARGET_WEIGHTS_AT
from halfmax.backends.cpu.loops.operands import (
    ACROSS,
    ALONG,
    FOLD,
    Tile,
    fold_size,
    padded_rows,
    per_row_address,
    stride,
)
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.lanes import first_lanes
from halfmax.backends.cpu.simd.memory import load, load_flags, store, stream
from halfmax.backends.cpu.simd.system import copy_bytes, read_integer, write_flag
from halfmax.backends.cpu.simd.types import Flags, Vec


class Targets(NamedTuple):
    logit: Vec
    weight: Vec
    ignored: Flags
    outside: Flags
    """Whether the index names no element of the row."""


@kernel
def gather_targets(job: Job, unit: Tile) -> None:
    """Bring each row's target to scratch, where `targets_of` finds it."""
    if not job.index.itemsize:
        return
    for inner in range(fold_size(job)):
        first_lane = inner * padded_rows(job, unit)
        indices = per_row_address(job, unit, first_lane, job.index.slot)
        for row in range(unit.rows):
            lane, index = first_lane + row, _index(job, indices, row)
            is_outside = (index < 0) | (index >= job.length)
            write_flag(job.scratch + IGNORED_AT + lane, index == job.ignore_index)
            write_flag(job.scratch + OUTSIDE_AT + lane, is_outside)
            index = 0 if is_outside else index
            logits, size = job.scratch + TARGET_LOGITS_AT, job.logits.itemsize
            copy_bytes(logits + lane * size, _element(job, unit, job.logits, inner, row, index), size)
            weights, size = job.scratch + TARGET_WEIGHTS_AT, 0 if job.op.sums else job.weight.itemsize
            copy_bytes(weights + lane * size, _element(job, unit, job.weight, inner, row, index), size)


@kernel
def targets_of(job: Job, lane: int) -> Targets:
    logit = load(job.lanes, stream(job.logits.storage, job.scratch + TARGET_LOGITS_AT), lane, job.width)
    weight = load(job.lanes, stream(job.weight.storage, job.scratch + TARGET_WEIGHTS_AT), lane, job.width)
    count = job.width if job.index.itemsize else 0
    return Targets(logit, weight, _flags(job, IGNORED_AT + lane, count), _flags(job, OUTSIDE_AT + lane, count))


@kernel
def note_target_results(job: Job, lane: int, values: Vec) -> None:
    store(stream(job.result.storage, job.scratch + TARGET_RESULTS_AT), lane, job.width, values)


@kernel
def scatter_target_results(job: Job, tile: Tile) -> None:
    """Store each row's noted result at its target, if that lies in the tile."""
    size = job.result.itemsize
    for inner in range(fold_size(job)):
        first_lane = inner * padded_rows(job, tile)
        indices = per_row_address(job, tile, first_lane, job.index.slot)
        results = job.scratch + TARGET_RESULTS_AT + first_lane * size
        for row in range(tile.rows):
            index = _index(job, indices, row)
            if tile.start <= index < tile.start + tile.length:
                copy_bytes(_element(job, tile, job.result, inner, row, index), results + row * size, size)


@kernel
def is_one_ignored_row(job: Job, tile: Tile) -> bool:
    if job.index.itemsize and tile.rows == 1 and not job.is_folded:
        return _index(job, per_row_address(job, tile, 0, job.index.slot), 0) == job.ignore_index
    return False


@kernel
def _flags(job: Job, at: int, count: int) -> Flags:
    flags = load_flags(job.lanes, stream(job.flag_storage, job.scratch + at), 0, job.width)
    return first_lanes(job.lanes, count) & flags


@kernel
def _index(job: Job, indices: int, row: int) -> int:
    return read_integer(job.index, indices + row * stride(job, ACROSS, job.index.slot))


@kernel
def _element(job: Job, tile: Tile, operand: Any, inner: int, row: int, index: int) -> int:
    start = tile.origins[operand.slot] + inner * stride(job, FOLD, operand.slot)
    return start + row * stride(job, ACROSS, operand.slot) + index * stride(job, ALONG, operand.slot)
