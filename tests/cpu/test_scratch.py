"""Kernels check no bounds, so every plan must fit a thread's scratch, on targets that this machine lacks too."""

import itertools

import numpy as np
import pytest

from halfmax.backends.cpu import job
from halfmax.backends.cpu.calls import dense_strides, operand_of
from halfmax.backends.cpu.plan import choose_variant
from halfmax.backends.cpu.targets import TARGETS
from halfmax.backends.cpu.tuning import sizes_for
from halfmax.core.scalars import Scalars

OUTER = (1, 3, 100, 100_000)
LENGTHS = (1, 2, 7, 31, 63, 64, 200, 256, 257, 1024, 1025, 4096, 4097, 131072, 262144, 262145, 10**7)
INNER = (*range(1, 18), 31, 33, 63, 256, 257, 513, 1024, 2048, 2049, 4096, 4097, 100_000)
LAYOUTS = ((1, (2, 1, 0)), (2, (2, 1, 0)), (1, (0, 1, 2)))
"""The step of the first input, and the second one's axes from the innermost on."""


def _operand(shape, dtype, step=1, order=(2, 1, 0)):
    return operand_of((shape, dense_strides(shape, order, step * np.dtype(dtype).itemsize), np.dtype(dtype)), 3)


@pytest.mark.parametrize("target", ["avx512", "avx2"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["softmax", "softmax_backward", "log_softmax_gradient"])
def test_every_tile_fits(target, dtype, op):
    for *sizes_of_axes, (step, order) in itertools.product(OUTER, LENGTHS, INNER, LAYOUTS):
        shape = tuple(sizes_of_axes)
        x, dy = _operand(shape, dtype, step), None if op == "softmax" else _operand(shape, dtype, 1, order)
        variant, geometry = choose_variant(TARGETS[target], op, shape, (1,), [x, dy, None, x], Scalars())
        sizes, itemsize = sizes_for(variant, geometry), variant.compute_bits // 8
        width, positions = variant.target.vector_bytes // itemsize, min(geometry.length, geometry.block)
        unit_lanes, lanes = (
            geometry.fold.size * -(-rows // width) * width
            for rows in (sizes.tile_rows, max(sizes.tile_rows, sizes.blocks_at_once))
        )
        assert lanes <= job.MAX_TILE_ROWS, shape
        lines, items = (positions, lanes) if variant.tiling == "columns" else (lanes, positions)
        assert items * itemsize <= job.BUFFER_BYTES, shape
        if variant.tiling != "transposed" and any(variant.gathered):
            assert lines * ((items * itemsize + 63) & -64 | 64) <= job.GATHERED_BYTES, shape
        if variant.tiling == "rows" and variant.keeps_terms:
            assert sizes.tile_rows * -(-geometry.length // width) * width * itemsize <= job.KEPT_BYTES, shape
        elif variant.tiling == "columns" and variant.keeps_terms:
            assert positions * lanes * itemsize <= 2 * job.STAGE_BYTES, shape
        elif variant.tiling == "transposed":
            last_quads_spill = 3 * lanes // geometry.fold.size
            assert (positions * lanes + last_quads_spill) * itemsize <= job.STAGE_BYTES, shape
        summaries = -(-geometry.length // geometry.part_length) + 1
        assert summaries * job.MAX_NUMBERS_PER_ROW * unit_lanes * itemsize <= job.SUMMARIES_BYTES, shape
