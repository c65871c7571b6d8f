"""Adds Gaussians to a tile of the model."""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import fma, splat, where
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.types import Flags, Vec
from halfmax.gaussians.cpu.job import BAND_ROWS, GAUSSIAN_BYTES, RENDER, Job
from halfmax.gaussians.cpu.kernels.profile import Profile, profile_of, rows_reached, walk, z1_of
from halfmax.gaussians.cpu.kernels.records import Image, Spec, blend_at, box_at, gaussian_at, note_at, sample_at
from halfmax.gaussians.cpu.kernels.table import entry_address
from halfmax.gaussians.rules import BINARY


class Tile(NamedTuple):
    band: int
    first_strip: int
    end_strip: int
    model: int
    """The address of its pieces of the model."""


class Brush(NamedTuple):
    """A pixel's mean exceeds its centre by a quadratic in z2. The 1 is left out, as it would take float16's bits."""

    constant: Vec
    linear: Vec
    square: Vec
    amplitude: float
    model: int
    """Where the strip's row 0 would be."""


@kernel
def paint(spec: Spec, job: Job, image: Image, tile: Tile) -> None:
    band_top = tile.band * BAND_ROWS
    for index in range(job.gaussians):
        box = box_at(image.workspace, index)
        top, bottom = max(box.top, band_top), min(box.bottom, band_top + BAND_ROWS)
        first, end = max(box.left // spec.width, tile.first_strip), min(-(-box.right // spec.width), tile.end_strip)
        if (top >= bottom) | (first >= end) | (box.left == box.right):
            continue
        entry = entry_address(job, image, index)
        gaussian, blend = gaussian_at(entry, 0), blend_at(entry + GAUSSIAN_BYTES, 0)
        for number in range(blend.first, blend.end):
            sample = sample_at(job.samples, number)
            weight = blend.weight if number < blend.finer else 1 - blend.weight
            profile, amplitude = (
                profile_of(job, gaussian, sample),
                gaussian.flux * gaussian.height * weight * sample.share,
            )
            ahead = rows_reached(spec, profile, first, top, bottom)
            for strip in range(first, end):
                (upper, lower), ahead = ahead, rows_reached(spec, profile, strip + 1, top, bottom)
                if job.op != RENDER:
                    note = note_at(image.workspace + job.notes_at, tile.band * job.strips + strip)
                    upper, lower = max(upper, note.top), min(lower, note.bottom)
                if upper < lower:
                    piece = tile.model + (strip - tile.first_strip) * job.piece_bytes
                    _add_to_piece(spec, profile, amplitude, strip, upper, lower, piece - 4 * spec.width * band_top)


@kernel
def _add_to_piece(spec: Spec, profile: Profile, amplitude: float, strip: int, top: int, bottom: int, at: int) -> None:
    z1 = z1_of(spec, profile, strip)
    constant = spec.narrow(fma(z1 * z1, profile.h11, -(profile.h11 + profile.h22)))
    linear = spec.narrow(z1 * (profile.h12 * (1 / BINARY)))
    square = spec.narrow(splat(spec.lanes, profile.h22 * (1 / (BINARY * BINARY))))
    walk(
        spec,
        spec.model_run,
        profile,
        strip,
        (top, bottom),
        _add_to_block,
        Brush(constant, linear, square, amplitude, at),
        0,
    )


@kernel
def _add_to_block(spec: Spec, brush: Brush, no_sums: int, row: int, z2: Vec, value: Vec, is_inside: Flags) -> int:
    model, at, narrow_z2 = stream(spec.single, brush.model), row * spec.width, spec.narrow(z2)
    excess = spec.narrow(fma(spec.narrow(fma(brush.square, narrow_z2, brush.linear)), narrow_z2, brush.constant))
    mean = where(is_inside, spec.narrow(fma(value, excess, value)), 0.0)
    store(model, at, 0, fma(mean, brush.amplitude, load(spec.block, model, at, 0)))
    return no_sums
