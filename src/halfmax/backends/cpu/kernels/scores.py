"""The forward pass of the losses: reductions with several results a row. `halfmax.scores` defines them."""

import math
from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.kernels.elementary import capped, change_of_frame, exp_in, finite, frame_at, log1p
from halfmax.backends.cpu.kernels.exact import add_to_wide, add_wide, rounded
from halfmax.backends.cpu.kernels.statistics import Exponentials, log_probability, nan_if_infinite, rest_of
from halfmax.backends.cpu.loops.labels import gather_targets, targets_of
from halfmax.backends.cpu.loops.operands import Tile, store_per_row
from halfmax.backends.cpu.loops.tables import Scale, Summaries, Summary
from halfmax.backends.cpu.simd.arithmetic import fma, minimum, where
from halfmax.backends.cpu.simd.jobs import Job, as_component
from halfmax.backends.cpu.simd.types import Flags, Vec

NAN = math.nan
DEEPEST = 1e4
"""A depth below the peak at which the exponential is 0 in every format."""


class Scores(Exponentials):
    reduces = omits_top = True

    @kernel
    def conclude(job: Job, summary: Any, _: Vec) -> Any:
        return summary

    @kernel
    def deliver(job: Job, tile: Tile, lane: int, summary: Summary) -> None:
        _deliver_plain_scores(job, tile, lane, summary)


class _DepthTerms(Exponentials):
    @kernel
    def term(job: Job, scale: Scale, is_far: bool, z: Vec, q: Vec) -> Vec:
        return exp_in(job, z, scale.frame) * depth_below(job, scale.level, z)


class ScoresWithEntropy(Scores):
    """The second sum is of the exponentials times their depths. Every term is positive, so nothing cancels."""

    components = (Scores, _DepthTerms)
    summary = Summaries

    @kernel
    def summarize(job: Job, tile: Tile) -> None:
        first = as_component(job, job.first_component)
        first.op.summarize(first, tile)
        job.tiling.sums(as_component(job, job.second_component), tile, True)

    @kernel
    def merge(job: Job, a: Summaries, b: Summaries) -> Summaries:
        merged = _merged_exponentials(job, a.first, b.first)
        return Summaries(merged, _added(_depths_below(job, merged.level, a), _depths_below(job, merged.level, b)))

    @kernel
    def deliver(job: Job, tile: Tile, lane: int, summary: Summaries) -> None:
        exponentials, moment = summary
        log_sum, ignored = _deliver_plain_scores(job, tile, lane, exponentials)
        depth = (moment.high + moment.low) / (exponentials.high + (exponentials.low + exponentials.top))
        store_per_row(job, tile, lane, job.depth, where(ignored, 0.0, depth))
        store_per_row(job, tile, lane, job.entropy, where(ignored, 0.0, log_sum + depth))


class _CrossTerms(Exponentials):
    @kernel
    def term(job: Job, scale: Scale, is_far: bool, z: Vec, q: Vec) -> Vec:
        return where(q == 0.0, 0.0, q * _half_gap(scale.level, z))


class _MassTerms(Exponentials):
    @kernel
    def term(job: Job, scale: Scale, is_far: bool, z: Vec, q: Vec) -> Vec:
        return q


class Moments(NamedTuple):
    exponentials: Summary
    moment: Summary
    """The sum of q times its distance below the level, halved so that it cannot overflow."""
    mass: Summary
    """The sum of q."""


class ScoresWithCross(Scores):
    components = (Scores, _CrossTerms, _MassTerms)
    summary = Moments

    @kernel
    def summarize(job: Job, tile: Tile) -> None:
        first = as_component(job, job.first_component)
        first.op.summarize(first, tile)
        job.tiling.sums(as_component(job, job.second_component), tile, True)
        job.tiling.sums(as_component(job, job.third_component), tile, True)

    @kernel
    def merge(job: Job, a: Moments, b: Moments) -> Moments:
        merged = _merged_exponentials(job, a.exponentials, b.exponentials)
        moment = _added(_gaps_below(job, merged.level, a), _gaps_below(job, merged.level, b))
        return Moments(merged, moment, _added((a.mass.high, a.mass.low), (b.mass.high, b.mass.low)))

    @kernel
    def deliver(job: Job, tile: Tile, lane: int, summary: Moments) -> None:
        log_sum, ignored = _deliver_plain_scores(job, tile, lane, summary.exponentials)
        mass, moment = rounded(summary.mass.high, summary.mass.low), rounded(summary.moment.high, summary.moment.low)
        store_per_row(job, tile, lane, job.mass, where(ignored, 0.0, mass))
        cross = fma(moment, -2 * per_temperature(job), -mass * log_sum)
        store_per_row(job, tile, lane, job.cross, where(ignored, 0.0, cross))


@kernel
def depth_below(job: Job, peak: Vec, z: Vec) -> Vec:
    """(peak - z) / temperature, kept finite so that a vanished exponential can multiply it."""
    return minimum(DEEPEST, (peak - z) * per_temperature(job))


@kernel
def per_temperature(job: Job) -> float:
    return job.per_temperature * job.headroom


@kernel
def _deliver_plain_scores(job: Job, tile: Tile, lane: int, summary: Summary) -> tuple[Vec, Flags]:
    """Returns logsumexp - max, which is NaN where probabilities are, and which rows are ignored."""
    if lane == 0:
        gather_targets(job, tile)
    x, _, ignored, outside = targets_of(job, lane)
    rest, rest_low = rest_of(job, summary)
    rest = where(outside, NAN, rest)
    log_sum = log1p(job, rest, rest_low)
    logsumexp = fma(summary.level, per_temperature(job), log_sum)
    log_sum += nan_if_infinite(summary.level)
    log_prob = log_probability(job, capped(job, x)[0], summary.level * job.headroom, log_sum)
    store_per_row(job, tile, lane, job.peak, where(ignored, 0.0, summary.level))
    store_per_row(job, tile, lane, job.rest, where(ignored, 0.0, rest + rest_low))
    store_per_row(job, tile, lane, job.logsumexp, where(ignored, 0.0, logsumexp))
    store_per_row(job, tile, lane, job.log_prob, where(ignored, 0.0, log_prob))
    return log_sum, ignored


@kernel
def _merged_exponentials(job: Job, a: Summary, b: Summary) -> Summary:
    first = as_component(job, job.first_component)
    return first.op.merge(first, a, b)


@kernel
def _added(a: tuple[Vec, Vec], b: tuple[Vec, Vec]) -> Summary:
    """Of a further sum only the value counts: its level is the first one's."""
    high, low = add_wide(a[0], a[1], b[0], b[1])
    return Summary(high, high, low, high)


@kernel
def _depths_below(job: Job, peak: Vec, part: Summaries) -> tuple[Vec, Vec]:
    """A part's moment about a higher peak, in that peak's frame."""
    own, moment = part
    factor = change_of_frame(job, frame_at(job, own.level), frame_at(job, peak))
    total = (own.high + (own.low + own.top)) * factor
    rise = depth_below(job, finite(job, peak), own.level)
    return add_to_wide(moment.high * factor, moment.low * factor, total * rise)


@kernel
def _gaps_below(job: Job, peak: Vec, part: Moments) -> tuple[Vec, Vec]:
    rise = _half_gap(finite(job, peak), finite(job, part.exponentials.level))
    return add_to_wide(part.moment.high, part.moment.low, rounded(part.mass.high, part.mass.low) * rise)


@kernel
def _half_gap(peak: Vec, z: Vec) -> Vec:
    return fma(z, -0.5, 0.5 * peak)
