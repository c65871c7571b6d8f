# mypy: allow-untyped-decorators
"""What is done once for each Gaussian, in float64, and the table that passes it to the other kernels."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from halfmax.gaussians import rules

FADED, RESOLVED = tl.constexpr(rules.FADED), tl.constexpr(rules.RESOLVED)
LEVELS, FINEST = tl.constexpr(len(rules.LEVELS)), tl.constexpr(rules.LEVELS[-1])
MAX_FLUX, MAX_ASYMMETRY = tl.constexpr(rules.MAX_FLUX), tl.constexpr(rules.MAX_ASYMMETRY)
MAX_VARIANCE = tl.constexpr(rules.MAX_SIGMA**2)
INFINITY, TWO_PI = tl.constexpr(math.inf), tl.constexpr(2 * math.pi)
MAX_WHOLE = tl.constexpr(2.0**30 - 2.0**10)
"""So that a pixel less a centre fits 32 bits. The fraction of a more distant centre takes the rest."""


class Table(NamedTuple):
    """Both have a row for each field of their record, and a column for each Gaussian."""

    integers: Any
    floats: Any
    count: Any


class Extent(NamedTuple):
    """A Gaussian's box, its centre's whole part, and its rows of `rules.SAMPLES`: one level and perhaps the next."""

    left: Any
    right: Any
    top: Any
    bottom: Any
    whole_x: Any
    whole_y: Any
    first: Any
    finer: Any
    end: Any


class Gaussian(NamedTuple):
    """With d = pixel - centre, z1 = per_x * dx and z2 = per_y * (dy - slope * dx) are in sigmas, and independent."""

    fraction_x: Any
    fraction_y: Any
    per_x: Any
    slope: Any
    per_y: Any
    height: Any
    flux: Any
    weight: Any
    """Of the coarser level. Its derivatives by the covariance follow."""
    d_xx: Any
    d_xy: Any
    d_yy: Any


@triton.jit(do_not_specialize=["gaussians", "height", "width"])
def prepare(
    table: Table,
    inputs: tl.tuple,
    faults: tl.tensor,
    gaussians: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    reach: tl.tensor,
    least_variance: tl.tensor,
    integrates: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A Gaussian that `faults.py` would refuse gets an empty box."""
    fluxes, means, covs, origins = inputs
    # Lanes past the end do the last Gaussian again.
    at = tl.minimum(tl.program_id(0).to(tl.int64) * block + tl.arange(0, block), table.count - 1)
    flux, origin, cov = tl.load(fluxes + at), origins + 2 * (at // gaussians), covs + 4 * at
    x, y = tl.load(means + 2 * at) - tl.load(origin), tl.load(means + 2 * at + 1) - tl.load(origin + 1)
    xx, upper, lower, yy = tl.load(cov), tl.load(cov + 1), tl.load(cov + 2), tl.load(cov + 3)
    xy, stretch, asymmetry = (upper + lower) * 0.5, (xx - yy) * 0.5, upper - lower
    major, determinant = (xx + yy) * 0.5 + tl.sqrt(stretch * stretch + xy * xy), xx * yy - xy * xy
    minor = determinant / major

    is_valid = (xx > 0) & (determinant > 0) & (minor >= least_variance) & (major <= MAX_VARIANCE)
    is_valid &= asymmetry * asymmetry <= xx * yy * (MAX_ASYMMETRY * MAX_ASYMMETRY)
    is_valid &= (tl.abs(flux) <= MAX_FLUX) & (tl.abs(x) < INFINITY) & (tl.abs(y) < INFINITY)
    if tl.min(is_valid.to(tl.int32)) == 0:
        tl.store(faults, 1)

    first, finer, end, weight, d_xx, d_xy, d_yy = _blend(major, minor, stretch, xy, integrates)
    sigma_x, per_area, margin = tl.sqrt(xx), 1 / tl.sqrt(determinant), tl.where(end - first > 1, 0.5, 0.0)
    left, right, whole_x = _place(x, reach * sigma_x + margin, width, is_valid)
    top, bottom, whole_y = _place(y, reach * tl.sqrt(yy) + margin, height, is_valid)
    integers = (left, right, top, bottom, whole_x, whole_y, first, finer, end)
    shape = (x - whole_x, y - whole_y, 1 / sigma_x, xy / xx, sigma_x * per_area, per_area / TWO_PI)
    _store_fields(table.integers + at, table.count, integers)
    _store_fields(table.floats + at, table.count, shape + (flux, weight, d_xx, d_xy, d_yy))  # noqa: RUF005


@triton.jit
def extent_at(table: Table, at: tl.tensor) -> Extent:
    return Extent(*_load_fields(table.integers + at, table.count, 9))


@triton.jit
def gaussian_at(table: Table, at: tl.tensor) -> Gaussian:
    return Gaussian(*_load_fields(table.floats + at, table.count, 11))


@triton.jit
def _load_fields(pointer: tl.tensor, pitch: tl.tensor, count: tl.constexpr) -> Any:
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
def _place(centre: tl.tensor, half_size: tl.tensor, size: tl.tensor, is_valid: tl.tensor) -> Any:
    """Along one axis: the first pixel reached, one past the last, and the centre's whole part."""
    first = tl.where(is_valid, _clipped(centre - half_size + 1, 0, size), 0)
    end = tl.where(is_valid, _clipped(centre + half_size + 1, 0, size), 0)
    whole = tl.where(is_valid, _clipped(tl.floor(centre + 0.5), -MAX_WHOLE, MAX_WHOLE), 0)
    return first.to(tl.int32), end.to(tl.int32), whole.to(tl.int32)


@triton.jit
def _clipped(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _blend(major: tl.tensor, minor: tl.tensor, stretch: tl.tensor, xy: tl.tensor, integrates: tl.constexpr) -> Any:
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
def _smooth_step(count: tl.tensor, variance: tl.tensor, is_blended: tl.tensor) -> Any:
    t = tl.where(is_blended, _clipped((count * variance - FADED) / (RESOLVED - FADED), 0, 1), 1)
    return t * t * (3 - 2 * t), 6 * t * (1 - t) * count / (RESOLVED - FADED)
