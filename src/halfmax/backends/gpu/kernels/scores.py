"""The forward pass of the losses: reductions with several results a row, which `halfmax.scores` defines."""

import triton
import triton.language as tl

from halfmax.backends.gpu.kernels.elementary import finite, log1p, tanh_and_slope
from halfmax.backends.gpu.kernels.statistics import (
    PeakApart,
    decline,
    exp_of_peak,
    log_ratio,
    nan_if_infinite,
    rebased_apart,
    rest_of,
    terms_apart,
)
from halfmax.backends.gpu.kernels.wide import plus, quotient, rounded, scaled
from halfmax.backends.gpu.loops.job import Job, Numbers, has
from halfmax.backends.gpu.loops.summaries import Summary
from halfmax.backends.gpu.loops.tiles import Rows, Tile, load, load_per_row, pick, store_per_row


@triton.jit
def capped(spec: tl.constexpr, numbers: Numbers, x: tl.tensor) -> tl.tuple:
    """z, and its derivative by x."""
    if spec.caps:
        tanh, slope = tanh_and_slope(spec, x * numbers.per_softcap)
        return tanh * numbers.softcap, slope
    else:
        return x, tl.full((), 1, spec.compute)


@triton.jit
def read_target_weights(spec: tl.constexpr, job: Job, tile: Tile) -> tl.tensor:
    """q, which is 0 outside the rows."""
    q = job.numbers.spread
    if has(spec, "soft"):
        q = tl.fma(load(spec, job, tile, "soft", 0.0), job.numbers.keep, q)
    if has(spec, "weight"):
        q *= load(spec, job, tile, "weight", 0.0)
    return tl.where(tile.present, q, 0.0)


@triton.jit
def read_index(spec: tl.constexpr, job: Job, rows: Rows) -> tl.tuple:
    """Each row's index, whether the row is ignored, and whether the index names one of its elements."""
    index = load_per_row(spec, job, rows, "index").to(tl.int64)
    return index, (index == job.ignore_index) & has(spec, "index"), (index >= 0) & (index < job.sizes.length)


@triton.jit
def per_temperature(numbers: Numbers) -> tl.tensor:
    return numbers.per_temperature * numbers.headroom


@triton.jit
def depth_below(numbers: Numbers, peak: tl.tensor, z: tl.tensor) -> tl.tensor:
    """(peak - z) / temperature, but finite. Long before this limit, the exponential that it multiplies is 0."""
    return tl.minimum((peak - z) * per_temperature(numbers), 4096.0)


@triton.jit
def _read_capped(spec: tl.constexpr, job: Job, tile: Tile) -> tl.tensor:
    x = load(spec, job, tile, "first", float("-inf"))
    return tl.where(tile.present, capped(spec, job.numbers, x)[0], float("-inf")) if spec.caps else x


@triton.jit
def _deliver_common(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> tl.tuple:
    """Returns the logarithm of the sum, which is NaN where the probabilities are, and which rows are ignored."""
    index, is_ignored, is_in_range = read_index(spec, job, rows)
    rest = plus(rest_of(spec, job.numbers, summary), tl.where(is_in_range, 0.0, float("nan")).to(spec.compute))
    logarithm = log1p(spec, rest)
    _deliver(spec, job, rows, "peak", summary.peak, is_ignored)
    _deliver(spec, job, rows, "rest", rounded(rest), is_ignored)
    _deliver(spec, job, rows, "logsumexp", tl.fma(summary.peak, per_temperature(job.numbers), logarithm), is_ignored)
    logarithm += nan_if_infinite(summary.peak)
    if has(spec, "log_prob"):
        z = capped(spec, job.numbers, pick(spec, job, rows, index, is_in_range))[0]
        _deliver(spec, job, rows, "log_prob", log_ratio(job.numbers, z, summary.peak, logarithm), is_ignored)
    return logarithm, is_ignored


@triton.jit
def _deliver(
    spec: tl.constexpr, job: Job, rows: Rows, name: tl.constexpr, values: tl.tensor, is_ignored: tl.tensor
) -> None:
    store_per_row(spec, job, rows, name, tl.where(is_ignored, 0.0, values))


class Scores(PeakApart):
    @triton.jit
    def read(spec: tl.constexpr, job: Job, tile: Tile) -> tl.tuple:
        return (_read_capped(spec, job, tile),)

    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> None:
        _deliver_common(spec, job, rows, summary)


class ScoresWithEntropy(Scores):
    """Also sums each exponential times its depth. No term is negative, so nothing cancels."""

    sum_count = 3

    @triton.jit
    def terms(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor, values: tl.tuple) -> tl.tuple:
        below, ties = terms_apart(spec, numbers, peak, values)
        return below, ties, below * depth_below(numbers, peak, values[0])

    @triton.jit
    def rebased(spec: tl.constexpr, numbers: Numbers, summary: Summary, peak: tl.tensor) -> tl.tuple:
        below, ties = rebased_apart(spec, numbers, summary, peak)
        rise = depth_below(numbers, finite(spec, peak), finite(spec, summary.peak))
        depths = scaled(summary.sums[2], decline(spec, numbers, summary.peak, peak))
        return below, ties, plus(depths, rounded(below) * rise)

    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> None:
        logarithm, is_ignored = _deliver_common(spec, job, rows, summary)
        total = plus(summary.sums[0], rounded(summary.sums[1]) * exp_of_peak(spec, job.numbers, summary.peak))
        depth = rounded(quotient(spec, summary.sums[2], total))
        _deliver(spec, job, rows, "depth", depth, is_ignored)
        _deliver(spec, job, rows, "entropy", logarithm + depth, is_ignored)


class ScoresWithCross(Scores):
    """Also sums q times half the distance below the peak, which cannot overflow, and q itself."""

    sum_count, values_held = 4, 2

    @triton.jit
    def read(spec: tl.constexpr, job: Job, tile: Tile) -> tl.tuple:
        return _read_capped(spec, job, tile), read_target_weights(spec, job, tile)

    @triton.jit
    def terms(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor, values: tl.tuple) -> tl.tuple:
        z, q = values
        below, ties = terms_apart(spec, numbers, peak, values)
        return below, ties, tl.where(q == 0.0, 0.0, q * (0.5 * finite(spec, peak) - 0.5 * z)), q

    @triton.jit
    def rebased(spec: tl.constexpr, numbers: Numbers, summary: Summary, peak: tl.tensor) -> tl.tuple:
        below, ties = rebased_apart(spec, numbers, summary, peak)
        half_rise = 0.5 * finite(spec, peak) - 0.5 * finite(spec, summary.peak)
        return below, ties, plus(summary.sums[2], rounded(summary.sums[3]) * half_rise), summary.sums[3]

    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: Summary) -> None:
        logarithm, is_ignored = _deliver_common(spec, job, rows, summary)
        half_distances, mass = rounded(summary.sums[2]), rounded(summary.sums[3])
        _deliver(spec, job, rows, "mass", mass, is_ignored)
        cross = tl.fma(half_distances, -2.0 * per_temperature(job.numbers), -mass * logarithm)
        _deliver(spec, job, rows, "cross", cross, is_ignored)
