"""`check` and halfmax's kernels share no code, so each is a witness for the other."""

import numpy as np
import pytest

import halfmax as hm


@pytest.mark.parametrize("op", ["softmax", "log_softmax_backward"])
def test_halfmax_passes(op):
    assert hm.check(getattr(hm, op), op, "float16", layouts=["packed", "sliced"]).ok


def test_the_noise_of_a_cancelling_gradient_is_accepted():
    def plain_float32(y, dy):
        return y * (dy - (y * dy).sum(-1, keepdims=True))

    y, dy = np.exp(np.float32([[0, 1, 2]]) - np.float32(2.4076059)), np.full((1, 3), 1000, "float32")
    exact = hm.reference.softmax_backward(y, dy)
    assert hm.reference.ulp_error(plain_float32(y, dy), exact).max() > 1000
    assert hm.check(plain_float32, "softmax_backward", "float32").ok
