"""The kinds of row statistics.

Each `read`s a tile's values, names the `levels` whose maximum is the peak, gives the `terms` of its sums below a
peak, and says how those sums are `rebased` when the peak rises.
"""

import triton
import triton.language as tl

from halfmax.backends.gpu.kernels.elementary import Frame, change_of_frame, exp, finite, frame_at
from halfmax.backends.gpu.kernels.wide import Wide, plus, quotient, rounded, scaled, widen
from halfmax.backends.gpu.loops.axes import filled
from halfmax.backends.gpu.loops.job import Job, Numbers
from halfmax.backends.gpu.loops.summaries import Summary
from halfmax.backends.gpu.loops.tiles import Tile, load

HUGE = tl.constexpr(2.0**64)


class Exponentials:
    """The sum of exponentials, in the frame of the peak."""

    sum_count = values_held = 1

    @triton.jit
    def read(spec: tl.constexpr, job: Job, tile: Tile) -> tl.tuple:
        return (load(spec, job, tile, "first", float("-inf")),)

    @triton.jit
    def levels(spec: tl.constexpr, values: tl.tuple) -> tl.tensor:
        return values[0]

    @triton.jit
    def terms(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor, values: tl.tuple) -> tl.tuple:
        return (exp(spec, numbers, values[0], frame_at(spec, numbers, peak)),)

    @triton.jit
    def rebased(spec: tl.constexpr, numbers: Numbers, summary: Summary, peak: tl.tensor) -> tl.tuple:
        return (scaled(summary.sums[0], decline(spec, numbers, summary.peak, peak)),)


@triton.jit
def read_with_second(spec: tl.constexpr, job: Job, tile: Tile) -> tl.tuple:
    return load(spec, job, tile, "first", float("-inf")), load(spec, job, tile, "second", 0.0)


@triton.jit
def decline(spec: tl.constexpr, numbers: Numbers, old_peak: tl.tensor, new_peak: tl.tensor) -> tl.tensor:
    return change_of_frame(spec, numbers, frame_at(spec, numbers, old_peak), frame_at(spec, numbers, new_peak))


@triton.jit
def terms_apart(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor, values: tl.tuple) -> tl.tuple:
    is_peak = values[0] == peak
    return tl.where(is_peak, 0.0, exp(spec, numbers, values[0], frame_at(spec, numbers, peak))), is_peak


@triton.jit
def rebased_apart(spec: tl.constexpr, numbers: Numbers, summary: Summary, peak: tl.tensor) -> tl.tuple:
    below, ties = summary.sums[0], summary.sums[1]
    is_beaten = summary.peak < peak
    beaten = rounded(ties) * exp(spec, numbers, summary.peak, frame_at(spec, numbers, peak))
    below = plus(scaled(below, decline(spec, numbers, summary.peak, peak)), tl.where(is_beaten, beaten, 0.0))
    return below, Wide(tl.where(is_beaten, 0.0, ties.high), tl.where(is_beaten, 0.0, ties.low))


class PeakApart(Exponentials):
    """The sum of the exponentials below the peak, which so cannot round away beside it, and a count of those at it."""

    sum_count = 2
    terms = terms_apart
    rebased = rebased_apart


@triton.jit
def rest_of(spec: tl.constexpr, numbers: Numbers, summary: Summary) -> Wide:
    """The sum of exp((x - peak) / temperature) without one maximum, from the sums of `PeakApart`."""
    below = quotient(spec, summary.sums[0], widen(exp_of_peak(spec, numbers, summary.peak)))
    return plus(below, tl.where(summary.peak == float("-inf"), 0.0, rounded(summary.sums[1]) - 1.0))


@triton.jit
def exp_of_peak(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor) -> tl.tensor:
    return exp(spec, numbers, finite(spec, peak), frame_at(spec, numbers, peak))


@triton.jit
def log_ratio(numbers: Numbers, x: tl.tensor, peak: tl.tensor, less: tl.tensor) -> tl.tensor:
    """(x - peak) / temperature - less. The headroom keeps the difference finite if a temperature will shrink it."""
    return tl.fma(tl.fma(x, numbers.headroom, -peak * numbers.headroom), numbers.per_temperature, -less)


@triton.jit
def nan_if_infinite(peak: tl.tensor) -> tl.tensor:
    return peak - peak


@triton.jit
def plain_frame(shift: tl.tensor) -> Frame:
    return Frame(tl.full(shift.shape, 0, shift.dtype), shift)


class Gradients:
    """The sum of `dy`, twice: the second is scaled down, for rows where the first overflows. There is no peak."""

    sum_count = values_held = 2
    left_out = 0.0

    @triton.jit
    def read(spec: tl.constexpr, job: Job, tile: Tile) -> tl.tuple:
        return load(spec, job, tile, "first", 0.0), load(spec, job, tile, "second", 0.0)

    @triton.jit
    def levels(spec: tl.constexpr, values: tl.tuple) -> tl.tensor:
        return filled(spec.rows, spec.lanes, 0, spec.compute)

    @triton.jit
    def terms(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor, values: tl.tuple) -> tl.tuple:
        return gradient_terms(values[1])

    @triton.jit
    def rebased(spec: tl.constexpr, numbers: Numbers, summary: Summary, peak: tl.tensor) -> tl.tuple:
        return summary.sums


@triton.jit
def gradient_terms(terms: tl.tensor) -> tl.tuple:
    return terms, terms * (1 / HUGE)


@triton.jit
def gradient_total(spec: tl.constexpr, plain: Wide, shrunk: Wide) -> tl.tuple:
    """The sum times a factor that keeps it well within range, and that factor."""
    total = rounded(plain).to(spec.compute)
    if spec.may_overflow:
        is_safe = tl.abs(total) < HUGE
        return tl.where(is_safe, total, rounded(shrunk)), tl.where(is_safe, 1.0, 1 / HUGE).to(spec.compute)
    else:
        return total, tl.full((), 1, spec.compute)


@triton.jit
def unshrunk(result: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return result * tl.where(factor < 1.0, HUGE, 1.0)
