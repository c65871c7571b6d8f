"""The ops. Each `conclude`s a few numbers from a row's summary, and with them `finish`es each element."""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.kernels.elementary import (
    Frame,
    change_of_frame,
    exp_in,
    exponent_of,
    frame_at,
    frame_of,
    power_of_two,
)
from halfmax.backends.cpu.kernels.exact import rounded, two_sum
from halfmax.backends.cpu.kernels.op import Op, Reduction
from halfmax.backends.cpu.kernels.score_gradient import ScoreGradient
from halfmax.backends.cpu.kernels.scores import Scores, ScoresWithCross, ScoresWithEntropy
from halfmax.backends.cpu.kernels.statistics import (
    HUGE,
    Both,
    Exponentials,
    Gradients,
    log_of_sum,
    log_probability,
    nan_if_infinite,
)
from halfmax.backends.cpu.kernels.weighted import WeightedLogMagnitude, WeightedLogSumExp, WeightedSign
from halfmax.backends.cpu.loops.tables import Summaries, Summary
from halfmax.backends.cpu.simd.arithmetic import fma, maximum, minimum, splat, where
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.types import Vec


class Share(NamedTuple):
    """What to multiply an exponential in the frame by, and a factor for `dy` or for the result."""

    high: Vec
    low: Vec
    factor: Vec
    frame: Frame


class Softmax(Exponentials):
    overlaps = True
    conclusion = Share

    @kernel
    def conclude(job: Job, summary: Summary, upstream: Vec) -> Share:
        high, low = _reciprocal(job, summary)
        return _share(job, summary, high, low, upstream)

    @kernel
    def for_part(job: Job, row: Share, summary: Summary) -> Share:
        return _share_of_part(job, row, summary)

    @kernel
    def finish(job: Job, row: Share, x: Vec, _: Vec) -> Vec:
        return _probability(job, row, x)


class Logarithm(NamedTuple):
    peak_times_headroom: Vec
    log_sum: Vec


class LogSoftmax(Exponentials):
    conclusion = Logarithm
    omits_top = True
    left_out = -float("inf")

    @kernel
    def conclude(job: Job, summary: Summary, _: Vec) -> Logarithm:
        return Logarithm(summary.level * job.headroom, log_of_sum(job, summary) + nan_if_infinite(summary.level))

    @kernel
    def finish(job: Job, row: Logarithm, x: Vec, _: Vec) -> Vec:
        return log_probability(job, x, row.peak_times_headroom, row.log_sum)


class LogSumExp(Reduction, Exponentials):
    omits_top = True

    @kernel
    def conclude(job: Job, summary: Summary, _: Vec) -> Vec:
        rest = log_of_sum(job, summary)
        return where(rest == 0.0, summary.level, summary.level + rest)  # Adding 0 would flush a subnormal.


class Total(NamedTuple):
    """A sum at its level, and the way back from that."""

    value: Vec
    level: Vec
    per_level: Vec


class SoftmaxBackward(Gradients):
    conclusion = Total

    @kernel
    def weighted(y: Vec, dy: Vec) -> Vec:
        return y * dy

    @kernel
    def conclude(job: Job, summary: Summary, _: Vec) -> Total:
        return Total(rounded(summary.high, summary.low), summary.level, _inverse(summary.level))

    @kernel
    def finish(job: Job, row: Total, y: Vec, dy: Vec) -> Vec:
        return y * fma(dy, row.level, -row.value) * row.per_level if job.may_overflow else y * (dy - row.value)


class ScaledTotal(NamedTuple):
    """A sum, whose exponent is in the frame; and the y at which an exponential in that frame overflows."""

    total: Total
    overflowing: Vec
    frame: Frame


class LogSoftmaxBackward(Gradients):
    conclusion = ScaledTotal

    @kernel
    def weighted(y: Vec, dy: Vec) -> Vec:
        return dy

    @kernel
    def conclude(job: Job, summary: Summary, _: Vec) -> ScaledTotal:
        # The sum's exponent moves into exp(y), which then overflows or vanishes only if the product does.
        total = rounded(summary.high, summary.low)
        shift = minimum(job.bias - 1.0, maximum(1.0 - job.bias, 1.0 - exponent_of(job, abs(total))))
        mantissa = Total(-total * power_of_two(job, shift), summary.level, _inverse(summary.level))
        overflowing = (shift + (job.bias + 1.0)) * job.per_rate
        return ScaledTotal(mantissa, overflowing, frame_of(job, splat(job.lanes, 0.0), shift))

    @kernel
    def finish(job: Job, row: ScaledTotal, y: Vec, dy: Vec) -> Vec:
        scaled_exp, total = job.exp(job, minimum(row.overflowing, y), row.frame), row.total
        return _added_at_level(job, scaled_exp, total.value, dy, total.level, total.per_level)


