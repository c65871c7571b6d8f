# mypy: allow-untyped-decorators
"""The kernels in which a program makes one tile of the model, and delivers it or compares it with the data."""

from typing import Any

import triton
import triton.language as tl

from halfmax.gaussians import rules
from halfmax.gaussians.gpu.profile import BINARY, Job, columns_of, fused, sample_weight, values
from halfmax.gaussians.gpu.table import INFINITY, Table, extent_at, gaussian_at

MAX_IERR = tl.constexpr(rules.MAX_IERR)
BOXES_AT_ONCE = tl.constexpr(64)


@triton.jit
def render(spec: tl.constexpr, job: Job, table: Table, model: tl.tensor) -> None:
    image, top, left = _own_tile(spec, job)
    y, x, is_pixel = pixels(spec, job, top, left)
    tl.store(model + (image * job.height + y) * job.width + x, _paint(spec, job, table, image, top, left), is_pixel)


@triton.jit
def compare(
    spec: tl.constexpr,
    job: Job,
    table: Table,
    data: tl.tuple,
    ierrs: tl.tuple,
    backgrounds: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
) -> None:
    """Writes the derivative by each pixel of the model, and the tile's chi-square and derivative by the background.

    A tile that is wholly masked writes only its sums.
    """
    image, top, left = _own_tile(spec, job)
    y, x, is_pixel = pixels(spec, job, top, left)
    ierr, background = read(ierrs, image, y, x, is_pixel).to(tl.float32), tl.load(backgrounds + image)
    chi2, d_background = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    is_valid = tl.min(((ierr >= 0) & (ierr < MAX_IERR)).to(tl.int32)) == 1
    if tl.max(ierr) > 0:
        model = _paint(spec, job, table, image, top, left)
        signal = read(data, image, y, x, is_pixel)
        if signal.dtype.primitive_bitwidth <= 16 or signal.dtype == tl.float32:
            signal = signal.to(tl.float32)
        else:
            signal = signal.to(tl.float64)
        residual = tl.where(ierr == 0, 0.0, ierr * ((signal - background.to(signal.dtype)).to(tl.float32) - model))
        d_model = residual * ierr * -2
        tl.store(weights + (image * job.height + y) * job.width + x, d_model, is_pixel)
        chi2 = tl.sum(tl.sum(residual * residual, 0).to(tl.float64))
        d_background = tl.sum(tl.sum(d_model, 0).to(tl.float64))
    own_sums = sums + 2 * tl.program_id(0).to(tl.int64)
    tl.store(own_sums, chi2)
    tl.store(own_sums + 1, d_background)
    tl.store(job.faults + 1, 1, ~(is_valid & (tl.abs(chi2 + d_background + background) < INFINITY)))


@triton.jit
def pixels(spec: tl.constexpr, job: Job, top: tl.tensor, left: tl.tensor) -> Any:
    y, x = top + tl.arange(0, spec.rows)[:, None], left + tl.arange(0, spec.columns)[None, :]
    # Wide loads would give a thread several columns, and so several values of z1.
    return y.to(tl.int64), tl.multiple_of(x.to(tl.int64), [1, 1]), (y < job.height) & (x < job.width)


@triton.jit
def read(source: tl.tuple, image: tl.tensor, y: tl.tensor, x: tl.tensor, is_pixel: tl.tensor) -> tl.tensor:
    """`source` is an array and its three strides."""
    return tl.load(source[0] + image * source[1] + y * source[2] + x * source[3], is_pixel, 0)


@triton.jit
def tile_counts(spec: tl.constexpr, job: Job) -> Any:
    return (job.height + spec.rows - 1) // spec.rows, (job.width + spec.columns - 1) // spec.columns


@triton.jit
def _own_tile(spec: tl.constexpr, job: Job) -> Any:
    down, across = tile_counts(spec, job)
    band, strip = tl.program_id(0) // across, tl.program_id(0) % across
    return (band // down).to(tl.int64), band % down * spec.rows, strip * spec.columns


@triton.jit
def _paint(spec: tl.constexpr, job: Job, table: Table, image: tl.tensor, top: tl.tensor, left: tl.tensor) -> Any:
    model = tl.full((spec.rows, spec.columns), 0, tl.float32)
    lanes, start = tl.arange(0, BOXES_AT_ONCE), image * job.gaussians
    end = start + job.gaussians
    while start < end:
        box = extent_at(table, tl.minimum(start + lanes, end - 1))
        meets = tl.maximum(box.left, left) < tl.minimum(box.right, left + spec.columns)
        meets &= (tl.maximum(box.top, top) < tl.minimum(box.bottom, top + spec.rows)) & (start + lanes < end)
        lane = tl.min(tl.where(meets, lanes, BOXES_AT_ONCE))
        while lane < BOXES_AT_ONCE:
            model = _add_gaussian(spec, job, table, start + lane, top, left, model)
            lane = tl.min(tl.where(meets & (lanes > lane), lanes, BOXES_AT_ONCE))
        start += BOXES_AT_ONCE
    return model


@triton.jit
def _add_gaussian(
    spec: tl.constexpr, job: Job, table: Table, at: tl.tensor, top: tl.tensor, left: tl.tensor, model: tl.tensor
) -> Any:
    extent, gaussian = extent_at(table, at), gaussian_at(table, at)
    number = extent.first
    while number < extent.end:
        columns = columns_of(job, extent, gaussian, number, left + tl.arange(0, spec.columns))
        z2, value, is_inside = values(spec, job, columns, top - extent.whole_y + tl.arange(0, spec.rows))
        # The pixel's mean exceeds its centre by a quadratic in z2.
        constant = (columns.h11 * (columns.z1 * columns.z1 - 1) - columns.h22).to(spec.compute)[None, :]
        linear = (columns.z1 * (columns.h12 * (1 / BINARY))).to(spec.compute)[None, :]
        square, narrow_z2 = (columns.h22 * (1 / (BINARY * BINARY))).to(spec.compute), z2.to(spec.compute)
        excess = fused(spec, fused(spec, square, narrow_z2, linear), narrow_z2, constant)
        mean = fused(spec, value, excess, value)
        weight, _ = sample_weight(job, extent, gaussian, number)
        model = tl.where(is_inside, model + gaussian.flux * gaussian.height * weight * mean.to(tl.float32), model)
        number += 1
    return model
