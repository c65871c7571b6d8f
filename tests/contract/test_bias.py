"""`bias=`: the softmax family on x / temperature + bias."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from support import FORWARD, LOOPS, assert_judged_right, assert_same_bits, assert_within_bound, logits, stored

import halfmax as hm

inf, nan = np.inf, np.nan


@pytest.mark.parametrize(
    ("op", "dtype", "bias_dtype", "loop"),
    [
        ("softmax", "bfloat16", "bfloat16", "rows"),
        ("log_softmax", "float16", "float32", "long rows"),
        ("softmax", "float32", "float32", "short rows"),
        ("log_softmax", "float64", "float64", "columns"),
        ("logsumexp", "float32", "float32", "long columns"),
    ],
)
def test_a_bias_for_each_class(op, dtype, bias_dtype, loop):
    shape, axis = LOOPS[loop]
    along = [size if each == axis else 1 for each, size in enumerate(shape)]
    for temperature, spread in [(0.7, 1), (0.5, 3), (3.3, 30), (0.01, 300)]:
        x, bias = logits(shape, dtype, spread), logits(along, bias_dtype, spread, seed=1)
        bias.flat[::5] = -inf
        got = assert_within_bound(op, x, axis=axis, bias=bias, temperature=temperature)
        assert got.dtype == bias_dtype


@pytest.mark.parametrize("op", FORWARD)
def test_the_biased_logit_is_rounded_once_however_much_its_addends_cancel(op):
    """As in Sinkhorn's iteration. A float32 x / temperature would be off by up to 0.03 here."""
    x, temperature = logits((19, 301), "float32", 1000), 0.003
    bias = stored(logits(x.shape, "float64", seed=1) - x.astype(float) / temperature, "float32")
    got = assert_within_bound(op, x, axis=1, bias=bias, temperature=temperature)
    assert_allclose(got, getattr(scipy.special, op)(x.astype(float) / temperature + bias, axis=1), rtol=3e-6, atol=1e-6)


@pytest.mark.parametrize("op", FORWARD)
def test_masks_and_huge_logits_overflow_nothing(op):
    lowest, x, bias = ml_dtypes.finfo("float32").min, logits((6, 301), "float32"), np.zeros((6, 301), "float32")
    bias[0, 1:], bias[1], bias[2, 1:] = lowest, lowest, -inf
    x[3], bias[3], x[4, 0], x[5, 1:] = lowest, lowest, -lowest, lowest
    for temperature in (0.3, 7.0, 1e-15, 1e15, 1.0):
        got = assert_within_bound(op, x, axis=1, bias=bias, temperature=temperature)
        assert not np.isnan(got).any()
        if op == "softmax":
            assert_allclose(got.sum(1), 1, rtol=1e-5)
            assert_array_equal(got[[0, 2, 4, 5], 0], 1)


def test_special_values():
    x, bias = np.zeros((5, 301), "float32"), np.zeros((5, 301), "float32")
    bias[0], bias[1, 7], bias[2, 7], bias[3, 7], x[3, 7], bias[4, 1:] = -inf, inf, nan, inf, -inf, -inf
    for temperature in (1.0, 0.7):
        assert_array_equal(hm.logsumexp(x, 1, bias=bias, temperature=temperature), [-inf, inf, nan, nan, 0])
        assert_array_equal(hm.softmax(x, bias=bias, temperature=temperature)[:, 0], [nan, nan, nan, nan, 1])
    assert_array_equal(hm.logsumexp(x[:, :0], 1, bias=bias[:, :1]), [-inf] * 5)


def test_weights_and_a_mask_hide_a_bias():
    x, b, bias = (logits((19, 301), "float32", seed=seed) for seed in range(3))
    where = logits(301, "float32") > -2
    b[:, ::7], bias[:, ::7], bias[:, ~where] = 0, inf, nan
    options = {"axis": 1, "b": b, "bias": bias, "where": where, "temperature": 0.7, "return_sign": True}
    value, sign = hm.logsumexp(x, **options)
    assert np.isfinite(value).all()
    assert_judged_right(value, "logsumexp", x, **options)
    assert_array_equal(sign, hm.reference.logsumexp(x, **options)[1])


def test_a_matrix_product_in_the_log_domain():
    a, b = logits((90, 40), "float32"), logits((40, 83), "float32", seed=1)
    product = assert_within_bound("logsumexp", a[:, :, None], axis=1, bias=b)
    assert_allclose(np.exp(product), np.exp(a.astype(float)) @ np.exp(b.astype(float)), rtol=1e-5)
    assert_same_bits(hm.logsumexp(a[:3, :, None], 1, bias=b), product[:3])


def test_the_bias_may_be_the_larger():
    x, bias = logits(301, "float32"), logits((19, 301), "float32", seed=1)
    assert_same_bits(assert_within_bound("softmax", x, bias=bias), hm.softmax(bias, bias=x))


@pytest.mark.libraries("numpy")
def test_the_broadcast_sum_is_never_stored():
    a, b = logits((200, 200, 1), "float32"), logits((200, 200), "float32", seed=1)
    hm.logsumexp(a, 1, bias=b)
    tracemalloc.start()
    result = hm.logsumexp(a, 1, bias=b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.nbytes <= peak < 1.5 * result.nbytes


def test_a_number_as_the_bias_keeps_the_format():
    x = logits((19, 301), "float16")
    assert assert_within_bound("logsumexp", x, axis=1, bias=-7.3).dtype == "float16"


@pytest.mark.libraries("numpy", "torch")
def test_out_may_overlap_the_bias():
    x, memory = logits((19, 301), "float32"), logits((20, 301), "float32", seed=1)
    for bias, out in [(memory[:19], memory[:19]), (memory[:19], memory[1:]), (memory[0], memory[:19])]:
        expected = hm.softmax(x, bias=bias.copy())
        assert_same_bits(hm.softmax(x, bias=bias, out=out), expected)


def test_a_bad_bias_is_refused():
    with pytest.raises(ValueError, match=r"bias has shape \(2,\)"):
        hm.softmax(np.ones(3), bias=np.ones(2))
    with pytest.raises(TypeError, match=r"bias holds \S*complex"):
        hm.logsumexp(np.ones(3), bias=np.ones(3, complex))
