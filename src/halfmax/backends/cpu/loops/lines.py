"""Reading, finishing and writing the vectors of a line, for every tiling.

A loop takes a *bundle* of four vectors at a time, and then single vectors, the last of which may be partial.
A bundle's instructions come out interleaved, which hides their latency better than unrolling does.
"""

from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.kernels.elementary import capped
from halfmax.backends.cpu.loops.operands import Line
from halfmax.backends.cpu.simd.arithmetic import fma, where
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.lanes import first_lanes
from halfmax.backends.cpu.simd.memory import load, load_flags, prefetch, store
from halfmax.backends.cpu.simd.types import Lanes, Stream, Vec


class Upcoming(NamedTuple):
    """The memory to ask for while a line is worked on, element for element."""

    first: Stream
    second: Stream
    out: Stream


@kernel
def sweep(job: Job, step: Any, line: Line, length: int, upcoming: Upcoming, given: Any) -> None:
    """Call `step(job, lanes, line, index, count, given)` for each bundle or vector of a line."""
    index = 0
    while index + job.bundle.width <= length:
        ask_for(job, job.bundle, upcoming, index)
        step(job, job.bundle, line, index, job.bundle.width, given)
        index += job.bundle.width
    while index + job.width <= length:
        step(job, job.lanes, line, index, job.width, given)
        index += job.width
    if line.is_final and index < length:  # Staged vectors are all whole.
        step(job, job.lanes, line, index, length - index, given)


@kernel
def ask_for(job: Job, lanes: Lanes, upcoming: Upcoming, index: int) -> None:
    if job.op.prefetches or (job.has_scattered_lines and not job.tiling.is_packed_along):
        prefetch(lanes, upcoming.first, index)
        prefetch(lanes, upcoming.second, index)
        if job.has_full_result:
            prefetch(lanes, upcoming.out, index)


@kernel
def read(job: Job, lanes: Lanes, line: Line, index: int, count: int) -> tuple[Vec, Vec]:
    """Both inputs, with the op's padding in place of what is masked or past `count`."""
    is_counted = first_lanes(lanes, count) & load_flags(lanes, line.mask, index, count)
    first, second = load(lanes, line.first, index, count), _second(job, lanes, line, index, count)
    if job.caps and job.op.sums and line.is_final:  # A gradient caps for itself, since it needs the slope too.
        first = capped(job, first)[0]
    return where(is_counted, first, job.op.padding), where(is_counted, second, 0.0)


@kernel
def level_at(job: Job, lanes: Lanes, line: Line, index: int, count: int) -> Vec:
    first, second = read(job, lanes, line, index, count)
    return job.op.level(job, first, second)


@kernel
def term_at(job: Job, lanes: Lanes, line: Line, index: int, count: int, scale: Any, is_far: bool, kept: Stream) -> Vec:
    first, second = read(job, lanes, line, index, count)
    term = job.op.term(job, scale, is_far, first, second)
    if job.keeps_terms:
        store(kept, index, lanes.width, term)
    return term


@kernel
def finish_at(job: Job, lanes: Lanes, line: Line, index: int, count: int, row: Any, kept: Stream) -> None:
    first = load(lanes, kept, index, lanes.width) if job.keeps_terms else load(lanes, line.first, index, count)
    write(job, lanes, line, index, count, job.op.finish(job, row, first, _second(job, lanes, line, index, count)))


@kernel
def write(job: Job, lanes: Lanes, line: Line, index: int, count: int, result: Vec) -> None:
    result = where(load_flags(lanes, line.mask, index, count), result, job.op.left_out)
    if job.scales and line.is_final:
        result *= job.alpha
    if job.blends and line.is_final:
        result = fma(load(lanes, line.out, index, count), job.beta, result)
    store(line.out, index, count, result)


@kernel
def mixed(job: Job, soft: Vec, weight: Vec) -> Vec:
    """A loss's q."""
    smoothed = fma(soft, job.keep, job.spread)
    return smoothed * weight if job.weight.itemsize else smoothed


@kernel
def _second(job: Job, lanes: Lanes, line: Line, index: int, count: int) -> Vec:
    second = load(lanes, line.second, index, count)
    if job.cross.itemsize and line.is_final:
        return mixed(job, second, load(lanes, line.weight, index, count))
    return second
