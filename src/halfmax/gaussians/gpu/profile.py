# mypy: allow-untyped-decorators
"""Evaluates a Gaussian of unit height on a tile, in either compute format.

A thread holds several rows of one column, so z1 is found once, and float16 packs its pixels in pairs.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import triton
import triton.language as tl

from halfmax.gaussians import rules
from halfmax.gaussians.gpu.table import Extent, Gaussian

BASE_2 = tl.constexpr(rules.BASE_2)


@dataclass(frozen=True)
class Constants:
    """What a kernel knows at compile time. `rows` and `columns` are a tile's."""

    compute: tl.dtype
    packs_pairs: bool
    """Whether to write PTX for float16. Triton has no packed exp2, and does not reliably pack products."""
    rows: int
    columns: int


if TYPE_CHECKING:
    Config = Constants
else:  # Triton needs the parameter marked as a constant.
    Config = tl.constexpr


class Args(NamedTuple):
    samples: tl.tensor
    """`rules.SAMPLES`."""
    gaussians: tl.tensor
    height: tl.tensor
    width: tl.tensor
    log2_at_cutoff: tl.tensor


class Columns(NamedTuple):
    """A Gaussian at one sub-pixel of each pixel, for each of a tile's columns. z2 is scaled by BASE_2.

    The mean over a sub-pixel is the value at its centre times 1 + h11 (z1^2 - 1) + h12 z1 z2 + h22 (z2^2 - 1).
    """

    z1: tl.tensor
    ridge: tl.tensor
    ridge_low: tl.tensor
    """z2 is 0 at ridge + ridge_low rows from the centre. Far along a thin Gaussian, one float32 is too coarse."""
    z2_per_row: tl.tensor
    h11: tl.tensor
    h12: tl.tensor
    h22: tl.tensor


@triton.jit
def columns_of(args: Args, extent: Extent, gaussian: Gaussian, number: tl.tensor, x: tl.tensor) -> Columns:
    sample = args.samples + 4 * number
    # The centre's whole part is subtracted in integers, so coordinates may be large.
    whole_dx, fraction_x = (x - extent.whole_x).to(tl.float32), gaussian.fraction_x - tl.load(sample)
    fraction_y, laplacian = gaussian.fraction_y - tl.load(sample + 1), tl.load(sample + 2)
    a, b, c = gaussian.inv_sigma_x, -gaussian.slope * gaussian.inv_sigma_y, gaussian.inv_sigma_y
    h11, h12, h22 = laplacian * a * a, 2 * laplacian * a * b, laplacian * (b * b + c * c)
    slope = tl.broadcast_to(gaussian.slope, x.shape)
    ridge = tl.floor(slope * whole_dx)
    ridge_low = tl.fma(slope, whole_dx, -ridge) + gaussian.slope_low * whole_dx + (fraction_y - slope * fraction_x)
    return Columns(a * (whole_dx - fraction_x), ridge, ridge_low, c * BASE_2, h11, h12, h22)


@triton.jit
def sample_weight(args: Args, extent: Extent, gaussian: Gaussian, number: tl.tensor) -> tl.tuple:
    """The share of the pixel that a sample stands for, and its derivative by the coarser level's weight."""
    share, is_coarser = tl.load(args.samples + 4 * number + 3), number < extent.finer
    return share * tl.where(is_coarser, gaussian.weight, 1 - gaussian.weight), tl.where(is_coarser, share, -share)


@triton.jit
def values(config: Config, args: Args, columns: Columns, top: tl.tensor) -> tl.tuple:
    """For a tile `top` rows from the centre: BASE_2 * z2, the Gaussian, and whether that is within the cutoff."""
    z2_at_top = ((top.to(tl.float32) - columns.ridge) - columns.ridge_low) * columns.z2_per_row
    z2 = tl.arange(0, config.rows).to(tl.float32)[:, None] * columns.z2_per_row + z2_at_top[None, :]
    narrow_z2, z1_exponent = z2.to(config.compute), (columns.z1 * columns.z1 * -(BASE_2 * BASE_2)).to(config.compute)
    exponent = fused(config, -narrow_z2, narrow_z2, z1_exponent[None, :])
    if config.packs_pairs:
        value = tl.inline_asm_elementwise("ex2.approx.f16x2 $0, $1;", "=r,r", [exponent], tl.float16, True, 2)
    else:
        value = tl.exp2(exponent.to(tl.float32)).to(config.compute)
    return z2, value, exponent >= tl.full((), args.log2_at_cutoff, tl.float32).to(config.compute)


@triton.jit
def fused(config: Config, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c, rounded once, in the shape of `b`."""
    a, c = tl.broadcast_to(a, b.shape), tl.broadcast_to(c, b.shape)
    if config.packs_pairs:
        return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.float16, True, 2)
    else:
        return tl.fma(a, b, c)
