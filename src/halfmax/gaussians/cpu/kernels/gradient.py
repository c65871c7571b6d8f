"""From the derivative by each pixel of the model to the derivatives by one Gaussian.

Every derivative of a Gaussian by position is the Gaussian times Hermite polynomials of z1 and z2. So is the mean
over a pixel, and so is the derivative by the covariance, which is half the second derivative by position. The inner
loop therefore only sums powers of z2 down each column, and the chain rule comes after the sums.
"""

import math
from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import fma, splat, where
from halfmax.backends.cpu.simd.grids import add_products, sum_of_lanes
from halfmax.backends.cpu.simd.lanes import sum_of_vectors
from halfmax.backends.cpu.simd.memory import load, stream
from halfmax.backends.cpu.simd.records import write_record
from halfmax.backends.cpu.simd.types import Flags, Vec
from halfmax.gaussians.cpu.job import BAD_NUMBER, BAND_ROWS, GAUSSIAN_BYTES, Box, Job
from halfmax.gaussians.cpu.kernels.profile import Profile, profile_of, rows_reached, walk, z1_of
from halfmax.gaussians.cpu.kernels.records import (
    Image,
    Spec,
    blend_at,
    box_at,
    gaussian_at,
    note_at,
    note_fault,
    sample_at,
)
from halfmax.gaussians.cpu.kernels.table import entry_address
from halfmax.gaussians.cpu.kernels.tiles import weights_address
from halfmax.gaussians.rules import BINARY


class Sums(NamedTuple):
    """Field `spq` sums the weights times the unit-height shape's derivative, p times by -z1 and q times by -z2."""

    s00: Vec
    s10: Vec
    s01: Vec
    s20: Vec
    s11: Vec
    s02: Vec


@kernel
def differentiate(spec: Spec, job: Job, image: Image, index: int) -> None:
    box, at = box_at(image.workspace, index), image.number * job.gaussians + index
    if (box.left == box.right) | (box.top == box.bottom):
        _write(job, at, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
        return
    entry = entry_address(job, image, index)
    gaussian, blend = gaussian_at(entry, 0), blend_at(entry + GAUSSIAN_BYTES, 0)
    s00 = s10 = s01 = s20 = s11 = s02 = by_blend = 0.0
    for number in range(blend.first, blend.end):
        sample, is_finer = sample_at(job.samples, number), number >= blend.finer
        profile, weight = (
            profile_of(job, gaussian, sample),
            sample.share * (1 - blend.weight if is_finer else blend.weight),
        )
        for band in range(box.top // BAND_ROWS, -(-box.bottom // BAND_ROWS)):
            sums = _band_sums(spec, job, image, profile, box, band)
            by_blend += (-sample.share if is_finer else sample.share) * sum_of_lanes(sums.s00)
            s00, s10 = s00 + weight * sum_of_lanes(sums.s00), s10 + weight * sum_of_lanes(sums.s10)
            s01, s20 = s01 + weight * sum_of_lanes(sums.s01), s20 + weight * sum_of_lanes(sums.s20)
            s11, s02 = s11 + weight * sum_of_lanes(sums.s11), s02 + weight * sum_of_lanes(sums.s02)

    # z1 = a dx and z2 = b dx + c dy.
    a, b, c, peak = gaussian.per_x, -gaussian.slope * gaussian.per_y, gaussian.per_y, gaussian.flux * gaussian.height
    d_xx = peak * ((a * a * s20 + b * b * s02) / 2 + a * b * s11 + by_blend * blend.d_xx)
    d_xy = peak * (c * (a * s11 + b * s02) / 2 + by_blend * blend.d_xy)
    d_yy = peak * (c * c * s02 / 2 + by_blend * blend.d_yy)
    _write(job, at, gaussian.height * s00, peak * (a * s10 + b * s01), peak * c * s01, d_xx, d_xy, d_yy)


@kernel
def _write(job: Job, at: int, d_flux: float, d_x: float, d_y: float, d_xx: float, d_xy: float, d_yy: float) -> None:
    write_record(job.d_flux, at, (d_flux,))
    write_record(job.d_mean, at, (d_x, d_y))
    write_record(job.d_cov, at, (d_xx, d_xy, d_xy, d_yy))
    if not abs(d_flux + d_x + d_xx) < math.inf:  # Between them, these hold all six sums.
        note_fault(job, BAD_NUMBER)


@kernel
def _band_sums(spec: Spec, job: Job, image: Image, profile: Profile, box: Box, band: int) -> Sums:
    zero = splat(spec.lanes, 0.0)
    sums = Sums(zero, zero, zero, zero, zero, zero)
    first = box.left // spec.width
    ahead = rows_reached(spec, profile, first, box.top, box.bottom)
    for strip in range(first, -(-box.right // spec.width)):
        (top, bottom), ahead = ahead, rows_reached(spec, profile, strip + 1, box.top, box.bottom)
        piece = band * job.strips + strip
        note = note_at(image.workspace + job.notes_at, piece)
        top, bottom = max(top, note.top), min(bottom, note.bottom)
        if top < bottom:
            weights = weights_address(job, image, piece) - 4 * spec.width * band * BAND_ROWS
            sums = _add_piece(spec, sums, profile, strip, top, bottom, weights)
    return sums


@kernel
def _add_piece(spec: Spec, sums: Sums, profile: Profile, strip: int, top: int, bottom: int, at: int) -> Sums:
    """`at` is where the weights of the strip's row 0 would be."""
    zero = splat(spec.lanes, 0.0)
    m0, m1, m2, m3, m4 = walk(
        spec, spec.gradient_run, profile, strip, (top, bottom), _add_powers, at, (zero, zero, zero, zero, zero)
    )

    # The Hermite polynomials of z1, and the sums of those of z2.
    p1 = z1_of(spec, profile, strip)
    p2 = fma(p1, p1, -1.0)
    p3 = p1 * (p2 - 2.0)
    p4 = fma(p1, p3, -3.0 * p2)
    unit = 1 / BINARY
    q0, q1, q2 = m0, m1 * unit, fma(m2, unit * unit, -m0)
    q3 = fma(m3, unit * unit * unit, -3.0 * q1)
    q4 = fma(m4, unit * unit * unit * unit, fma(q2, -6.0, -3.0 * q0))
    # The pixel's mean raises the orders by two.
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
def _add_powers(spec: Spec, weights: int, powers: Any, row: int, z2: Vec, value: Vec, is_inside: Flags) -> Any:
    """The weights never meet float16, so they need no scaling, whatever their units and their spread."""
    term = where(is_inside, value * load(spec.block, stream(spec.single, weights), row * spec.width, 0), 0.0)
    square = z2 * z2
    second = term * square
    return (
        powers[0] + sum_of_vectors(term),
        add_products(powers[1], term, z2),
        powers[2] + sum_of_vectors(second),
        add_products(powers[3], second, z2),
        add_products(powers[4], second, square),
    )