class LogSoftmaxGradient(Both):
    """dy - softmax(x) * sum(dy): the backward op, from the logits."""

    components = (Softmax, LogSoftmaxBackward)
    conclusion = Share

    @kernel
    def conclude(job: Job, summary: Summaries, _: Vec) -> Share:
        exponentials, gradients = summary
        high, low = _reciprocal(job, exponentials)
        value = -rounded(gradients.high, gradients.low) * (high + low)
        return _share(job, exponentials, value, value, gradients.level)

    @kernel
    def for_part(job: Job, row: Share, summary: Summaries) -> Share:
        return _share_of_part(job, row, summary.first)

    @kernel
    def finish(job: Job, row: Share, x: Vec, dy: Vec) -> Vec:
        return _added_at_level(job, _term(job, row, x), row.high, dy, row.factor, _inverse(row.factor))


class LogSumExpGradient(Softmax):
    """softmax(x) times its row's upstream gradient."""

    @kernel
    def finish(job: Job, row: Share, x: Vec, _: Vec) -> Vec:
        return _probability(job, row, x) * row.factor


@kernel
def _reciprocal(job: Job, summary: Summary) -> tuple[Vec, Vec]:
    """Of the sum, in two parts. With one float, a term that is the whole sum would not always give exactly 1."""
    if not job.is_precise:
        return 1.0 / summary.high + nan_if_infinite(summary.level), splat(job.lanes, 0.0)
    high, low = two_sum(summary.high, summary.low)
    # For targets that round both products, the first part is a little short and the second a hair long.
    reciprocal = (1.0 - 2.0 / job.rounder) / high
    shortfall = job.exact_fma(-reciprocal, high, splat(job.lanes, 1.0)) - reciprocal * low
    return reciprocal + nan_if_infinite(summary.level), 1.005 * reciprocal * shortfall


@kernel
def _probability(job: Job, row: Share, x: Vec) -> Vec:
    term = _term(job, row, x)
    return fma(term, row.high, term * row.low) if job.is_precise else term * row.high


@kernel
def _term(job: Job, row: Share, x: Vec) -> Vec:
    """Where terms are kept, a finisher is given them in place of x."""
    return x if job.keeps_terms else exp_in(job, x, row.frame)


@kernel
def _share(job: Job, summary: Summary, high: Vec, low: Vec, factor: Vec) -> Share:
    # The terms of a short row are all kept, so nothing will ask for their frame.
    return Share(high, low, factor, frame_at(job, summary.level) if job.is_long else Frame(high, high, high, high))


@kernel
def _share_of_part(job: Job, row: Share, summary: Summary) -> Share:
    change = change_of_frame(job, frame_at(job, summary.level), row.frame)
    return Share(row.high * change, row.low * change, row.factor, row.frame)


@kernel
def _added_at_level(job: Job, a: Vec, b: Vec, dy: Vec, level: Vec, per_level: Vec) -> Vec:
    """dy + a * b / level."""
    return fma(a, b, dy * level) * per_level if job.may_overflow else fma(a, b, dy)


@kernel
def _inverse(level: Vec) -> Vec:
    return where(level < 1.0, HUGE, 1.0)


OPS: dict[str, type[Op]] = {
    "softmax": Softmax,
    "log_softmax": LogSoftmax,
    "logsumexp": LogSumExp,
    "softmax_backward": SoftmaxBackward,
    "log_softmax_backward": LogSoftmaxBackward,
    "log_softmax_gradient": LogSoftmaxGradient,
    "logsumexp_gradient": LogSumExpGradient,
    "weighted_logsumexp": WeightedLogSumExp,
    "weighted_log_magnitude": WeightedLogMagnitude,
    "weighted_sign": WeightedSign,
    "scores": Scores,
    "scores_with_entropy": ScoresWithEntropy,
    "scores_with_cross": ScoresWithCross,
    "score_gradient": ScoreGradient,
}
