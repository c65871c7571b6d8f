"""The ops. Each `conclude`s a few numbers from a row's summary, and stores them or uses them to `finish` a tile."""

import triton
import triton.language as tl

from halfmax.backends.gpu.kernels.elementary import exp, exponent_of, frame_at, log1p, power_of_two
from halfmax.backends.gpu.kernels.statistics import (
    Exponentials,
    Gradients,
    PeakApart,
    decline,
    gradient_terms,
    gradient_total,
    log_ratio,
    nan_if_infinite,
    plain_frame,
    read_with_second,
    rest_of,
    unshrunk,
)
from halfmax.backends.gpu.kernels.wide import Wide, quotient, rounded, scaled, widen
from halfmax.backends.gpu.loops.job import Job, Numbers
from halfmax.backends.gpu.loops.summaries import Summary
from halfmax.backends.gpu.loops.tiles import Rows, Tile, load_per_row, store_per_row


class Softmax(Exponentials):
    left_out = 0.0

    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> tl.tuple:
        return frame_at(spec, job.numbers, summary.peak), _normaliser(spec, summary)

    @triton.jit
    def finish(spec: tl.constexpr, job: Job, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        frame, normaliser = row
        return _times(spec, exp(spec, job.numbers, values[0], frame), normaliser)


class LogSoftmax(PeakApart):
    left_out = float("-inf")

    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> tl.tuple:
        return summary.peak, log1p(spec, rest_of(spec, job.numbers, summary)) + nan_if_infinite(summary.peak)

    @triton.jit
    def finish(spec: tl.constexpr, job: Job, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        peak, log_of_sum = row
        return log_ratio(job.numbers, values[0], peak, log_of_sum)


class LogSumExp(PeakApart):
    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> None:
        store_per_row(spec, job, rows, "out", summary.peak + log1p(spec, rest_of(spec, job.numbers, summary)))


class SoftmaxBackward(Gradients):
    @triton.jit
    def terms(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor, values: tl.tuple) -> tl.tuple:
        return gradient_terms(values[0] * values[1])

    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> tl.tuple:
        return gradient_total(spec, summary.sums[0], summary.sums[1])

    @triton.jit
    def finish(spec: tl.constexpr, job: Job, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        y, dy = values
        total, factor = row
        return unshrunk(y * tl.fma(dy, factor, -total), factor)


class LogSoftmaxBackward(Gradients):
    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> tl.tuple:
        # exp(y) takes over the sum's exponent, so it leaves the range only where their product does.
        total, factor = gradient_total(spec, summary.sums[0], summary.sums[1])
        shift = tl.minimum(1.0 - exponent_of(spec, total), spec.bias - 1.0)
        return total * power_of_two(spec, shift), factor, shift

    @triton.jit
    def finish(spec: tl.constexpr, job: Job, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        y, dy = values
        mantissa, factor, shift = row
        if spec.is_precise:  # Beyond this, its exponent field would wrap round.
            y = tl.minimum(y, (shift + (spec.bias + 1.0)) * job.numbers.per_rate, tl.PropagateNan.ALL)
        return unshrunk(tl.fma(exp(spec, job.numbers, y, plain_frame(shift)), -mantissa, dy * factor), factor)


class LogSoftmaxGradient(Exponentials):
    """dy - softmax(x) * sum(dy): the backward op, from the logits."""

    sum_count, values_held = 3, 2
    left_out = 0.0
    read = read_with_second

    @triton.jit
    def terms(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor, values: tl.tuple) -> tl.tuple:
        plain, shrunk = gradient_terms(values[1])
        return exp(spec, numbers, values[0], frame_at(spec, numbers, peak)), plain, shrunk

    @triton.jit
    def rebased(spec: tl.constexpr, numbers: Numbers, summary: Summary, peak: tl.tensor) -> tl.tuple:
        exponentials, plain, shrunk = summary.sums
        return scaled(exponentials, decline(spec, numbers, summary.peak, peak)), plain, shrunk

    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> tl.tuple:
        total, factor = gradient_total(spec, summary.sums[1], summary.sums[2])
        return frame_at(spec, job.numbers, summary.peak), total * rounded(_normaliser(spec, summary)), factor

    @triton.jit
    def finish(spec: tl.constexpr, job: Job, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        x, dy = values
        frame, share, factor = row
        return unshrunk(tl.fma(exp(spec, job.numbers, x, frame), -share, dy * factor), factor)


class LogSumExpGradient(Softmax):
    """softmax(x) times its row's upstream gradient."""

    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> tl.tuple:
        upstream = load_per_row(spec, job, rows, "second")
        return frame_at(spec, job.numbers, summary.peak), _normaliser(spec, summary), upstream

    @triton.jit
    def finish(spec: tl.constexpr, job: Job, tile: Tile, values: tl.tuple, row: tl.tuple) -> tl.tensor:
        frame, normaliser, upstream = row
        return _times(spec, exp(spec, job.numbers, values[0], frame), normaliser) * upstream


@triton.jit
def _normaliser(spec: tl.constexpr, summary: Summary) -> Wide:
    return quotient(spec, widen(1.0 + nan_if_infinite(summary.peak)), summary.sums[0])


@triton.jit
def _times(spec: tl.constexpr, term: tl.tensor, normaliser: Wide) -> tl.tensor:
    """With one float for the normaliser, a term that is the whole sum would not always give exactly 1."""
    if spec.is_precise:
        return tl.fma(term, normaliser.high, term * normaliser.low)
    else:
        return term * normaliser.high
