"""The kinds of row statistics. `summarize` leaves a summary of each of a tile's rows in the table."""

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.kernels.elementary import change_of_frame, finite, frame_at, log1p
from halfmax.backends.cpu.kernels.exact import add_to_wide, add_wide
from halfmax.backends.cpu.kernels.op import Op
from halfmax.backends.cpu.loops.operands import Tile, following, lane_count, rows_from
from halfmax.backends.cpu.loops.tables import HIGH, LEVEL, SCALE, Scale, Summaries, Summary, note, recall
from halfmax.backends.cpu.simd.arithmetic import fma, maximum, minimum, splat, where
from halfmax.backends.cpu.simd.jobs import Job, as_component
from halfmax.backends.cpu.simd.lanes import all_true, first_lanes
from halfmax.backends.cpu.simd.types import Vec

HUGE = 2.0**64


class Exponentials(Op):
    """The level is the maximum, and the sum is of exponentials in its frame.

    A tile is *far* if a frame has an offset. Most are not, and their terms are spared the subtraction.
    """

    has_peaks = True
    padding = -float("inf")

    @kernel
    def level(job: Job, x: Vec, _: Vec) -> Vec:
        return x

    @kernel
    def summarize(job: Job, tile: Tile) -> None:
        job.tiling.peaks(job, tile)
        is_far = False
        for lane in range(0, lane_count(job, tile), job.width):
            peak = recall(job, job.lanes, job.summary_column + LEVEL, lane)
            frame = frame_at(job, peak)
            note(job, SCALE, lane, Scale(finite(job, peak), frame))
            if not all_true(frame.offset == 0.0):
                is_far |= not all_true(_of_rows(job, tile, lane, frame.offset) == 0.0)
        job.tiling.sums(job, tile, is_far)

    @kernel
    def term(job: Job, scale: Scale, is_far: bool, x: Vec, _: Vec) -> Vec:
        if is_far:  # Beside +inf the sum stays a number, unless the row has a NaN.
            x = minimum(job.largest, x) - scale.frame.offset
        return job.exp(job, x, scale.frame)

    @kernel
    def merge(job: Job, a: Summary, b: Summary) -> Summary:
        peak = maximum(a.level, b.level)
        frame = frame_at(job, peak)
        for_a = change_of_frame(job, frame_at(job, a.level), frame)
        for_b = change_of_frame(job, frame_at(job, b.level), frame)
        high, low = b.high * for_b, b.low * for_b
        if job.op.omits_top:
            high, low = add_to_wide(high, low, minimum(a.top * for_a, b.top * for_b))
        high, low = add_wide(a.high * for_a, a.low * for_a, high, low)
        return Summary(peak, high, low, maximum(a.top * for_a, b.top * for_b))


@kernel
def rest_of(job: Job, summary: Summary) -> tuple[Vec, Vec]:
    """The wide sum of exp(x - max), from a summary that omits the top."""
    top = maximum(summary.top, 0.5)  # It is less only if the row is all -inf.
    per_top = 1.0 / top
    rest = summary.high * per_top
    return rest, (job.exact_fma(-rest, top, summary.high) + summary.low) * per_top


@kernel
def log_of_sum(job: Job, summary: Summary) -> Vec:
    """logsumexp - max."""
    high, low = rest_of(job, summary)
    return log1p(job, high, low)


@kernel
def log_probability(job: Job, x: Vec, peak_times_headroom: Vec, log_sum: Vec) -> Vec:
    return fma(fma(x, job.headroom, -peak_times_headroom), job.per_temperature, -log_sum)


@kernel
def nan_if_infinite(peak: Vec) -> Vec:
    return peak - peak


class Gradients(Op):
    """The sum is of `weighted(y, dy * level)`. The level is 1, or in a *far* tile tiny where sums may overflow."""

    overlaps = True
    prefetches = False

    @kernel
    def summarize(job: Job, tile: Tile) -> None:
        is_far = False
        while True:
            job.tiling.sums(job, tile, is_far)
            if is_far or not _note_levels(job, tile):
                return
            tile, is_far = following(tile, tile, False), True

    @kernel
    def term(job: Job, scale: Scale, is_far: bool, y: Vec, dy: Vec) -> Vec:
        if job.may_overflow and is_far:  # Even a product with 1 would flush a subnormal, because of another row.
            dy = where(scale.level < 1.0, dy * scale.level, dy)
        return job.op.weighted(y, dy)

    @kernel
    def merge(job: Job, a: Summary, b: Summary) -> Summary:
        level = minimum(a.level, b.level)
        for_a, for_b = where(level < a.level, 1 / HUGE, 1.0), where(level < b.level, 1 / HUGE, 1.0)
        high, low = add_wide(a.high * for_a, a.low * for_a, b.high * for_b, b.low * for_b)
        return Summary(level, high, low, level)


@kernel
def _note_levels(job: Job, tile: Tile) -> bool:
    """Returns whether any is not 1."""
    least = splat(job.lanes, 1.0)
    for lane in range(0, lane_count(job, tile), job.width):
        level = splat(job.lanes, 1.0)
        if job.may_overflow:
            total = _of_rows(job, tile, lane, recall(job, job.lanes, job.summary_column + HIGH, lane))
            level = where(abs(total) < HUGE, 1.0, 1 / HUGE)
            note(job, SCALE, lane, level)
        note(job, job.summary_column + LEVEL, lane, level)
        least = minimum(least, level)
    return not all_true(least == 1.0)


@kernel
def _of_rows(job: Job, tile: Tile, lane: int, values: Vec) -> Vec:
    """With 0 in the lanes that hold no row."""
    return where(first_lanes(job.lanes, rows_from(job, tile, lane)), values, 0.0)


class Both(Op):
    """The statistics of an op's two `components`: exponentials of the first input, and a sum of the second."""

    padding = -float("inf")
    summary = Summaries

    @kernel
    def summarize(job: Job, tile: Tile) -> None:
        first, second = as_component(job, job.first_component), as_component(job, job.second_component)
        first.op.summarize(first, tile)
        second.op.summarize(second, tile)

    @kernel
    def merge(job: Job, a: Summaries, b: Summaries) -> Summaries:
        first, second = as_component(job, job.first_component), as_component(job, job.second_component)
        return Summaries(first.op.merge(first, a.first, b.first), second.op.merge(second, a.second, b.second))
