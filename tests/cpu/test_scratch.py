"""Kernels check no bounds, so every plan must fit a thread's scratch, on targets that this machine lacks too."""

import itertools

import numpy as np
import pytest

from halfmax.backends.cpu import scratch
from halfmax.backends.cpu.plan import choose_variant
from halfmax.backends.cpu.runtime.interface import SCRATCH_BYTES
from halfmax.backends.cpu.targets import TARGETS
from halfmax.backends.cpu.tuning import divide
from halfmax.core.declaration import OPS, Request
from halfmax.core.layouts import dense_strides

OUTER = (1, 3, 100, 100_000)
LENGTHS = (1, 2, 7, 31, 63, 64, 200, 256, 257, 1024, 1025, 4096, 4097, 131072, 262144, 262145, 10**7)
INNER = (*range(1, 18), 31, 33, 63, 256, 257, 513, 1024, 2048, 2049, 4096, 4097, 100_000)
LAYOUTS = ((1, (2, 1, 0)), (2, (2, 1, 0)), (1, (0, 1, 2)))
"""The step of the first input, and the second one's axes from the innermost on."""


def _layout(shape, dtype, step=1, order=(2, 1, 0)):
    return shape, dense_strides(shape, order, step * np.dtype(dtype).itemsize), np.dtype(dtype)


def test_the_layout_fits_the_runtimes_scratch():
    assert scratch.END <= SCRATCH_BYTES


@pytest.mark.parametrize("target", ["avx512", "avx2"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["softmax", "softmax_backward", "log_softmax_gradient"])
def test_every_tile_fits(target, dtype, op):
    for *sizes_of_axes, (step, order) in itertools.product(OUTER, LENGTHS, INNER, LAYOUTS):
        shape = tuple(sizes_of_axes)
        names = [each.name for each in OPS[op].inputs if not each.optional] + [OPS[op].outputs[0].name]
        layouts = {name: _layout(shape, dtype, *((1, order) if name == "dy" else (step,))) for name in names}
        variant, geometry = choose_variant(TARGETS[target], Request(OPS[op], (1,), (names[-1],), dtype), layouts)
        sizes, itemsize, width = divide(variant, geometry)[0], variant.itemsize, variant.width
        positions = min(geometry.length, geometry.block)
        unit_lanes, lanes = (
            geometry.fold.size * -(-rows // width) * width
            for rows in (sizes.tile_rows, max(sizes.tile_rows, sizes.blocks_at_once))
        )
        assert lanes <= scratch.MAX_TILE_ROWS, shape
        lines, items = (positions, lanes) if variant.tiling == "columns" else (lanes, positions)
        assert items * itemsize <= scratch.BUFFER_BYTES, shape
        if variant.tiling != "transposed" and any(variant.gathered):
            assert lines * ((items * itemsize + 63) & -64 | 64) <= scratch.GATHERED_BYTES, shape
        if variant.tiling == "rows" and variant.keeps_terms:
            assert sizes.tile_rows * -(-geometry.length // width) * width * itemsize <= scratch.KEPT_BYTES, shape
        elif variant.tiling == "columns" and variant.keeps_terms:
            assert positions * lanes * itemsize <= 2 * scratch.STAGE_BYTES, shape
        elif variant.tiling == "transposed":
            last_quads_spill = 3 * lanes // geometry.fold.size
            assert (positions * lanes + last_quads_spill) * itemsize <= scratch.STAGE_BYTES, shape
        summaries = -(-geometry.length // geometry.part_length) + 1
        assert summaries * scratch.MAX_SUMMARY_NUMBERS * unit_lanes * itemsize <= scratch.SUMMARIES_BYTES, shape
