# mypy: allow-untyped-decorators
"""The first step: in float64, factor each covariance and find the Gaussian's bounding box and sub-pixels."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from halfmax.gaussians import rules

FADED, RESOLVED = tl.constexpr(rules.FADED), tl.constexpr(rules.RESOLVED)
LEVELS, FINEST = tl.constexpr(len(rules.LEVELS)), tl.constexpr(rules.LEVELS[-1])
MAX_VARIANCE, MAX_ASYMMETRY = tl.constexpr(rules.MAX_SIGMA**2), tl.constexpr(rules.MAX_ASYMMETRY)
INFINITY, TWO_PI = tl.constexpr(math.inf), tl.constexpr(2 * math.pi)
MAX_WHOLE = tl.constexpr(2.0**30 - 2.0**10)
"""The limit of a centre's integer part, so that pixel - centre fits 32 bits. Any excess goes into the fraction."""


class Table(NamedTuple):
    """`integers` holds an `Extent` and `floats` a `Gaussian` in each of their `count` columns."""

    integers: tl.tensor
    floats: tl.tensor
    count: tl.tensor


class Extent(NamedTuple):
    """A Gaussian's bounding box, its centre's integer part, and its rows of `rules.SAMPLES`."""

    left: tl.tensor
    right: tl.tensor
    top: tl.tensor
    bottom: tl.tensor
    whole_x: tl.tensor
    whole_y: tl.tensor
    first: tl.tensor
    finer: tl.tensor
    """Where the samples of the next finer level start, if two levels are blended. Otherwise it equals `end`."""
    end: tl.tensor


class Gaussian(NamedTuple):
    """Its shape is exp(-(z1**2 + z2**2) / 2), with z1 = inv_sigma_x * dx and z2 = inv_sigma_y * (dy - slope * dx)."""

    fraction_x: tl.tensor
    fraction_y: tl.tensor
    inv_sigma_x: tl.tensor
    slope: tl.tensor
    slope_low: tl.tensor
    """What rounding the slope to float32 left out."""
    inv_sigma_y: tl.tensor
    unit_peak: tl.tensor
    peak: tl.tensor
    """The value at the centre: flux * unit_peak."""
    weight: tl.tensor
    """The coarser level's share in a blend. The next three are its derivatives by the covariance."""
    d_xx: tl.tensor
    d_xy: tl.tensor
    d_yy: tl.tensor


