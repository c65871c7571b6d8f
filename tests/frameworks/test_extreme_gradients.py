"""Gradients whose textbook formulas cancel, overflow or meet 0 * inf, with their right values written out."""

import jax
import numpy as np
import pytest
import torch
from frameworks.ways import WAYS
from numpy.testing import assert_allclose
from support import assert_judged_right, stored

import halfmax as hm

inf, nan, LOWEST = np.inf, np.nan, np.finfo("float32").min
ONE = np.float32([1])

eagerly = pytest.mark.parametrize("way", ["torch", "jax", "another device"])


@eagerly
@pytest.mark.parametrize(
    ("op", "dtype", "x", "expected", "rtol"),
    [("log_softmax", "float32", [18, 0], 1.5229979e-8, 1e-6), ("softmax", "bfloat16", [8, 0], 3.3523767e-4, 2**-7)],
)
def test_the_winning_class_keeps_its_gradient(way, op, dtype, x, expected, rtol):
    dx = WAYS[way](getattr(hm, op), stored([[1, 0]], dtype), stored([x], dtype))
    assert_allclose(dx.astype(float), [[expected, -expected]], rtol)


@eagerly
def test_the_winning_class_keeps_its_gradient_against_probabilities(way):
    dx = WAYS[way](hm.cross_entropy, np.float64(1), np.float64([[39, 0.5]]), np.float64([[1, 0]]))
    assert_allclose(dx, np.exp(-38.5) * np.array([[-1, 1]]), 1e-14)


@eagerly
@pytest.mark.parametrize("b", [None, 2.0])
def test_an_impossible_state_has_no_gradient(way, b):
    def nested(x):
        return hm.logsumexp(hm.logsumexp(x, -1, b=b), -1)

    dx = WAYS[way](nested, ONE, np.float32([[[-inf, -inf], [1.5, -inf]]]))
    assert_allclose(dx, [[[0, 0], [1, 0]]], 1e-6)


@pytest.mark.parametrize("way", ["torch", "jax", "another device", "jax.jvp"])
@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp", "entropy"])
def test_a_row_with_nan_or_plus_infinity_has_a_nan_gradient(way, op):
    x = np.float32([[-inf, nan, -inf], [0, 1, nan], [0, 1, inf]])
    dy = np.ones_like(getattr(hm.reference, op)(x, -1), "float32")
    assert np.isnan(WAYS[way](lambda x: getattr(hm, op)(x, -1), dy, x)).all()


@pytest.mark.parametrize("way", ["compiled torch.func.grad", "another device"])
def test_a_large_finite_mask_leaves_the_entropys_gradient_finite(way):
    dx = WAYS[way](lambda x: hm.entropy(x), 4 * ONE, np.float32([[1, 0, LOWEST]]))
    assert_allclose(dx, [[-0.7864477, 0.7864477, 0]], 2e-6)


FIRST_CLASS = {
    "entropy": lambda x: 4 * hm.entropy(x),
    "log_prob": lambda x: 4 * hm.log_prob(x, 0, temperature=0.5),
    "softmax": lambda x: 4 * hm.softmax(x, temperature=0.5)[0],
    "log_softmax": lambda x: 4 * hm.log_softmax(x, temperature=0.5)[0],
    "logsumexp": lambda x: 4 * hm.logsumexp(x),
}
HESSIANS = {
    "torch.func": lambda function, x: torch.func.hessian(function)(torch.tensor(x)),
    "torch.autograd": lambda function, x: torch.autograd.functional.hessian(function, torch.tensor(x)),
    "jax": lambda function, x: jax.jit(jax.hessian(function))(x),
}


@pytest.mark.parametrize("hessian", HESSIANS)
@pytest.mark.parametrize("op", FIRST_CLASS)
def test_a_masked_class_adds_only_zeros_to_a_hessian(hessian, op):
    expected = np.pad(HESSIANS[hessian](FIRST_CLASS[op], np.float32([1, 0])), (0, 1))
    assert abs(expected[0, 0]) > 0.1
    for mask in (LOWEST, -inf):
        assert_allclose(HESSIANS[hessian](FIRST_CLASS[op], np.float32([1, 0, mask])), expected, 1e-5)


@eagerly
@pytest.mark.parametrize(
    ("dtype", "x", "b"),
    [
        ("float32", [0, -110], [1e-30, 1e30]),
        ("float32", [1e9, 1e9], [2.0**100, -1.5 * 2.0**70]),
        ("float32", [0, 0], [3e38, 3e38]),
        ("float32", [0, 89.5], [3, 0]),
        ("float32", [0, 200], [3, 0]),
        ("float64", [0, 90], [3, 0]),
        ("float64", [0, -800], [1e-300, 1e300]),
    ],
)
def test_extreme_weights(way, dtype, x, b):
    x, b, dy = stored([x], dtype), stored([b], dtype), np.ones(1, dtype)
    by_x = WAYS[way](lambda x, b: hm.logsumexp(x, -1, b=b), dy, x, b)
    by_b = WAYS[way](lambda b, x: hm.logsumexp(x, -1, b=b), dy, b, x)
    assert_judged_right(by_x, "logsumexp_gradient", x, dy, axis=-1, b=b)
    assert_judged_right(by_b, "logsumexp_gradient", x, dy, axis=-1, b=b, by="b")


@eagerly
@pytest.mark.parametrize(
    ("x", "z_loss", "dy"), [([3e38] * 4, 1.0, 1.0), ([1e10, 0, 0, 0], 1e30, 2**-40), ([2e38, -2e38, 0, 0], 1e-4, 1.0)]
)
def test_a_finite_z_loss_gradient_does_not_overflow_on_the_way(way, x, z_loss, dy):
    x, target = np.float32([x]), np.array([1])
    dx = WAYS[way](lambda x, target: hm.cross_entropy(x, target, z_loss=z_loss), np.float32(dy), x, target)
    assert np.isfinite(dx).all()
    assert_judged_right(dx, "cross_entropy_grad", x, target, z_loss=z_loss, grad_scale=dy)


@pytest.mark.parametrize("way", ["torch", "jax"])
def test_a_huge_upstream_over_a_small_temperature_does_not_overflow_on_the_way(way):
    x, index, dy, options = np.float32([[0, -5e-9]]), np.array([0]), 1e30 * ONE, {"temperature": 1e-10}
    dx = WAYS[way](lambda x, index: hm.log_prob(x, index, **options), dy, x, index)
    assert_judged_right(dx, "log_prob_and_entropy_backward", x, index, dy, 0, **options)
    dx = WAYS[way](lambda x: hm.entropy(x, **options), dy, x)
    assert_judged_right(dx, "log_prob_and_entropy_backward", x, None, 0, dy, **options)
    for op in ("softmax", "log_softmax"):
        dx = WAYS[way](lambda x, op=op: getattr(hm, op)(x, **options), dy * np.float32([[1, 0]]), x)
        assert_judged_right(dx, f"{op}_gradient", x, dy * np.float32([[1, 0]]), **options)
