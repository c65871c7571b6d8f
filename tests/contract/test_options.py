import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import FORMATS, LOOPS, OPS, assert_same_bits, assert_within_bound, inputs_for, logits, stored

import halfmax as hm
from halfmax.core.formats import format_of

FULL_OPS = [op for op in OPS if op != "logsumexp"]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("op", "dtype"), list(zip(OPS, [*FORMATS, "float16"], strict=True)))
def test_where_leaves_out_any_value(op, dtype, loop):
    shape, axis = LOOPS[loop]
    rng = np.random.default_rng(3)
    inputs = inputs_for(op, logits(shape, dtype), axis)
    where = rng.random(shape) < 0.7
    np.moveaxis(where, axis, -1)[..., 0, :] = False
    np.moveaxis(where, axis, -1)[..., 1, :-1] = False
    for each in inputs:
        each[~where] = rng.choice([np.nan, np.inf, -np.inf, 6e4], (~where).sum())
    got = assert_within_bound(op, *inputs, axis=axis, where=where)
    if op != "logsumexp":
        assert (got[~where] == (-np.inf if op == "log_softmax" else 0)).all()


def test_what_is_left_out_of_a_nan_row_is_still_zero():
    assert_array_equal(hm.softmax(np.float16([np.nan, 1, 2]), where=[True, True, False]), [np.nan, np.nan, 0])


@pytest.mark.parametrize("axis", [0, 2, (1, 2), (0, 2), None])
def test_a_broadcast_mask_gives_the_bits_of_a_full_one(axis):
    x, rng = logits((5, 30, 70), "float16"), np.random.default_rng(4)
    for shape in [(), (70,), (30, 1), (5, 1, 1), (5, 1, 70), (5, 30, 1)]:
        where = rng.random(shape) < 0.8
        got = assert_within_bound("softmax", x, axis=axis, where=where)
        assert_same_bits(got, hm.softmax(x, axis, where=np.broadcast_to(where, x.shape).copy()))


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize("loop", LOOPS)
def test_temperature_costs_no_accuracy(op, dtype, loop):
    shape, axis = LOOPS[loop]
    for temperature, offset in [(0.7, 0), (0.013, -100), (3, 1000), (37.5, 0), (1e-9, 0), (1e9, 5)]:
        x = logits(shape, dtype, min(20 * temperature, 1000), offset)
        assert_within_bound(op, x, axis=axis, temperature=temperature)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_extreme_temperatures(op, dtype):
    largest, tiny = format_of(dtype).largest, np.finfo(dtype).smallest_subnormal
    x = stored([[largest, -largest, 0], [3 * tiny, 0, -np.inf], [1, 2, 2], [-largest] * 3], dtype)
    for temperature in (1e-300, 1e-44, 1e-17, 4.0, 1e17, 1e38, 1e300):
        assert_within_bound(op, x, temperature=temperature)


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("result", FORMATS)
@pytest.mark.libraries("numpy", "torch")
def test_any_pair_of_formats(source, result):
    x = logits((7, 301), source, 10)
    assert assert_within_bound("softmax", x, dtype=result).dtype == result
    assert_same_bits(hm.softmax(x, out=np.empty(x.shape, result)), hm.softmax(x, dtype=np.dtype(result)))


def test_a_reduction_into_a_wider_format():
    assert assert_within_bound("logsumexp", logits((9, 301), "float16"), axis=1, dtype="float32").dtype == "float32"


def test_gradient_inputs_of_different_formats():
    y, dy = inputs_for("softmax_backward", logits((7, 301), "float16"))
    assert assert_within_bound("softmax_backward", y, stored(dy, "bfloat16")).dtype == "float32"


@pytest.mark.parametrize(
    ("op", "dtype", "loop"), list(zip([*FULL_OPS, "softmax"], [*FORMATS, "float32"], LOOPS, strict=True))
)
@pytest.mark.libraries("numpy", "torch")
def test_blending(op, dtype, loop):
    shape, axis = LOOPS[loop]
    inputs = inputs_for(op, logits(shape, dtype), axis)
    for alpha, beta in [(0.3, -1.7), (-1000.1, 1)]:
        out = logits(shape, dtype, seed=5)
        assert assert_within_bound(op, *inputs, axis=axis, out=out, alpha=alpha, beta=beta) is out
    assert_within_bound(op, *inputs, axis=axis, out=np.full(shape, np.nan, dtype), alpha=0.3)


@pytest.mark.libraries("numpy", "torch")
def test_blending_with_a_mask_and_into_the_input():
    x, where = logits((5, 301), "float16"), np.arange(301) % 3 > 0
    assert_within_bound("softmax", x, where=where, out=x, beta=0.5)


@pytest.mark.libraries("numpy", "torch")
def test_masks_and_blends_on_a_thin_inner_axis():
    x = logits((2, 700, 3), "float16")
    for where in (x > -1, x[..., :1] > -1):
        assert_within_bound("softmax", x, axis=1, where=where, out=x.copy(), beta=0.5)


def test_an_alpha_beyond_float32():
    assert_within_bound("softmax", np.float32([0, -200, -300]), alpha=1e100)


@pytest.mark.parametrize("x", [[1, 2, 3], (1.0, 2.0, 3.0), np.uint8([1, 2, 3]), range(1, 4)])
@pytest.mark.libraries("numpy")
def test_lists_and_integers_are_float64(x):
    assert_allclose(hm.softmax(x), np.exp([1.0, 2, 3]) / np.exp([1.0, 2, 3]).sum(), rtol=1e-15, strict=True)


@pytest.mark.libraries("numpy")
def test_booleans_are_float64():
    assert_allclose(hm.logsumexp([True, False]), np.log(np.e + 1), rtol=1e-15, strict=True)


def test_axes_and_their_other_spellings():
    x = logits((3, 4, 50), "float32")
    assert_same_bits(hm.softmax(x), hm.softmax(x, np.int64(2)))
    assert_same_bits(hm.softmax(x, dim=[2, -2]), hm.softmax(x, (1, 2)))
    assert_same_bits(hm.softmax(x, dim=None), hm.softmax(x.ravel()).reshape(x.shape))
    assert_same_bits(hm.logsumexp(x, dim=1, keepdim=True), hm.logsumexp(x, 1)[:, None])
    assert_same_bits(hm.logsumexp(x, ()), x)
    assert isinstance(hm.logsumexp(x), np.float32)
    assert hm.logsumexp(x, keepdims=True).shape == (1, 1, 1)
