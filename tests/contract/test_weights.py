"""logsumexp's `b` and `return_sign`."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from support import FORMATS, LOOPS, assert_within_bound, logits, stored

import halfmax as hm

inf, nan = np.inf, np.nan


@pytest.mark.parametrize(("dtype", "loop"), list(zip([*FORMATS, "float32"], LOOPS, strict=True)))
def test_positive_weights_of_any_size(dtype, loop):
    shape, axis = LOOPS[loop]
    for offset, spread, decades in [(0, 3, 0), (-100, 30, 1), (230, 40, 3 if dtype == "float16" else 35), (4e3, 50, 2)]:
        b = stored(10 ** np.random.default_rng(1).uniform(-decades, decades, shape), dtype)
        b.flat[::7] = 0
        assert_within_bound("logsumexp", logits(shape, dtype, spread, offset), axis=axis, b=b)


def test_signed_weights_that_broadcast():
    x = logits((40, 301), "float32")
    for b in (logits(x.shape, "float32", seed=1), logits(301, "float32", seed=2), logits((2, 40, 1), "float32")):
        value, sign = hm.logsumexp(x, -1, b=b, return_sign=True)
        assert not hm.reference.violations(value, "logsumexp", x, axis=-1, b=b, return_sign=True).any()
        expected, expected_sign = scipy.special.logsumexp(x.astype(float), -1, b.astype(float), return_sign=True)
        assert_allclose(value, expected, atol=1e-3)
        assert_array_equal(sign, expected_sign.astype("float32"), strict=True)
        assert_array_equal(hm.logsumexp(x, -1, b=b), np.where(sign < 0, nan, value))


@pytest.mark.parametrize("function", [lambda: hm.logsumexp, lambda: hm.reference.logsumexp])
@pytest.mark.parametrize(
    ("x", "b", "value", "sign"),
    [
        ([1, 1], [1, -1], -inf, 0),
        ([nan, inf, 2], [0, 0, -1], 2, -1),
        ([1, 2], [0, 0], -inf, 0),
        ([-inf, -inf], [1, 1], -inf, 0),
        ([inf, 1], [-2, 1], inf, -1),
        ([inf, inf], [1, -1], nan, nan),
        ([1, 2], [inf, 1], inf, 1),
        ([1, nan], [1, 1], nan, nan),
        ([1, 2], [nan, 1], nan, nan),
        ([1e30] * 4, [3e38] * 4, np.float32(1e30), 1),
        ([], [], -inf, 0),
    ],
)
def test_special_values(function, x, b, value, sign):
    got = function()(np.float32(x), b=np.float32(b), return_sign=True, dtype="float32")
    assert_allclose(got, (value, sign), rtol=2e-7)


def test_a_number_as_the_weight_keeps_the_format():
    x = np.float32([1, 2, 3])
    assert_allclose(hm.logsumexp(x, b=2), np.float32(3.4076059 + np.log(2)), rtol=3e-7, strict=True)
    assert_allclose(hm.logsumexp(x, return_sign=True), (3.4076059, 1), rtol=3e-7)


def test_a_mask_hides_weights_too():
    x, b = np.float32([1, 2, nan]), np.float32([2, nan, 1])
    assert_allclose(hm.logsumexp(x, b=b, where=np.array([True, False, False])), 1 + np.log(2), rtol=3e-7)


def test_weights_must_broadcast():
    with pytest.raises(ValueError, match=r"b has shape \(2,\)"):
        hm.logsumexp(np.ones(3), b=np.ones(2))
