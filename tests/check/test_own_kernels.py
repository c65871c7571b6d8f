"""`check` and halfmax's kernels share no code, so each is a witness for the other."""

from functools import partial

import numpy as np
import pytest
from support import slow

import halfmax as hm


@pytest.mark.parametrize(("op", "max_width"), [("softmax", None), slow("log_softmax_backward", 1100)])
def test_halfmax_passes(op, max_width):
    assert hm.check(getattr(hm, op), op, "float16", max_width=max_width, layouts=["packed", "sliced"]).ok


@pytest.mark.parametrize(("op", "array"), [("cross_entropy", "torch"), ("log_prob", "jax"), ("entropy", "numpy")])
def test_halfmaxs_losses_pass(op, array):
    kernel = partial(getattr(hm, op), **({"reduction": "none"} if op == "cross_entropy" else {}))
    verdict = hm.check(kernel, op, "float16", array=array, widths=[129, 256, 1000], layouts=["packed"])
    assert verdict.ok, str(verdict)


def test_the_noise_of_a_cancelling_gradient_is_accepted():
    def plain_float32(y, dy):
        return y * (dy - (y * dy).sum(-1, keepdims=True))

    y, dy = np.exp(np.float32([[0, 1, 2]]) - np.float32(2.4076059)), np.full((1, 3), 1000, "float32")
    exact = hm.reference.softmax_backward(y, dy)
    assert hm.reference.ulp_error(plain_float32(y, dy), exact).max() > 1000
    assert hm.check(plain_float32, "softmax_backward", "float32", max_width=1100).ok