@triton.jit(do_not_specialize=["gaussians", "height", "width"])
def prepare(
    table: Table,
    inputs: tl.tuple,
    fault: tl.tensor,
    gaussians: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    reach: tl.tensor,
    min_variance: tl.tensor,
    integrates: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill the table. An invalid Gaussian gets an empty box, and sets `fault`."""
    fluxes, means, covs, origins = inputs
    # Lanes past the end do the last Gaussian again.
    at = tl.minimum(tl.program_id(0).to(tl.int64) * block + tl.arange(0, block), table.count - 1)
    flux, origin, cov = tl.load(fluxes + at), origins + 2 * (at // gaussians), covs + 4 * at
    x, y = tl.load(means + 2 * at) - tl.load(origin), tl.load(means + 2 * at + 1) - tl.load(origin + 1)
    xx, upper, lower, yy = tl.load(cov), tl.load(cov + 1), tl.load(cov + 2), tl.load(cov + 3)
    xy, stretch, asymmetry = (upper + lower) * 0.5, (xx - yy) * 0.5, upper - lower
    major, determinant = (xx + yy) * 0.5 + tl.sqrt(stretch * stretch + xy * xy), xx * yy - xy * xy
    minor = determinant / major

    is_valid = (xx > 0) & (determinant > 0) & (minor >= min_variance) & (major <= MAX_VARIANCE)
    is_valid &= asymmetry * asymmetry <= xx * yy * (MAX_ASYMMETRY * MAX_ASYMMETRY)
    is_valid &= (tl.abs(flux) < INFINITY) & (tl.abs(x) < INFINITY) & (tl.abs(y) < INFINITY)
    if tl.min(is_valid.to(tl.int32)) == 0:
        tl.store(fault, 1)

    first, finer, end, weight, d_xx, d_xy, d_yy = _blend(major, minor, stretch, xy, integrates)
    sigma_x, inv_area, margin = tl.sqrt(xx), 1 / tl.sqrt(determinant), tl.where(end - first > 1, 0.5, 0.0)
    left, right, whole_x = _span(x, reach * sigma_x + margin, width, is_valid)
    top, bottom, whole_y = _span(y, reach * tl.sqrt(yy) + margin, height, is_valid)
    integers = (left, right, top, bottom, whole_x, whole_y, first, finer, end)
    unit_peak, slope = inv_area / TWO_PI, xy / xx
    slope_low = slope - slope.to(tl.float32)
    shape = (x - whole_x, y - whole_y, 1 / sigma_x, slope, slope_low, sigma_x * inv_area, unit_peak, flux * unit_peak)
    _store_fields(table.integers + at, table.count, integers)
    _store_fields(table.floats + at, table.count, shape + (weight, d_xx, d_xy, d_yy))  # noqa: RUF005


@triton.jit
def extent_at(table: Table, at: tl.tensor) -> Extent:
    return Extent(*_load_fields(table.integers + at, table.count, 9))


@triton.jit
def gaussian_at(table: Table, at: tl.tensor) -> Gaussian:
    return Gaussian(*_load_fields(table.floats + at, table.count, 12))


@triton.jit
def _load_fields(pointer: tl.tensor, pitch: tl.tensor, count: tl.constexpr) -> tl.tuple:
    fields: tl.tuple = ()
    for _ in tl.static_range(count):
        fields += (tl.load(pointer),)
        pointer += pitch
    return fields


@triton.jit
def _store_fields(pointer: tl.tensor, pitch: tl.tensor, fields: tl.tuple) -> None:
    for place in tl.static_range(len(fields)):
        tl.store(pointer, fields[place])
        pointer += pitch


@triton.jit
def _span(centre: tl.tensor, half_size: tl.tensor, size: tl.tensor, is_valid: tl.tensor) -> tl.tuple:
    """Along one axis: the first pixel reached, one past the last, and the centre's whole part."""
    first = tl.where(is_valid, _clipped(centre - half_size + 1, 0, size), 0)
    end = tl.where(is_valid, _clipped(centre + half_size + 1, 0, size), 0)
    whole = tl.where(is_valid, _clipped(tl.floor(centre + 0.5), -MAX_WHOLE, MAX_WHOLE), 0)
    return first.to(tl.int32), end.to(tl.int32), whole.to(tl.int32)


@triton.jit
def _clipped(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _blend(major: tl.tensor, minor: tl.tensor, stretch: tl.tensor, xy: tl.tensor, integrates: tl.constexpr) -> tl.tuple:
    """Choose the coarsest level of sub-pixels that resolves the minor axis. `major` and `minor` are variances."""
    count = tl.full(minor.shape, 1, tl.int32)
    first = count * integrates
    for _ in tl.static_range((LEVELS - 1) * integrates):
        has_faded = count * minor <= FADED
        first, count = tl.where(has_faded, first + count, first), tl.where(has_faded, 4 * count, count)
    is_blended = (first > 0) & (count < FINEST * FINEST) & (count * minor < RESOLVED)
    along, d_along = _smooth_step(count, major, is_blended)
    across, d_across = _smooth_step(count, minor, is_blended)
    by_major, by_minor = d_along * across, along * d_across
    by_size, by_shape = (by_major + by_minor) * 0.5, tl.where(major > minor, (by_major - by_minor) / (major - minor), 0)
    end = first + tl.where(is_blended, 5 * count, count)
    d_xx, d_yy = by_size + by_shape * stretch, by_size - by_shape * stretch
    return first, first + count, end, along * across, d_xx, by_shape * xy, d_yy


@triton.jit
def _smooth_step(count: tl.tensor, variance: tl.tensor, is_blended: tl.tensor) -> tl.tuple:
    t = tl.where(is_blended, _clipped((count * variance - FADED) / (RESOLVED - FADED), 0, 1), 1)
    return t * t * (3 - 2 * t), 6 * t * (1 - t) * count / (RESOLVED - FADED)
