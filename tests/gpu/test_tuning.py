"""What the table of launch settings chooses. Nothing is compiled or run."""

import itertools

import pytest
import torch

from halfmax.backends.gpu.plan import Array, make_plan
from halfmax.backends.gpu.tilings import MAX_THREADS, WIDEST_WARP
from halfmax.core.scalars import Scalars

LENGTHS = sorted({max(1, 2**power + step) for power in range(34) for step in (-8, -2, -1, 0, 1, 4)})


def plan_for(op, dtype, shape, axis):
    strides = torch.empty(shape, device="meta").stride()
    names = ["first", "second", "out"] if op.endswith("backward") else ["first", "out"]
    return make_plan(op, (axis,), tuple(Array(name, dtype, shape, strides, True) for name in names), Scalars())


@pytest.mark.parametrize(
    ("op", "shape", "axis", "loop"),
    [
        ("softmax", (65536, 10), 1, "whole rows"),
        ("softmax", (4096, 32768), 1, "whole rows"),
        ("softmax", (4096, 128256), 1, "streamed rows"),
        ("softmax", (4096, 50257), 1, "streamed rotated rows"),
        ("softmax", (1, 128256), 1, "split rows"),
        ("softmax", (4096, 2**22), 1, "split rows"),
        ("logsumexp", (4096, 128256), 1, "split rows"),
        ("softmax", (8, 21, 16384), 1, "whole columns"),
        ("softmax", (4096, 512), 0, "split columns"),
        ("softmax", (4096, 65536), 0, "streamed columns"),
    ],
)
def test_the_loop_shapes_of_usual_inputs(op, shape, axis, loop):
    assert plan_for(op, "bfloat16", shape, axis).loop_shape == loop


@pytest.mark.parametrize(
    ("op", "dtype"), [("softmax", "float16"), ("logsumexp", "float32"), ("softmax_backward", "float64")]
)
def test_every_plan_can_be_launched_and_cuts_a_row_by_its_length_alone(op, dtype):
    for length, axis in itertools.product(LENGTHS, (0, 1)):
        cuts = set()
        for rows in (2, 3, 100, 4096):
            plan = plan_for(op, dtype, (rows, length) if axis else (length, rows), axis)
            spec, sizes = plan.spec, plan.job.sizes
            assert spec.threads in (WIDEST_WARP, 128, 256, MAX_THREADS)
            assert spec.rows * spec.block <= 64 * spec.threads
            assert sizes.parts <= max(1, spec.most_parts) and sizes.parts * sizes.part_length >= length
            assert all(0 < programs < 2**31 for _, programs in plan.launches)
            cuts.add((spec.repeats, spec.lanes, spec.slots, spec.most_parts, sizes.part_length))
        assert len(cuts) == 1


@pytest.mark.parametrize("shape", [(10_000, 10, 3), (10_000, 10, 40), (100, 300, 7), (1, 5000, 7)])
def test_short_inner_axes_still_fill_their_tiles(shape):
    plan = plan_for("softmax", "float16", shape, 1)
    units = plan.launches[0][1] // plan.job.sizes.parts
    assert shape[0] * shape[2] > units * plan.spec.rows / 2


def test_a_growing_row_needs_few_kernels():
    specs = {plan_for("softmax", "float16", (32, length), 1).spec for length in range(1, 5000)}
    assert len(specs) < 50
