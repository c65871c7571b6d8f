# mypy: allow-untyped-decorators
"""The backward kernel. Each program sums d(loss) / d(model) against the derivatives of one Gaussian."""

import triton
import triton.language as tl

from halfmax.gaussians.gpu.model import pixels, read, store_record, tile_counts
from halfmax.gaussians.gpu.profile import BASE_2, Args, Columns, Config, columns_of, sample_weight, values
from halfmax.gaussians.gpu.table import Extent, Table, extent_at, gaussian_at


@triton.jit
def differentiate(
    config: Config,
    args: Args,
    table: Table,
    flux: tl.tensor,
    weights: tl.tuple,
    tile_sums: tl.tensor,
    results: tl.tuple,
) -> None:
    """`weights` is d(loss) / d(model). `tile_sums` is None, or from `compare`, whose masked tiles are then skipped."""
    at = tl.program_id(0).to(tl.int64)
    image, extent, gaussian = at // args.gaussians, extent_at(table, at), gaussian_at(table, at)
    zeros = tl.full((config.columns,), 0, tl.float64)  # sij sums the i-th derivative by -z1 and the j-th by -z2.
    s00, s10, s01, s20, s11, s02, by_blend = zeros, zeros, zeros, zeros, zeros, zeros, zeros
    is_seen = (extent.left < extent.right) & (extent.top < extent.bottom)
    number = extent.first
    while is_seen & (number < extent.end):
        weight, d_weight = sample_weight(args, extent, gaussian, number)
        left = extent.left // config.columns * config.columns
        while left < extent.right:
            columns = columns_of(args, extent, gaussian, number, left + tl.arange(0, config.columns))
            sums = _hermite_sums(columns, _power_sums(config, args, extent, columns, image, left, weights, tile_sums))
            s00, s10, s01 = s00 + weight * sums[0], s10 + weight * sums[1], s01 + weight * sums[2]
            s20, s11, s02 = s20 + weight * sums[3], s11 + weight * sums[4], s02 + weight * sums[5]
            by_blend += d_weight * sums[0]
            left += config.columns
        number += 1

    # z1 = a dx and z2 = b dx + c dy.
    a, c = gaussian.inv_sigma_x.to(tl.float64), gaussian.inv_sigma_y.to(tl.float64)
    b, unit_peak = -gaussian.slope * c, gaussian.unit_peak.to(tl.float64)
    peak = tl.load(flux + at) * unit_peak
    d_flux, d_x, d_y = tl.sum(unit_peak * s00), tl.sum(peak * (a * s10 + b * s01)), tl.sum(peak * c * s01)
    d_xx = tl.sum(peak * ((a * a * s20 + b * b * s02) * 0.5 + a * b * s11 + by_blend * gaussian.d_xx))
    d_xy = tl.sum(peak * (c * (a * s11 + b * s02) * 0.5 + by_blend * gaussian.d_xy))
    d_yy = tl.sum(peak * (c * c * s02 * 0.5 + by_blend * gaussian.d_yy))
    store_record(results[0], at, (d_flux,))
    store_record(results[1], at, (d_x, d_y))
    store_record(results[2], at, (d_xx, d_xy, d_xy, d_yy))


@triton.jit
def _power_sums(
    config: Config,
    args: Args,
    extent: Extent,
    columns: Columns,
    image: tl.tensor,
    left: tl.tensor,
    weights: tl.tuple,
    tile_sums: tl.tensor,
) -> tl.tuple:
    """Down each column, the sums of the weights times the Gaussian times the powers of BASE_2 * z2."""
    down, across = tile_counts(config, args)
    zeros = tl.full((config.columns,), 0, tl.float32)
    m0, m1, m2, m3, m4 = zeros, zeros, zeros, zeros, zeros
    top = extent.top // config.rows * config.rows
    while top < extent.bottom:
        tile = (image * down + top // config.rows) * across + left // config.columns
        if True if tile_sums is None else tl.load(tile_sums + 3 * tile + 2) > 0:
            y, x, is_pixel = pixels(config, args, top, left)
            z2, value, is_inside = values(config, args, columns, top - extent.whole_y)
            term = tl.where(is_inside, value.to(tl.float32) * read(weights, image, y, x, is_pixel), 0.0)
            square = z2 * z2
            second = term * square
            m0, m1, m2 = m0 + tl.sum(term, 0), m1 + tl.sum(term * z2, 0), m2 + tl.sum(second, 0)
            m3, m4 = m3 + tl.sum(second * z2, 0), m4 + tl.sum(second * square, 0)
        top += config.rows
    return m0, m1, m2, m3, m4


@triton.jit
def _hermite_sums(columns: Columns, powers: tl.tuple) -> tl.tuple:
    """s00, s10, s01, s20, s11 and s02. A Gaussian's k-th derivative by -z is itself times the Hermite polynomial He_k.

    pk is He_k(z1), and qk is a column's sum with the factor He_k(z2).
    """
    p1 = columns.z1
    p2 = p1 * p1 - 1
    p3 = p1 * (p2 - 2)
    p4 = p1 * p3 - 3 * p2
    unit: tl.constexpr = 1 / BASE_2
    q0, q1, q2 = powers[0], powers[1] * unit, powers[2] * (unit * unit) - powers[0]
    q3 = powers[3] * (unit * unit * unit) - 3 * q1
    q4 = powers[4] * (unit * unit * unit * unit) - 6 * q2 - 3 * q0
    p, q = (tl.full(p1.shape, 1, p1.dtype), p1, p2, p3, p4), (q0, q1, q2, q3, q4)
    s00, s10, s01 = _pixel_mean(columns, p, q, 0, 0), _pixel_mean(columns, p, q, 1, 0), _pixel_mean(columns, p, q, 0, 1)
    s20, s11, s02 = _pixel_mean(columns, p, q, 2, 0), _pixel_mean(columns, p, q, 1, 1), _pixel_mean(columns, p, q, 0, 2)
    return s00, s10, s01, s20, s11, s02


@triton.jit
def _pixel_mean(columns: Columns, p: tl.tuple, q: tl.tuple, i: tl.constexpr, j: tl.constexpr) -> tl.tensor:
    """sij at the sub-pixels' centres, plus the second derivatives that turn it into a mean over the sub-pixels."""
    return p[i] * (q[j] + columns.h22 * q[j + 2]) + columns.h12 * p[i + 1] * q[j + 1] + columns.h11 * p[i + 2] * q[j]
