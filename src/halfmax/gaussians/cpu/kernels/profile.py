"""A Gaussian of unit height on a strip, in either compute format.

A lane is a column, so z1 is fixed while a loop runs down the rows, and only z2 changes.
"""

import math
from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.kernels.elementary import frame_of, precise_exp
from halfmax.backends.cpu.simd.arithmetic import fma, splat, where
from halfmax.backends.cpu.simd.grids import lane_numbers, vector_numbers
from halfmax.backends.cpu.simd.lanes import all_true
from halfmax.backends.cpu.simd.types import Vec
from halfmax.gaussians.cpu.job import BLOCK_ROWS, Gaussian, Job
from halfmax.gaussians.cpu.kernels.records import Sample, Spec
from halfmax.gaussians.cpu.kernels.table import pixels_between
from halfmax.gaussians.rules import BINARY

ROUNDER = 1.5 * 2.0**52
"""Adding it to a float64 rounds to a whole number."""
FEW_ROWS = 16
"""It is quicker to do so few rows than to find out which of them can be skipped."""


class Profile(NamedTuple):
    """A Gaussian as one sample of each pixel sees it.

    The centre is a whole number and a fraction. The first is subtracted exactly, so coordinates may be large.
    The mean over a sub-pixel is the value at its centre times 1 + h11 (z1^2 - 1) + h12 z1 z2 + h22 (z2^2 - 1).
    """

    whole_x: float
    whole_y: float
    fraction_x: float
    fraction_y: float
    per_x: float
    slope: float
    per_y: float
    h11: float
    h12: float
    h22: float
    reach: float
    decay: float


@kernel
def profile_of(job: Job, gaussian: Gaussian, sample: Sample) -> Profile:
    x, y, a, c = gaussian.x - sample.x, gaussian.y - sample.y, gaussian.per_x, gaussian.per_y
    whole_x, whole_y, b = (x + ROUNDER) - ROUNDER, (y + ROUNDER) - ROUNDER, -c * gaussian.slope
    h11, h12, h22 = sample.laplacian * a * a, 2 * sample.laplacian * a * b, sample.laplacian * (b * b + c * c)
    fraction_x, fraction_y, slope = x - whole_x, y - whole_y, gaussian.slope
    return Profile(whole_x, whole_y, fraction_x, fraction_y, a, slope, c, h11, h12, h22, job.reach, gaussian.decay)


@kernel
def rows_reached(spec: Spec, profile: Profile, strip: int, top: int, bottom: int) -> tuple[int, int]:
    """Those of the rows from `top` to `bottom` in which the strip may meet the cutoff's ellipse.

    Callers ask one strip ahead, so that the core has other work while it waits for the root.
    """
    if bottom - top <= FEW_ROWS:
        return top, bottom
    half_strip = (spec.width - 1) / 2
    dx = strip * spec.width + half_strip - (profile.whole_x + profile.fraction_x)
    nearest = (abs(dx) - half_strip if abs(dx) > half_strip else 0.0) * profile.per_x
    spare = profile.reach * profile.reach - nearest * nearest
    half_height = math.sqrt(spare if spare > 0 else 0.0) / profile.per_y + abs(profile.slope) * half_strip
    ridge = profile.whole_y + profile.fraction_y + profile.slope * dx
    return pixels_between(ridge - half_height, ridge + half_height, top, bottom)


@kernel
def z1_of(spec: Spec, profile: Profile, strip: int) -> Vec:
    return _dx(spec, profile, strip) * profile.per_x


@kernel
def walk(
    spec: Spec, run: Any, profile: Profile, strip: int, rows: tuple[int, int], visit: Any, given: Any, sums: Any
) -> Any:
    """For each block of rows, `sums = visit(spec, given, sums, row, BINARY * z2, value, is_inside)`.

    Outside the cutoff the value may be anything. Only a run's first block takes an exponential: down a column,
    the ratio of each value to the one before is a geometric series, so the others take two multiplications.
    """
    z1, per_row = BINARY * z1_of(spec, profile, strip), BINARY * profile.per_y
    z1_exponent, room = spec.narrow(-z1 * z1), fma(-z1, z1, BINARY * BINARY * profile.reach * profile.reach)
    z2_at_centre = fma(_dx(spec, profile, strip), -per_row * profile.slope, -per_row * profile.fraction_y)
    step, blocks = BLOCK_ROWS * per_row, 1 + int(run.sigmas / BLOCK_ROWS / profile.per_y)
    row, bottom = rows
    while row < bottom:
        z2 = fma(vector_numbers(spec.block) + (row - profile.whole_y), per_row, z2_at_centre)
        value = spec.narrow(_exp2(spec, spec.narrow(fma(-spec.narrow(z2), spec.narrow(z2), z1_exponent))))
        # The ratio less 1, whose rounding errors are as much smaller as the run is longer.
        growth = _exp2(spec, fma(z2, -2 * step, -step * step)) - 1.0
        is_near_or_past = all_true(where(room > 0.0, z2, 0.0) > -run.sigmas * BINARY)
        end = min(row + BLOCK_ROWS * (run.blocks if is_near_or_past else min(blocks, run.blocks)), bottom)
        while True:
            sums = visit(spec, given, sums, row, z2, value, z2 * z2 < room)
            row += BLOCK_ROWS
            if run.blocks == 1 or row >= end:
                break
            z2, value, growth = z2 + step, fma(value, growth, value), fma(growth, 1 + profile.decay, profile.decay)
    return sums


@kernel
def _dx(spec: Spec, profile: Profile, strip: int) -> Vec:
    return (lane_numbers(spec.lanes) + (strip * spec.width - profile.whole_x)) - profile.fraction_x


@kernel
def _exp2(spec: Spec, x: Vec) -> Vec:
    zero = splat(spec.lanes, 0.0)
    return precise_exp(spec.base_two, x, frame_of(spec.base_two, zero, zero))
