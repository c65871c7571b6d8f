"""The ops. Each `conclude`s two numbers from a row's summary, and with them `finish`es each element."""

from typing import NamedTuple

from halfmax.cpu.compiler.functions import kernel
from halfmax.cpu.kernels.elementary import Frame, exponent_of, frame_at, power_of_two
from halfmax.cpu.kernels.exact import rounded, two_sum
from halfmax.cpu.kernels.statistics import HUGE, Exponentials, Gradients, Summary, log_of_sum
from halfmax.cpu.vectors.arithmetic import fma, maximum, minimum, splat, where
from halfmax.cpu.vectors.jobs import Job
from halfmax.cpu.vectors.types import Vec


class Row(NamedTuple):
    level: Vec
    value: Vec


class Softmax(Exponentials):
    omits_peak = False
    left_out = 0.0

    @kernel
    def conclude(job: Job, summary: Summary) -> Row:
        if not job.is_precise:
            return Row(summary.level, 1.0 / summary.high + _nan_if_infinite(summary.level))
        high, low = two_sum(summary.high, summary.low)
        guess = 1.0 / high
        shortfall = job.exact_fma(-guess, high, splat(job.lanes, 1.0)) - guess * low
        return Row(summary.level, fma(guess, shortfall, guess))

    @kernel
    def finish(job: Job, row: Row, x: Vec, kept: Vec) -> Vec:
        return row.value * (kept if job.keeps_terms else job.exp(job, x, frame_at(job, row.level)))


class LogSoftmax(Exponentials):
    omits_peak = True
    left_out = -float("inf")

    @kernel
    def conclude(job: Job, summary: Summary) -> Row:
        return Row(summary.level * job.headroom, log_of_sum(job, summary) + _nan_if_infinite(summary.level))

    @kernel
    def finish(job: Job, row: Row, x: Vec, _: Vec) -> Vec:
        return fma(fma(x, job.headroom, -row.level), job.per_temperature, -row.value)


class LogSumExp(Exponentials):
    omits_peak = True

    @kernel
    def conclude(job: Job, summary: Summary) -> Row:
        rest = log_of_sum(job, summary)
        # Adding 0 would flush a lone subnormal.
        return Row(summary.level, where(rest == 0.0, summary.level, summary.level + rest))


class Backward(Gradients):
    left_out = 0.0

    @kernel
    def conclude(job: Job, summary: Summary) -> Row:
        return Row(summary.level, rounded(summary.high, summary.low))


class SoftmaxBackward(Backward):
    @kernel
    def weighted(y: Vec, dy: Vec) -> Vec:
        return y * dy

    @kernel
    def finish(job: Job, row: Row, y: Vec, dy: Vec) -> Vec:
        level, per_level = _levels(job, row)
        return y * fma(dy, level, -row.value) * per_level


class LogSoftmaxBackward(Backward):
    @kernel
    def weighted(y: Vec, dy: Vec) -> Vec:
        return dy

    @kernel
    def finish(job: Job, row: Row, y: Vec, dy: Vec) -> Vec:
        level, per_level = _levels(job, row)
        # The sum's exponent moves into exp(y), which then overflows or vanishes only if the product does.
        shift = minimum(job.bias - 1.0, maximum(1.0 - job.bias, 1.0 - exponent_of(job, abs(row.value))))
        overflowing = (shift + (job.bias + 1.0)) * job.per_rate
        scaled_exp = job.exp(job, minimum(overflowing, y), Frame(splat(job.lanes, 0.0), shift))
        return fma(scaled_exp, -row.value * power_of_two(job, shift), dy * level) * per_level


@kernel
def _nan_if_infinite(peak: Vec) -> Vec:
    return peak - peak


@kernel
def _levels(job: Job, row: Row) -> tuple[Vec, Vec]:
    level = row.level if job.may_overflow else splat(job.lanes, 1.0)
    return level, where(level < 1.0, HUGE, 1.0)


OPS = {
    "softmax": Softmax,
    "log_softmax": LogSoftmax,
    "logsumexp": LogSumExp,
    "softmax_backward": SoftmaxBackward,
    "log_softmax_backward": LogSoftmaxBackward,
}
