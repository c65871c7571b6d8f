"""The ops. Each `conclude`s a few numbers from a row's summary, and with them `finish`es each element."""

from halfmax.cpu.compiler.functions import kernel
from halfmax.cpu.kernels.elementary import Frame, exponent_of, frame_at, power_of_two
from halfmax.cpu.kernels.exact import rounded, two_sum
from halfmax.cpu.kernels.statistics import HUGE, Exponentials, Gradients, log_of_sum
from halfmax.cpu.kernels.tables import Conclusion, Summary
from halfmax.cpu.vectors.arithmetic import fma, maximum, minimum, splat, where
from halfmax.cpu.vectors.jobs import Job
from halfmax.cpu.vectors.types import Vec


class Softmax(Exponentials):
    omits_peak = False
    left_out = 0.0

    @kernel
    def conclude(job: Job, summary: Summary) -> Conclusion:
        high, low = two_sum(summary.high, summary.low) if job.is_precise else (summary.high, summary.low)
        reciprocal = 1.0 / high
        if job.is_precise:
            shortfall = job.exact_fma(-reciprocal, high, splat(job.lanes, 1.0)) - reciprocal * low
            reciprocal = fma(reciprocal, shortfall, reciprocal)
        offset, shift = frame_at(job, summary.level)
        return Conclusion(reciprocal + _nan_if_infinite(summary.level), offset, shift)

    @kernel
    def finish(job: Job, row: Conclusion, x: Vec, kept: Vec) -> Vec:
        return row.value * (kept if job.keeps_terms else job.exp(job, x, Frame(row.level, row.shift)))


class LogSoftmax(Exponentials):
    omits_peak = True
    left_out = -float("inf")

    @kernel
    def conclude(job: Job, summary: Summary) -> Conclusion:
        value = log_of_sum(job, summary) + _nan_if_infinite(summary.level)
        return Conclusion(value, summary.level * job.headroom, value)

    @kernel
    def finish(job: Job, row: Conclusion, x: Vec, _: Vec) -> Vec:
        return fma(fma(x, job.headroom, -row.level), job.per_temperature, -row.value)


class LogSumExp(Exponentials):
    omits_peak = True

    @kernel
    def conclude(job: Job, summary: Summary) -> Conclusion:
        rest = log_of_sum(job, summary)
        value = where(rest == 0.0, summary.level, summary.level + rest)  # Adding 0 would flush a lone subnormal.
        return Conclusion(value, value, value)


class SoftmaxBackward(Gradients):
    @kernel
    def weighted(y: Vec, dy: Vec) -> Vec:
        return y * dy

    @kernel
    def conclude(job: Job, summary: Summary) -> Conclusion:
        return Conclusion(rounded(summary.high, summary.low), summary.level, summary.level)

    @kernel
    def finish(job: Job, row: Conclusion, y: Vec, dy: Vec) -> Vec:
        if not job.may_overflow:
            return y * (dy - row.value)
        return y * fma(dy, row.level, -row.value) * where(row.level < 1.0, HUGE, 1.0)


class LogSoftmaxBackward(Gradients):
    sums_first = False

    @kernel
    def weighted(y: Vec, dy: Vec) -> Vec:
        return dy

    @kernel
    def conclude(job: Job, summary: Summary) -> Conclusion:
        # The sum's exponent moves into exp(y), which then overflows or vanishes only if the product does.
        total = rounded(summary.high, summary.low)
        shift = minimum(job.bias - 1.0, maximum(1.0 - job.bias, 1.0 - exponent_of(job, abs(total))))
        return Conclusion(-total * power_of_two(job, shift), summary.level, shift)

    @kernel
    def finish(job: Job, row: Conclusion, y: Vec, dy: Vec) -> Vec:
        overflowing = (row.shift + (job.bias + 1.0)) * job.per_rate
        scaled_exp = job.exp(job, minimum(overflowing, y), Frame(splat(job.lanes, 0.0), row.shift))
        if not job.may_overflow:
            return fma(scaled_exp, row.value, dy)
        return fma(scaled_exp, row.value, dy * row.level) * where(row.level < 1.0, HUGE, 1.0)


@kernel
def _nan_if_infinite(peak: Vec) -> Vec:
    return peak - peak


OPS = {
    "softmax": Softmax,
    "log_softmax": LogSoftmax,
    "logsumexp": LogSumExp,
    "softmax_backward": SoftmaxBackward,
    "log_softmax_backward": LogSoftmaxBackward,
}
