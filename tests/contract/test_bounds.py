import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BACKWARD, FORMATS, FORWARD, LOOPS, OPS, assert_within_bound, inputs_for, logits, slow, stored

from halfmax.core.formats import format_of

OFFSETS_AND_SPREADS = [(0, 3), (0, 0.01), (0, 30), (-100, 3), (222, 20), (-250, 40), (1800, 300), (-3e4, 50)]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("op", OPS)
def test_every_op_format_and_loop_keeps_the_bound(op, dtype, loop):
    shape, axis = LOOPS[loop]
    for offset, spread in OFFSETS_AND_SPREADS:
        x = logits(shape, dtype, spread, offset)
        assert assert_within_bound(op, *inputs_for(op, x, axis), axis=axis).dtype == dtype


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("softmax", "float16"),
        ("softmax_backward", "float32"),
        slow("log_softmax", "float32"),
        slow("logsumexp", "bfloat16"),
        slow("log_softmax_backward", "float16"),
    ],
)
@pytest.mark.libraries("numpy")
def test_every_width_up_to_4100(op, dtype):
    pool = logits((3, 4100), dtype)
    for width in range(1, 4101):
        assert_within_bound(op, *inputs_for(op, pool[:, :width].copy()), axis=-1)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.libraries("numpy")
def test_every_short_length_on_an_inner_axis(op):
    for length in range(1, 330):
        assert_within_bound(op, *inputs_for(op, logits((length, 2 + length % 70), "float32"), 0), axis=0)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("op", FORWARD)
@pytest.mark.parametrize(("length", "axis"), [(30, 1), (500, 1), (4096, 1), (20000, 1), (256, 0), (3000, 0)])
def test_a_peak_above_a_plateau(op, dtype, length, axis):
    """Each small term rounds the same way when it meets the peak, so a plain sum's errors all add up."""
    depths = np.linspace(0.1, 2 + 0.7 * max(24, format_of(dtype).precision), 50)
    x = np.repeat(-depths[:, None], length, axis=1)
    x[:, 0] = 0
    assert_within_bound(op, stored(x if axis else x.T.copy(), dtype), axis=axis)


@pytest.mark.parametrize("dtype", ["float16", "float32", slow("float64")])
@pytest.mark.parametrize("op", FORWARD)
@pytest.mark.parametrize(("shape", "axis"), [((1, 1_100_000), 1), ((40_000, 3), 0)])
@pytest.mark.libraries("numpy")
def test_a_ramp_that_raises_the_maximum_in_every_block(op, dtype, shape, axis):
    for start, rise in [(0, 1), (4321, 2), (150, 200)]:
        ramp = start + np.linspace(0, rise, np.prod(shape)).reshape(shape)
        assert_within_bound(op, stored(ramp, dtype), axis=axis)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("op", FORWARD)
def test_any_finite_values(op, dtype):
    """Random bits reach every magnitude; neighbouring codes make near ties there."""
    rng, unsigned = np.random.default_rng(0), f"u{np.dtype(dtype).itemsize}"
    codes = rng.integers(0, np.iinfo(unsigned).max, (20000, 4), unsigned)
    codes[:, 1] = codes[:, 0] ^ rng.integers(0, 8, 20000, unsigned)
    with np.errstate(invalid="ignore"):
        x = np.where(np.isfinite(codes.view(dtype)), codes, 0).view(dtype)
    assert_within_bound(op, x, axis=-1)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("op", BACKWARD)
def test_gradients_whose_sum_is_beyond_the_format(op, dtype, loop):
    shape, axis = LOOPS[loop]
    y, _ = inputs_for(op, logits(shape, dtype), axis)
    signs = np.random.default_rng(2).choice([-1.0, 0.9, 1.0], shape)
    assert_within_bound(op, y, stored(signs * format_of(dtype).largest, dtype), axis=axis)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_log_softmax_backward_where_exp_alone_leaves_the_range(dtype):
    y = stored(np.tile(np.linspace(-150, 150, 301), (3, 1)), dtype)
    dy = stored(np.ones((3, 301)) * [[1e-25], [1e-2], [1e15]], dtype)
    assert_within_bound("log_softmax_backward", y, dy)


@given(
    op=st.sampled_from(OPS),
    dtype=st.sampled_from(FORMATS),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 400), st.integers(1, 40)),
    axis=st.sampled_from([0, 1, 2, (0, 1), (1, 2), None]),
    offset=st.floats(-3000, 3000),
    spread=st.floats(0, 100),
)
def test_drawn_shapes_and_data(op, dtype, shape, axis, offset, spread):
    assert_within_bound(op, *inputs_for(op, logits(shape, dtype, spread, offset), axis), axis=axis)
