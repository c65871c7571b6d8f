"""sum(b * exp(x)), for weights `b` of any sign and size."""

import triton
import triton.language as tl

from halfmax.backends.gpu.kernels.elementary import Frame, constant, exp, exponent_of, frame_at, log1p, power_of_two
from halfmax.backends.gpu.kernels.statistics import Exponentials, read_with_second
from halfmax.backends.gpu.kernels.wide import rounded, widen
from halfmax.backends.gpu.loops.job import Job, Numbers
from halfmax.backends.gpu.loops.summaries import Summary
from halfmax.backends.gpu.loops.tiles import Rows, store_per_row

INF = tl.constexpr(float("inf"))


@triton.jit
def _levels(spec: tl.constexpr, values: tl.tuple) -> tl.tensor:
    """About log(abs(b) * exp(x)), so that the peak follows the largest product."""
    x, b = values
    level = tl.fma(exponent_of(spec, b), constant(spec, 1 / spec.log2_e), x)
    return tl.where(b == 0.0, -INF, tl.where(tl.abs(b) == INF, level + INF, level))


class WeightedExponentials(Exponentials):
    values_held = 2
    read = read_with_second
    levels = _levels

    @triton.jit
    def terms(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor, values: tl.tuple) -> tl.tuple:
        x, b = values
        frame, exponent = frame_at(spec, numbers, peak), exponent_of(spec, b)
        # A vast x has swallowed the exponent in its level, and will in the result too, so it may as well be small.
        is_vast = tl.abs(frame.offset) >= 64 * spec.rounder
        kept = tl.where(is_vast, tl.minimum(tl.maximum(exponent, -60.0), 60.0), exponent)
        term = b * power_of_two(spec, -exponent) * exp(spec, numbers, x, Frame(frame.offset, frame.shift - kept))
        return (tl.where(b == 0.0, 0.0, tl.where(_levels(spec, values) == INF, b * INF, term)),)


class WeightedLogMagnitude(WeightedExponentials):
    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> None:
        store_per_row(spec, job, rows, "out", _log_magnitude(spec, job.numbers, summary))


class WeightedLogSumExp(WeightedExponentials):
    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> None:
        logarithm = _log_magnitude(spec, job.numbers, summary)
        store_per_row(spec, job, rows, "out", tl.where(rounded(summary.sums[0]) < 0.0, float("nan"), logarithm))


class WeightedSign(WeightedExponentials):
    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> None:
        total = rounded(summary.sums[0])
        store_per_row(spec, job, rows, "out", tl.where(total > 0.0, 1.0, tl.where(total < 0.0, -1.0, total)))


@triton.jit
def _log_magnitude(spec: tl.constexpr, numbers: Numbers, summary: Summary) -> tl.tensor:
    size, frame = tl.abs(rounded(summary.sums[0])), frame_at(spec, numbers, summary.peak)
    exponent = exponent_of(spec, size)
    twos = exponent + frame.shift
    small = tl.fma(twos, constant(spec, spec.ln2_low), log1p(spec, widen(size * power_of_two(spec, -exponent) - 1.0)))
    logarithm = frame.offset + tl.fma(twos, constant(spec, spec.ln2_high), small)
    return tl.where(size == 0.0, -INF, tl.where(size == INF, INF, logarithm))
