"""Adds Gaussians to a tile of the model."""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import fma, splat, where
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.types import Flags, Vec
from halfmax.gaussians.cpu.kernels.config import Config, Image, blend_at, box_at, gaussian_at, piece_at, sample_at
from halfmax.gaussians.cpu.kernels.profile import Profile, profile_of, rows_reached, walk, z1_of
from halfmax.gaussians.cpu.layout import BAND_ROWS, RENDER, Args
from halfmax.gaussians.rules import BASE_2


class Tile(NamedTuple):
    band: int
    first_strip: int
    end_strip: int
    model: int
    """The address of its pieces of the model."""


class DrawArgs(NamedTuple):
    """A pixel's mean is value * (1 + constant + linear * z2 + square * z2**2). In float16 the 1 must be added last."""

    constant: Vec
    linear: Vec
    square: Vec
    peak: float
    model: int
    """The address of the piece, moved back so that it can be indexed by the image's row numbers."""


@kernel
def draw(config: Config, args: Args, image: Image, tile: Tile) -> None:
    band_top = tile.band * BAND_ROWS
    for index in range(args.gaussians):
        box = box_at(image.boxes, index)
        top, bottom = max(box.top, band_top), min(box.bottom, band_top + BAND_ROWS)
        first, end = max(box.left // config.width, tile.first_strip), min(-(-box.right // config.width), tile.end_strip)
        if (top >= bottom) | (first >= end) | (box.left == box.right):
            continue
        gaussian, blend = gaussian_at(image.gaussians, index), blend_at(image.blends, index)
        for number in range(blend.first, blend.end):
            sample = sample_at(image.operands.samples, number)
            weight = blend.weight if number < blend.finer else 1 - blend.weight
            profile = profile_of(args, gaussian, sample)
            peak = gaussian.flux * gaussian.unit_peak * weight * sample.share
            ahead = rows_reached(config, profile, first, top, bottom)
            for strip in range(first, end):
                (upper, lower), ahead = ahead, rows_reached(config, profile, strip + 1, top, bottom)
                if args.mode != RENDER:
                    unmasked = piece_at(image.pieces, tile.band * args.strips + strip)
                    upper, lower = max(upper, unmasked.top), min(lower, unmasked.bottom)
                if upper < lower:
                    piece = tile.model + (strip - tile.first_strip) * args.piece_bytes
                    _add_to_piece(config, profile, peak, strip, upper, lower, piece - 4 * config.width * band_top)


@kernel
def _add_to_piece(config: Config, profile: Profile, peak: float, strip: int, top: int, bottom: int, at: int) -> None:
    z1 = z1_of(config, profile, strip)
    constant = config.narrow(fma(z1 * z1, profile.h11, -(profile.h11 + profile.h22)))
    linear = config.narrow(z1 * (profile.h12 * (1 / BASE_2)))
    square = config.narrow(splat(config.lanes, profile.h22 * (1 / (BASE_2 * BASE_2))))
    own = DrawArgs(constant, linear, square, peak, at)
    walk(config, config.model_run, profile, strip, (top, bottom), _add_to_block, own, 0)


@kernel
def _add_to_block(config: Config, own: DrawArgs, sums: int, row: int, z2: Vec, value: Vec, is_inside: Flags) -> int:
    model, at, narrow_z2 = stream(config.single, own.model), row * config.width, config.narrow(z2)
    slope = config.narrow(fma(own.square, narrow_z2, own.linear))
    excess = config.narrow(fma(slope, narrow_z2, own.constant))
    mean = where(is_inside, config.narrow(fma(value, excess, value)), 0.0)
    store(model, at, 0, fma(mean, own.peak, load(config.block, model, at, 0)))
    return sums
