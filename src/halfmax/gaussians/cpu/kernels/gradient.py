"""From the derivative by each pixel of the model to the derivatives by one Gaussian.

Every derivative of a Gaussian by position is the Gaussian times Hermite polynomials of z1 and z2. So is the mean
over a pixel, and so is the derivative by the covariance, which is half the second derivative by position. The inner
loop therefore only sums powers of z2 down each column, and the chain rule comes after the sums.
"""

from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import fma, splat, where
from halfmax.backends.cpu.simd.grids import add_products, sum_of_lanes
from halfmax.backends.cpu.simd.lanes import sum_of_vectors
from halfmax.backends.cpu.simd.memory import load, stream
from halfmax.backends.cpu.simd.records import write_record
from halfmax.backends.cpu.simd.types import Flags, Vec
from halfmax.gaussians.cpu.kernels.config import Config, Image, blend_at, box_at, gaussian_at, piece_at, sample_at
from halfmax.gaussians.cpu.kernels.profile import Profile, profile_of, rows_reached, walk, z1_of
from halfmax.gaussians.cpu.layout import BAND_ROWS, Args, Box
from halfmax.gaussians.rules import BASE_2


class Sums(NamedTuple):
    """`spq` is the sum of weight * (-d/dz1)**p (-d/dz2)**q of the unit-height Gaussian's pixel mean."""

    s00: Vec
    s10: Vec
    s01: Vec
    s20: Vec
    s11: Vec
    s02: Vec


@kernel
def differentiate(config: Config, args: Args, image: Image, index: int) -> None:
    box, at = box_at(image.boxes, index), image.number * args.gaussians + index
    if (box.left == box.right) | (box.top == box.bottom):
        _write(image, at, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
        return
    gaussian, blend = gaussian_at(image.gaussians, index), blend_at(image.blends, index)
    s00 = s10 = s01 = s20 = s11 = s02 = by_blend = 0.0
    for number in range(blend.first, blend.end):
        sample, is_finer = sample_at(image.operands.samples, number), number >= blend.finer
        profile = profile_of(args, gaussian, sample)
        weight = sample.share * (1 - blend.weight if is_finer else blend.weight)
        for band in range(box.top // BAND_ROWS, -(-box.bottom // BAND_ROWS)):
            sums = _band_sums(config, args, image, profile, box, band)
            by_blend += (-sample.share if is_finer else sample.share) * sum_of_lanes(sums.s00)
            s00, s10 = s00 + weight * sum_of_lanes(sums.s00), s10 + weight * sum_of_lanes(sums.s10)
            s01, s20 = s01 + weight * sum_of_lanes(sums.s01), s20 + weight * sum_of_lanes(sums.s20)
            s11, s02 = s11 + weight * sum_of_lanes(sums.s11), s02 + weight * sum_of_lanes(sums.s02)

    # z1 = a dx and z2 = b dx + c dy.
    a, b, c = gaussian.inv_sigma_x, -gaussian.slope * gaussian.inv_sigma_y, gaussian.inv_sigma_y
    peak = gaussian.flux * gaussian.unit_peak
    d_xx = peak * ((a * a * s20 + b * b * s02) / 2 + a * b * s11 + by_blend * blend.d_xx)
    d_xy = peak * (c * (a * s11 + b * s02) / 2 + by_blend * blend.d_xy)
    d_yy = peak * (c * c * s02 / 2 + by_blend * blend.d_yy)
    _write(image, at, gaussian.unit_peak * s00, peak * (a * s10 + b * s01), peak * c * s01, d_xx, d_xy, d_yy)


@kernel
def _write(image: Image, at: int, d_flux: float, d_x: float, d_y: float, d_xx: float, d_xy: float, d_yy: float) -> None:
    write_record(image.operands.d_flux, at, (d_flux,))
    write_record(image.operands.d_mean, at, (d_x, d_y))
    write_record(image.operands.d_cov, at, (d_xx, d_xy, d_xy, d_yy))


@kernel
def _band_sums(config: Config, args: Args, image: Image, profile: Profile, box: Box, band: int) -> Sums:
    zero = splat(config.lanes, 0.0)
    sums = Sums(zero, zero, zero, zero, zero, zero)
    first = box.left // config.width
    ahead = rows_reached(config, profile, first, box.top, box.bottom)
    for strip in range(first, -(-box.right // config.width)):
        (top, bottom), ahead = ahead, rows_reached(config, profile, strip + 1, box.top, box.bottom)
        piece = band * args.strips + strip
        unmasked = piece_at(image.pieces, piece)
        top, bottom = max(top, unmasked.top), min(bottom, unmasked.bottom)
        if top < bottom:
            weights = image.weights + piece * args.piece_bytes - 4 * config.width * band * BAND_ROWS
            sums = _add_piece(config, sums, profile, strip, top, bottom, weights)
    return sums


@kernel
def _add_piece(config: Config, sums: Sums, profile: Profile, strip: int, top: int, bottom: int, at: int) -> Sums:
    """`at` is the address of the piece's weights, moved back so that the image's row numbers index them."""
    zero = splat(config.lanes, 0.0)
    m0, m1, m2, m3, m4 = walk(
        config, config.gradient_run, profile, strip, (top, bottom), _add_powers, at, (zero, zero, zero, zero, zero)
    )

    # The Hermite polynomials of z1, and the sums of those of z2.
    p1 = z1_of(config, profile, strip)
    p2 = fma(p1, p1, -1.0)
    p3 = p1 * (p2 - 2.0)
    p4 = fma(p1, p3, -3.0 * p2)
    unit = 1 / BASE_2
    q0, q1, q2 = m0, m1 * unit, fma(m2, unit * unit, -m0)
    q3 = fma(m3, unit * unit * unit, -3.0 * q1)
    q4 = fma(m4, unit * unit * unit * unit, fma(q2, -6.0, -3.0 * q0))
    # Averaging over the pixel adds a second derivative, and so terms that are two orders higher.
    h11, h12, h22 = profile.h11, profile.h12, profile.h22
    r0, r1, r2 = fma(q2, h22, q0), fma(q3, h22, q1), fma(q4, h22, q2)
    return Sums(
        sums.s00 + fma(p2, q0 * h11, fma(p1, q1 * h12, r0)),
        fma(p3, q0 * h11, fma(p2, q1 * h12, fma(p1, r0, sums.s10))),
        sums.s01 + fma(p2, q1 * h11, fma(p1, q2 * h12, r1)),
        fma(p4, q0 * h11, fma(p3, q1 * h12, fma(p2, r0, sums.s20))),
        fma(p3, q1 * h11, fma(p2, q2 * h12, fma(p1, r1, sums.s11))),
        sums.s02 + fma(p2, q2 * h11, fma(p1, q3 * h12, r2)),
    )


@kernel
def _add_powers(config: Config, weights: int, powers: Any, row: int, z2: Vec, value: Vec, is_inside: Flags) -> Any:
    """Add weight * value * z2**k to sum k, for k from 0 to 4. This is in float32, whatever the compute format."""
    term = where(is_inside, value * load(config.block, stream(config.single, weights), row * config.width, 0), 0.0)
    square = z2 * z2
    second = term * square
    return (
        powers[0] + sum_of_vectors(term),
        add_products(powers[1], term, z2),
        powers[2] + sum_of_vectors(second),
        add_products(powers[3], second, z2),
        add_products(powers[4], second, square),
    )
