"""Short inner axes in drawn layouts, with special values, and with a guard page where each array ends."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_loss_within_bounds,
    assert_same_bits,
    assert_within_bound,
    beside_a_guard_page,
    labels,
    logits,
)

import halfmax as hm

# Rows of one block, so that all the shapes share a few kernels.
SHAPES = st.tuples(st.integers(2, 150), st.integers(2, 40), st.sampled_from([2, 3, 5, 6]))
STEPS = st.tuples(*[st.sampled_from([1, -1, 2])] * 3)
SEEDS = st.integers(0, 2**16)


def spaced(values, steps, misalignment=0):
    """The values as a view with these steps, and all the bytes under it. Reading past them crashes."""
    shape = [size * abs(step) for size, step in zip(values.shape, steps, strict=True)]
    size = int(np.prod(shape)) * values.itemsize + misalignment
    memory = beside_a_guard_page(np.full(size, 255, np.uint8), "end")  # NaN, so that reading a gap shows.
    view = np.ndarray(shape, values.dtype, memory)[tuple(slice(None, None, step) for step in steps)]
    view[...] = values
    return view, memory


def with_special_values(shape, seed):
    x, rng = logits(shape, "float32", 10, seed=seed), np.random.default_rng(seed)
    x.flat[rng.integers(0, x.size, 6)] = [-np.inf, -np.inf, np.inf, np.nan, 1e30, -1e30]
    return x


@settings(max_examples=150)
@given(shape=SHAPES, steps=STEPS, out_steps=STEPS, misalignment=st.integers(0, 1), seed=SEEDS)
def test_softmax_writes_its_elements_and_no_others(shape, steps, out_steps, misalignment, seed):
    values = with_special_values(shape, seed)
    x, _ = spaced(values, steps, misalignment)
    out, memory = spaced(np.zeros_like(values), out_steps, misalignment)
    before = memory.copy()
    got = assert_within_bound("softmax", x, axis=1, out=out).copy()
    out[...] = 0
    assert_same_bits(memory, before)
    assert_same_bits(x, values)
    np.testing.assert_array_equal(hm.softmax(x, 1, out=x), got)


@settings(max_examples=100)
@given(shape=SHAPES, steps=STEPS, seed=SEEDS)
def test_a_loss_finds_each_rows_target_and_scale(shape, steps, seed):
    x, _ = spaced(with_special_values(shape, seed), steps)
    target, _ = spaced(labels(shape, 1, seed), (1, 1))
    scales, _ = spaced(logits(target.shape, "float32", seed=seed + 1), (1, 1))
    assert_loss_within_bounds(x, target, axis=1, reduction="none", grad_scale=scales)
