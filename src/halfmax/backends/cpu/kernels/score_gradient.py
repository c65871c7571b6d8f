"""The backward pass of the losses. The forward pass kept all that must be known of a row, so nothing is summed."""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.kernels.elementary import Frame, capped, exp_in, finite, frame_at, frame_of
from halfmax.backends.cpu.kernels.op import Op
from halfmax.backends.cpu.kernels.scores import NAN, depth_below, per_temperature
from halfmax.backends.cpu.kernels.statistics import nan_if_infinite
from halfmax.backends.cpu.loops.labels import gather_targets, note_target_results, scatter_target_results, targets_of
from halfmax.backends.cpu.loops.lines import mixed
from halfmax.backends.cpu.loops.operands import Tile, lane_count, load_per_row, stretch
from halfmax.backends.cpu.loops.schedules import finish_blocks, span_of
from halfmax.backends.cpu.loops.tables import note_conclusion
from halfmax.backends.cpu.runtime.interface import FINISH
from halfmax.backends.cpu.simd.arithmetic import fma, splat, where
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.types import Vec


class Coefficients(NamedTuple):
    """The gradient by z is exp(z in the frame) * (value + tilt * depth below the peak) + cross * q."""

    value: Vec
    frame: Frame
    peak: Vec
    tilt: Vec
    cross: Vec
    ignored: Vec


class ScoreGradient(Op):
    """Each score's slot holds its upstream gradient."""

    sums = False
    conclusion = Coefficients

    @kernel
    def schedule(job: Job, unit: Tile, stages: int, first_part: int, end_part: int) -> None:
        if not stages & FINISH:
            return
        gather_targets(job, unit)
        for lane in range(0, lane_count(job, unit), job.width):
            note_conclusion(job, lane, _coefficients(job, unit, lane))
        start, end = span_of(job, first_part, end_part)
        finish_blocks(job, unit, start, end)
        if job.log_prob.itemsize:
            scatter_target_results(job, stretch(unit, unit.rows, start, end - start))

    @kernel
    def finish(job: Job, row: Coefficients, x: Vec, q: Vec) -> Vec:
        z, slope = capped(job, x)
        gradient = _by_z(job, row, row.value, exp_in(job, z, row.frame), z, q) * slope
        return where(row.ignored > 0.0, 0.0, gradient) if job.index.itemsize else gradient


@kernel
def _coefficients(job: Job, unit: Tile, lane: int) -> Coefficients:
    """Also notes the gradient of each target's own element, for which the coefficients would cancel."""
    peak, rest = load_per_row(job, unit, lane, job.peak), load_per_row(job, unit, lane, job.rest)
    own = frame_at(job, peak)
    frame = frame_of(job, own.offset, own.shift - 1.0)  # The total is then above 1, so dividing cannot overflow.
    top = exp_in(job, finite(job, peak), frame)
    total = fma(top, rest, top) + nan_if_infinite(peak)

    scale = per_temperature(job)
    by_log_prob = load_per_row(job, unit, lane, job.log_prob) * scale
    by_entropy = load_per_row(job, unit, lane, job.entropy) * scale
    by_cross = load_per_row(job, unit, lane, job.cross) * scale
    others = load_per_row(job, unit, lane, job.logsumexp) * scale
    others -= by_cross * load_per_row(job, unit, lane, job.mass)
    others -= by_entropy * load_per_row(job, unit, lane, job.depth)

    x, weight, ignored, _ = targets_of(job, lane)
    value, tilt = _plain((others - by_log_prob) / total), _plain(by_entropy / total)
    row = Coefficients(value, frame, peak, tilt, _plain(by_cross), where(ignored, 1.0, 0.0))
    z, slope = capped(job, x)
    term = exp_in(job, z, frame)
    # 1 - p, which cancels only for the peak.
    missed = where(z == peak, top * rest, total - term) / total
    at_target = by_log_prob * missed
    if job.entropy.itemsize or job.cross.itemsize or job.logsumexp.itemsize:
        at_target += _by_z(job, row, others / total, term, z, mixed(job, splat(job.lanes, 0.0), weight))
    note_target_results(job, lane, where(ignored, 0.0, _plain(at_target * slope)))
    return row


@kernel
def _plain(number: Vec) -> Vec:
    """An upstream NaN may have any payload, but the result's storage `has_short_nans`."""
    return where(number == number, number, NAN)


@kernel
def _by_z(job: Job, row: Coefficients, value: Vec, term: Vec, z: Vec, q: Vec) -> Vec:
    gradient = term * value
    if job.entropy.itemsize:
        gradient = fma(term * depth_below(job, row.peak, z), row.tilt, gradient)
    return fma(q, row.cross, gradient) if job.cross.itemsize else gradient
