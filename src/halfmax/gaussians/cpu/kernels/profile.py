"""Evaluates a Gaussian of unit height on a strip, in either compute format.

A lane is a column, so z1 is fixed while a loop runs down the rows, and only z2 changes.
"""

import math
from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import fma, low_bits_as_exponent, maximum, polynomial, where
from halfmax.backends.cpu.simd.grids import lane_numbers, vector_numbers
from halfmax.backends.cpu.simd.lanes import all_true
from halfmax.backends.cpu.simd.types import Vec
from halfmax.core.coefficients import EXP2_SINGLE
from halfmax.gaussians.cpu.kernels.config import Config, Run, Sample
from halfmax.gaussians.cpu.kernels.table import pixels_between
from halfmax.gaussians.cpu.layout import BLOCK_ROWS, Args, Gaussian
from halfmax.gaussians.rules import BASE_2

ROUNDER = 1.5 * 2.0**52
"""(x + ROUNDER) - ROUNDER rounds a float64 to a whole number."""
EXP_ROUNDER = 1.5 * 2.0**23 + 127
"""Adding it to a float32 leaves the nearest integer, plus the exponent's bias, in the lowest bits."""
FEW_ROWS = 16
"""Up to this many rows, evaluating them all is quicker than finding which can be skipped."""


class Profile(NamedTuple):
    """A Gaussian, shifted so that one sub-pixel of each pixel lies at integer coordinates.

    The centre's x is split into an integer, which is subtracted exactly, and a fraction, so that it may be large.
    The mean over a sub-pixel is the value at its centre times 1 + h11 (z1^2 - 1) + h12 z1 z2 + h22 (z2^2 - 1).
    """

    whole_x: float
    fraction_x: float
    y: float
    inv_sigma_x: float
    slope: float
    inv_sigma_y: float
    h11: float
    h12: float
    h22: float
    reach: float
    decay: float


@kernel
def profile_of(args: Args, gaussian: Gaussian, sample: Sample) -> Profile:
    x, y, a, c = gaussian.x - sample.x, gaussian.y - sample.y, gaussian.inv_sigma_x, gaussian.inv_sigma_y
    whole_x, b = (x + ROUNDER) - ROUNDER, -c * gaussian.slope
    h11, h12, h22 = sample.laplacian * a * a, 2 * sample.laplacian * a * b, sample.laplacian * (b * b + c * c)
    return Profile(whole_x, x - whole_x, y, a, gaussian.slope, c, h11, h12, h22, args.reach, gaussian.decay)


@kernel
def rows_reached(config: Config, profile: Profile, strip: int, top: int, bottom: int) -> tuple[int, int]:
    """Those of the rows from `top` to `bottom` in which the strip may meet the cutoff's ellipse.

    Callers ask one strip ahead, to hide the square root's latency.
    """
    if bottom - top <= FEW_ROWS:
        return top, bottom
    half_strip = (config.width - 1) / 2
    dx = strip * config.width + half_strip - (profile.whole_x + profile.fraction_x)
    nearest = (abs(dx) - half_strip if abs(dx) > half_strip else 0.0) * profile.inv_sigma_x
    spare = profile.reach * profile.reach - nearest * nearest
    half_height = math.sqrt(spare if spare > 0 else 0.0) / profile.inv_sigma_y + abs(profile.slope) * half_strip
    ridge = profile.y + profile.slope * dx
    return pixels_between(ridge - half_height, ridge + half_height, top, bottom)


@kernel
def z1_of(config: Config, profile: Profile, strip: int) -> Vec:
    dx = (lane_numbers(config.lanes) + (strip * config.width - profile.whole_x)) - profile.fraction_x
    return dx * profile.inv_sigma_x


@kernel
def walk(
    config: Config, run: Run, profile: Profile, strip: int, rows: tuple[int, int], visit: Any, given: Any, sums: Any
) -> Any:
    """For each block of rows, `sums = visit(config, given, sums, row, BASE_2 * z2, value, is_inside)`.

    Outside the cutoff the value may be anything. Only a run's first block takes an exponential: down a column,
    the ratios of successive values form a geometric sequence, so each later block takes two multiplications.
    """
    z1, z2_rate = BASE_2 * z1_of(config, profile, strip), BASE_2 * profile.inv_sigma_y
    z1_exponent, room = config.narrow(-z1 * z1), fma(-z1, z1, BASE_2 * BASE_2 * profile.reach * profile.reach)
    # z2 is 0 along the ridge y + slope * dx. To avoid cancellation in float32, it is measured from the pixel where
    # that ridge crosses the strip's column nearest to the centre.
    centre_lane = profile.whole_x - strip * config.width
    lane = min(max(centre_lane, 0.0), config.width - 1.0)
    ridge = profile.y + profile.slope * (lane - centre_lane - profile.fraction_x)
    ridge_row = (ridge + ROUNDER) - ROUNDER
    z2_at_ridge_row = fma(lane_numbers(config.lanes) - lane, -z2_rate * profile.slope, z2_rate * (ridge_row - ridge))
    step, blocks = BLOCK_ROWS * z2_rate, 1 + int(run.sigmas / BLOCK_ROWS / profile.inv_sigma_y)
    row, bottom = rows
    while row < bottom:
        z2 = fma(vector_numbers(config.block) + (row - ridge_row), z2_rate, z2_at_ridge_row)
        value = config.narrow(_exp2(config.narrow(fma(-config.narrow(z2), config.narrow(z2), z1_exponent))))
        # The ratio to the next block's value, minus 1. In long runs it is near 0, where it rounds more finely.
        growth = _exp2(fma(z2, -2 * step, -step * step)) - 1.0
        is_near_or_past = all_true(where(room > 0.0, z2, 0.0) > -run.sigmas * BASE_2)
        end = min(row + BLOCK_ROWS * (run.blocks if is_near_or_past else min(blocks, run.blocks)), bottom)
        while True:
            sums = visit(config, given, sums, row, z2, value, z2 * z2 < room)
            row += BLOCK_ROWS
            if run.blocks == 1 or row >= end:
                break
            z2, value, growth = z2 + step, fma(value, growth, value), fma(growth, 1 + profile.decay, profile.decay)
    return sums


@kernel
def _exp2(x: Vec) -> Vec:
    """2**x = 2**round(x) * polynomial(x - round(x)), and exactly 0 from -127 down."""
    clamped = maximum(-127.0, x)
    whole = clamped + EXP_ROUNDER
    return polynomial(clamped + (EXP_ROUNDER - whole), EXP2_SINGLE) * low_bits_as_exponent(whole)
