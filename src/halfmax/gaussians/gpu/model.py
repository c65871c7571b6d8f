# mypy: allow-untyped-decorators
"""The kernels in which each program draws one tile of the model, and stores it or compares it with the data."""

import triton
import triton.language as tl

from halfmax.gaussians import rules
from halfmax.gaussians.gpu.profile import BASE_2, Args, Config, columns_of, fused, sample_weight, values
from halfmax.gaussians.gpu.table import INFINITY, Table, extent_at, gaussian_at

BOXES_AT_ONCE = tl.constexpr(64)
MIN_NORMAL = tl.constexpr(rules.MIN_NORMAL)


@triton.jit
def render(config: Config, args: Args, table: Table, model: tl.tensor) -> None:
    image, top, left = _own_tile(config, args)
    y, x, is_pixel = pixels(config, args, top, left)
    tl.store(model + (image * args.height + y) * args.width + x, _draw(config, args, table, image, top, left), is_pixel)


@triton.jit
def compare(
    config: Config,
    args: Args,
    table: Table,
    data: tl.tuple,
    ierrs: tl.tuple,
    backgrounds: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
) -> None:
    """Stores d(chi2) / d(model) in `weights`, unless the whole tile is masked.

    `sums` gets the tile's chi-square (NaN if the image must be redone), d(chi2) / d(background) and largest ierr.
    """
    image, top, left = _own_tile(config, args)
    y, x, is_pixel = pixels(config, args, top, left)
    exact_ierr, background = _widened(read(ierrs, image, y, x, is_pixel)), tl.load(backgrounds + image)
    ierr, is_in_range = exact_ierr.to(tl.float32), (exact_ierr == 0) | (exact_ierr >= MIN_NORMAL)
    chi2, d_background = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    is_valid, max_ierr = (tl.min(is_in_range.to(tl.int32)) == 1) & (tl.abs(background) < INFINITY), tl.max(ierr)
    if max_ierr > 0:
        model = _draw(config, args, table, image, top, left)
        signal = _widened(read(data, image, y, x, is_pixel))
        residual = tl.where(ierr == 0, 0.0, ierr * ((signal - background.to(signal.dtype)).to(tl.float32) - model))
        d_model = residual * ierr * -2
        tl.store(weights + (image * args.height + y) * args.width + x, d_model, is_pixel)
        chi2 = tl.sum(tl.sum(residual * residual, 0).to(tl.float64))
        d_background = tl.sum(tl.sum(d_model, 0).to(tl.float64))
    store_record(sums, tl.program_id(0).to(tl.int64), (tl.where(is_valid, chi2, float("nan")), d_background, max_ierr))


@triton.jit
def store_record(array: tl.tensor, index: tl.tensor, numbers: tl.tuple) -> None:
    for place in tl.static_range(len(numbers)):
        tl.store(array + len(numbers) * index + place, numbers[place])


@triton.jit
def pixels(config: Config, args: Args, top: tl.tensor, left: tl.tensor) -> tl.tuple:
    y, x = top + tl.arange(0, config.rows)[:, None], left + tl.arange(0, config.columns)[None, :]
    # Hiding the alignment prevents vector loads, which would give a thread several columns and so several z1.
    return y.to(tl.int64), tl.multiple_of(x.to(tl.int64), [1, 1]), (y < args.height) & (x < args.width)


@triton.jit
def read(source: tl.tuple, image: tl.tensor, y: tl.tensor, x: tl.tensor, is_pixel: tl.tensor) -> tl.tensor:
    """`source` is an array and its three strides."""
    return tl.load(source[0] + image * source[1] + y * source[2] + x * source[3], is_pixel, 0)


@triton.jit
def tile_counts(config: Config, args: Args) -> tl.tuple:
    return (args.height + config.rows - 1) // config.rows, (args.width + config.columns - 1) // config.columns


@triton.jit
def _widened(values: tl.tensor) -> tl.tensor:
    fits_float32: tl.constexpr = values.dtype.primitive_bitwidth <= 16 or values.dtype == tl.float32
    return values.to(tl.float32 if fits_float32 else tl.float64)


@triton.jit
def _own_tile(config: Config, args: Args) -> tl.tuple:
    down, across = tile_counts(config, args)
    band, strip = tl.program_id(0) // across, tl.program_id(0) % across
    return (band // down).to(tl.int64), band % down * config.rows, strip * config.columns


@triton.jit
def _draw(config: Config, args: Args, table: Table, image: tl.tensor, top: tl.tensor, left: tl.tensor) -> tl.tensor:
    """The sum of the image's Gaussians whose boxes meet the tile. Many boxes are tested at once."""
    model = tl.full((config.rows, config.columns), 0, tl.float32)
    lanes, start = tl.arange(0, BOXES_AT_ONCE), image * args.gaussians
    end = start + args.gaussians
    while start < end:
        box = extent_at(table, tl.minimum(start + lanes, end - 1))
        meets = tl.maximum(box.left, left) < tl.minimum(box.right, left + config.columns)
        meets &= (tl.maximum(box.top, top) < tl.minimum(box.bottom, top + config.rows)) & (start + lanes < end)
        lane = tl.min(tl.where(meets, lanes, BOXES_AT_ONCE))
        while lane < BOXES_AT_ONCE:
            model = _add_gaussian(config, args, table, start + lane, top, left, model)
            lane = tl.min(tl.where(meets & (lanes > lane), lanes, BOXES_AT_ONCE))
        start += BOXES_AT_ONCE
    return model


@triton.jit
def _add_gaussian(
    config: Config, args: Args, table: Table, at: tl.tensor, top: tl.tensor, left: tl.tensor, model: tl.tensor
) -> tl.tensor:
    extent, gaussian = extent_at(table, at), gaussian_at(table, at)
    number = extent.first
    while number < extent.end:
        columns = columns_of(args, extent, gaussian, number, left + tl.arange(0, config.columns))
        z2, value, is_inside = values(config, args, columns, top - extent.whole_y)
        # The mean over the sub-pixel is value * (1 + excess), where excess is a quadratic in z2.
        constant = (columns.h11 * (columns.z1 * columns.z1 - 1) - columns.h22).to(config.compute)[None, :]
        linear = (columns.z1 * (columns.h12 * (1 / BASE_2))).to(config.compute)[None, :]
        square, narrow_z2 = (columns.h22 * (1 / (BASE_2 * BASE_2))).to(config.compute), z2.to(config.compute)
        excess = fused(config, fused(config, square, narrow_z2, linear), narrow_z2, constant)
        mean = fused(config, value, excess, value)
        weight, _ = sample_weight(args, extent, gaussian, number)
        model = tl.where(is_inside, model + gaussian.peak * weight * mean.to(tl.float32), model)
        number += 1
    return model
