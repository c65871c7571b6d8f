"""The backward pass of the losses. It sums nothing, since the forward pass kept each row's statistics."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.kernels.elementary import Frame, exp, finite, frame_at
from halfmax.backends.gpu.kernels.scores import capped, depth_below, per_temperature, read_index, read_target_weights
from halfmax.backends.gpu.kernels.statistics import nan_if_infinite
from halfmax.backends.gpu.kernels.wide import Wide, exact_sum, quotient, rounded, widen
from halfmax.backends.gpu.loops.job import Job, has
from halfmax.backends.gpu.loops.tiles import Rows, Tile, load, load_per_row, pick


class Coefficients(NamedTuple):
    """The gradient by z is exp(z in the frame) * (flat + tilt * depth) + cross * q, except at the target."""

    frame: Any
    peak: Any
    flat: Any
    tilt: Any
    cross: Any
    target: Any
    """Its position, or -1."""
    flat_at_target: Any
    """Without the part of `log_prob`, which would cancel and so comes finished, as `pull`."""
    pull: Any
    is_ignored: Any


class ScoreGradient:
    """The operand with a score's name is that score's upstream gradient."""

    sum_count, values_held = 0, 2

    @triton.jit
    def read(spec: tl.constexpr, job: Job, tile: Tile) -> tl.tuple:
        return load(spec, job, tile, "first", 0.0), read_target_weights(spec, job, tile)

    @triton.jit
    def conclude(spec: tl.constexpr, job: Job, rows: Rows, summary: None) -> Coefficients:
        peak, rest = load_per_row(spec, job, rows, "peak"), load_per_row(spec, job, rows, "rest")
        usual = frame_at(spec, job.numbers, peak)
        frame = Frame(usual.offset, usual.shift - 1.0)  # The total then exceeds 1, so no quotient overflows.
        top = exp(spec, job.numbers, finite(spec, peak), frame) + nan_if_infinite(peak)
        total = exact_sum(top, top * rest)

        by_log_prob, by_entropy = _upstream(spec, job, rows, "log_prob"), _upstream(spec, job, rows, "entropy")
        by_cross, others = _upstream(spec, job, rows, "cross"), _upstream(spec, job, rows, "logsumexp")
        others = tl.fma(-by_cross, load_per_row(spec, job, rows, "mass"), others)
        others = tl.fma(-by_entropy, load_per_row(spec, job, rows, "depth"), others)

        index, is_ignored, is_in_range = read_index(spec, job, rows)
        z = capped(spec, job.numbers, pick(spec, job, rows, index, is_in_range))[0]
        missed = tl.where(z == peak, top * rest, (total.high - exp(spec, job.numbers, z, frame)) + total.low)
        return Coefficients(
            frame,
            peak,
            _share(spec, others - by_log_prob, total),
            _share(spec, by_entropy, total),
            by_cross,
            tl.where(is_in_range, index, -1),
            _share(spec, others, total),
            by_log_prob * _share(spec, missed, total),
            is_ignored,
        )

    @triton.jit
    def finish(spec: tl.constexpr, job: Job, tile: Tile, values: tl.tuple, row: Coefficients) -> tl.tensor:
        x, q = values
        z, slope = capped(spec, job.numbers, x)
        term = exp(spec, job.numbers, z, row.frame)
        if has(spec, "log_prob"):
            is_target = tile.places == tl.minimum(tl.maximum(row.target - tile.start, -1), spec.block).to(tl.int32)
            gradient = tl.where(is_target, tl.fma(term, row.flat_at_target, row.pull), term * row.flat)
        else:
            gradient = term * row.flat
        if has(spec, "entropy"):
            gradient = tl.fma(term * depth_below(job.numbers, row.peak, z), row.tilt, gradient)
        if has(spec, "cross"):
            gradient = tl.fma(q, row.cross, gradient)
        return tl.where(row.is_ignored, 0.0, gradient * slope)


@triton.jit
def _upstream(spec: tl.constexpr, job: Job, rows: Rows, score: tl.constexpr) -> tl.tensor:
    return load_per_row(spec, job, rows, score) * per_temperature(job.numbers)


@triton.jit
def _share(spec: tl.constexpr, x: tl.tensor, total: Wide) -> tl.tensor:
    return rounded(quotient(spec, widen(x), total))
