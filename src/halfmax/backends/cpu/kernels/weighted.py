"""sum(b * exp(x)), for weights `b` of any sign and size."""

import math

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.kernels.elementary import exp_in, exponent_of, frame_at, frame_of, log1p, power_of_two
from halfmax.backends.cpu.kernels.exact import rounded
from halfmax.backends.cpu.kernels.op import Reduction
from halfmax.backends.cpu.kernels.statistics import Exponentials
from halfmax.backends.cpu.loops.tables import Scale, Summary
from halfmax.backends.cpu.simd.arithmetic import fma, maximum, minimum, splat, where
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.types import Vec
from halfmax.core.scalars import LN2_HIGH, LN2_LOW

LN2, INF, NAN = math.log(2), math.inf, math.nan


class WeightedExponentials(Reduction, Exponentials):
    """Each weight's exponent moves into its exponential, so that the level follows the largest product."""

    @kernel
    def level(job: Job, x: Vec, b: Vec) -> Vec:
        return where(b == 0.0, -INF, fma(_exponent(job, b), LN2, x) + where(abs(b) == INF, INF, 0.0))

    @kernel
    def term(job: Job, scale: Scale, is_far: bool, x: Vec, b: Vec) -> Vec:
        offset, shift = scale.frame.offset, scale.frame.shift
        exponent = _exponent(job, b)
        mantissa = b * power_of_two(job, -exponent)
        # Beside so large an x the level has lost the exponent, which is then too small to show in the result.
        exponent = where(abs(offset) < 64 * job.rounder, exponent, minimum(60.0, maximum(-60.0, exponent)))
        term = mantissa * exp_in(job, x, frame_of(job, offset, shift - exponent))
        return where(b == 0.0, 0.0, where(job.op.level(job, x, b) == INF, b * INF, term))


class WeightedLogMagnitude(WeightedExponentials):
    @kernel
    def conclude(job: Job, summary: Summary, _: Vec) -> Vec:
        return _log_magnitude(job, summary)


class WeightedLogSumExp(WeightedExponentials):
    @kernel
    def conclude(job: Job, summary: Summary, _: Vec) -> Vec:
        return where(rounded(summary.high, summary.low) < 0.0, NAN, _log_magnitude(job, summary))


class WeightedSign(WeightedExponentials):
    @kernel
    def conclude(job: Job, summary: Summary, _: Vec) -> Vec:
        total = rounded(summary.high, summary.low)
        return where(total < 0.0, -1.0, where(total > 0.0, 1.0, total))


@kernel
def _log_magnitude(job: Job, summary: Summary) -> Vec:
    magnitude, frame = abs(rounded(summary.high, summary.low)), frame_at(job, summary.level)
    exponent = _exponent(job, magnitude)
    fraction = log1p(job, magnitude * power_of_two(job, -exponent) - 1.0, splat(job.lanes, 0.0))
    whole = exponent + frame.shift
    logarithm = frame.offset + fma(whole, LN2_HIGH, fma(whole, LN2_LOW, fraction))
    return where(magnitude == 0.0, -INF, where(magnitude == INF, INF, logarithm))


@kernel
def _exponent(job: Job, number: Vec) -> Vec:
    return minimum(job.bias - 1.0, maximum(1.0 - job.bias, exponent_of(job, abs(number))))
