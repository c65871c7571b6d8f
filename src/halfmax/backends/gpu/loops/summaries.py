"""Building a row's summary from tiles, lanes and parts, whichever sums the op keeps."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.kernels.wide import Wide, add, either, widen
from halfmax.backends.gpu.loops.axes import LANES, REPEATS, SLOTS, filled, numbered
from halfmax.backends.gpu.loops.job import Job
from halfmax.backends.gpu.loops.sums import sum_each_lane, sum_each_row, sum_lanes
from halfmax.backends.gpu.loops.tiles import row_numbers


class Summary(NamedTuple):
    peak: Any
    """It passes over NaN, which shows in the sums."""
    sums: Any


@triton.jit
def summarize_rows(spec: tl.constexpr, job: Job, values: tl.tuple) -> Summary:
    """Of a tile that holds whole rows."""
    peak = tl.max(_peak_of_each_lane(spec, values), LANES, keep_dims=True)
    terms = spec.op.terms(spec, job.numbers, peak, values)
    return Summary(peak, [sum_each_row(spec, each) for each in terms])


@triton.jit
def empty_lanes(spec: tl.constexpr, lanes: tl.constexpr) -> Summary:
    zero = widen(filled(spec.rows, lanes, 0, spec.accumulator))
    return Summary(filled(spec.rows, lanes, float("-inf"), spec.compute), [zero for _ in tl.tuple(spec.each_sum)])


@triton.jit
def absorb(spec: tl.constexpr, job: Job, lanes: Summary, values: tl.tuple) -> Summary:
    """Add a tile to each lane's own summary, so that threads need not meet inside a loop."""
    peak = tl.maximum(lanes.peak, _peak_of_each_lane(spec, values))
    before = spec.op.rebased(spec, job.numbers, lanes, peak)
    terms = spec.op.terms(spec, job.numbers, peak, values)
    return Summary(peak, [add(before[each], sum_each_lane(spec, terms[each])) for each in tl.tuple(spec.each_sum)])


@triton.jit
def merge_lanes(spec: tl.constexpr, job: Job, lanes: Summary) -> Summary:
    peak = tl.max(lanes.peak, LANES, keep_dims=True)
    sums = spec.op.rebased(spec, job.numbers, lanes, peak)
    return Summary(peak, [sum_lanes(spec, each) for each in sums])


@triton.jit
def with_part(spec: tl.constexpr, parts: Summary, part: tl.tensor, summary: Summary) -> Summary:
    """`parts`, which has a lane for each part of a row, with `summary` in the lane of this one."""
    here = numbered(LANES, spec.most_parts) == part
    sums = [either(here, summary.sums[each], parts.sums[each]) for each in tl.tuple(spec.each_sum)]
    return Summary(tl.where(here, summary.peak, parts.peak), sums)


@triton.jit
def save_part(
    spec: tl.constexpr, job: Job, scratch: tl.tensor, unit: tl.tensor, part: tl.tensor, summary: Summary
) -> None:
    first, step = _scratch_of(spec, job, scratch, unit)
    tl.store(first + part, summary.peak)
    for each in tl.static_range(len(summary.sums)):
        tl.store(first + (2 * each + 1) * step + part, summary.sums[each].high)
        tl.store(first + (2 * each + 2) * step + part, summary.sums[each].low)


@triton.jit
def saved_parts(spec: tl.constexpr, job: Job, scratch: tl.tensor, unit: tl.tensor) -> Summary:
    """What `with_part` would have built."""
    first, step = _scratch_of(spec, job, scratch, unit)
    parts = numbered(LANES, spec.most_parts)
    peaks, exist = first + parts, parts < job.sizes.parts
    sums = [_saved_sum(spec, peaks + (2 * each + 1) * step, step, exist) for each in tl.tuple(spec.each_sum)]
    return Summary(tl.load(peaks, exist, float("-inf")), sums)


@triton.jit
def _saved_sum(spec: tl.constexpr, highs: tl.tensor, step: tl.tensor, exist: tl.tensor) -> Wide:
    high, low = tl.load(highs, exist, 0.0), tl.load(highs + step, exist, 0.0)
    return Wide(high.to(spec.accumulator), low.to(spec.accumulator))


@triton.jit
def _scratch_of(spec: tl.constexpr, job: Job, scratch: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """Each row's first number, and the step to its next field. The axes are (unit, field, row, part)."""
    step = job.sizes.parts * spec.rows
    return scratch + unit.to(tl.int64) * spec.summary_fields * step + row_numbers(spec) * job.sizes.parts, step


@triton.jit
def _peak_of_each_lane(spec: tl.constexpr, values: tl.tuple) -> tl.tensor:
    return tl.max(tl.max(spec.op.levels(spec, values), REPEATS, keep_dims=True), SLOTS, keep_dims=True)
