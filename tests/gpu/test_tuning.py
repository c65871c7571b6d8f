"""What the table of launch settings chooses. Nothing is compiled or run."""

import itertools

import pytest
import torch
from gpu.stand_in import loop_shape

from halfmax.backends.gpu.plan import Layout, make_plan
from halfmax.backends.gpu.tuning import MAX_THREADS, WIDEST_WARP
from halfmax.core.declaration import OPS, Request

LENGTHS = sorted({max(1, 2**power + step) for power in range(34) for step in (-8, -2, -1, 0, 1, 4)})


def plan_for(op, dtype, shape, axis):
    x, op = torch.empty(shape, dtype=getattr(torch, dtype), device="meta"), OPS[op]
    names = [each.name for each in (*op.inputs, op.outputs[0]) if not each.optional]
    layouts = tuple(Layout(name, dtype, x.itemsize, shape, x.stride(), True) for name in names)
    return make_plan(Request(op, (axis,), (names[-1],), dtype), layouts)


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
    assert loop_shape(plan_for(op, "bfloat16", shape, axis)) == loop


@pytest.mark.parametrize(
    ("op", "dtype"), [("softmax", "float16"), ("logsumexp", "float32"), ("softmax_backward", "float64")]
)
def test_every_plan_can_be_launched_and_cuts_a_row_by_its_length_alone(op, dtype):
    for length, axis in itertools.product(LENGTHS, (0, 1)):
        cuts = set()
        for rows in (2, 3, 100, 4096):
            plan = plan_for(op, dtype, (rows, length) if axis else (length, rows), axis)
            config, sizes = plan.config, plan.sizes
            assert config.threads in (WIDEST_WARP, 128, 256, MAX_THREADS)
            assert config.rows * config.block <= 64 * config.threads
            assert sizes.parts <= max(1, config.max_parts) and sizes.parts * sizes.part_length >= length
            assert all(0 < programs < 2**31 for _, programs in plan.launches)
            cuts.add((config.repeats, config.lanes, config.slots, config.max_parts, sizes.part_length))
        assert len(cuts) == 1


@pytest.mark.parametrize("shape", [(10_000, 10, 3), (10_000, 10, 40), (100, 300, 7), (1, 5000, 7)])
def test_short_inner_axes_still_fill_their_tiles(shape):
    plan = plan_for("softmax", "float16", shape, 1)
    groups = plan.launches[0][1] // plan.sizes.parts
    assert shape[0] * shape[2] > groups * plan.config.rows / 2


def test_a_growing_row_needs_few_kernels():
    configs = {plan_for("softmax", "float16", (32, length), 1).config for length in range(1, 5000)}
    assert len(configs) < 50
