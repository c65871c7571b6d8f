"""Gradients by x and by the bias."""

import numpy as np
import pytest
from frameworks.ways import WAYS
from numpy.testing import assert_allclose
from support import FORWARD, assert_judged_right, logits

import halfmax as hm

SHAPE = (12, 40)


def operands(op):
    """x, bias and dy. The first rows ask about a dominant class, and the bias masks some classes."""
    x, bias, dy = (logits(SHAPE, "float32", seed=seed) for seed in range(3))
    bias[:, 3], bias[:, 4], bias[:4, 0] = -np.inf, np.finfo("float32").min, 40
    dy[:4, 1:] = 0
    return x, bias, dy[:, 0] if op == "logsumexp" else dy


def gradient(way, op, by, dy, **inputs):
    names = sorted(inputs, key=by.__ne__)

    def function(*arrays):
        return getattr(hm, op)(**{names[i]: each for i, each in enumerate(arrays)}, axis=-1, temperature=0.7)

    return WAYS[way](function, dy, *map(inputs.get, names))


@pytest.mark.parametrize("by", ["x", "bias"])
@pytest.mark.parametrize("op", FORWARD)
@pytest.mark.parametrize("way", ["torch", "torch.compile", "torch.vmap", "jax.jit"])
def test_a_gradient_keeps_its_bound(way, op, by):
    x, bias, dy = operands(op)
    got = gradient(way, op, by, dy, x=x, bias=bias)
    assert_judged_right(got, f"{op}_gradient", x, dy, axis=-1, by=by, bias=bias, temperature=0.7)


@pytest.mark.parametrize("by", ["x", "bias"])
@pytest.mark.parametrize("op", FORWARD)
@pytest.mark.parametrize("way", ["another device", "jax.jvp"])
def test_the_formula_agrees(way, op, by):
    x, bias, dy = operands(op)
    exact = hm.reference.exact_and_bound(f"{op}_gradient", x, dy, axis=-1, by=by, bias=bias, temperature=0.7)[0]
    assert_allclose(gradient(way, op, by, dy, x=x, bias=bias)[:4], exact[:4].astype(float), rtol=1e-4, atol=1e-35)


@pytest.mark.parametrize("by", ["x", "b", "bias"])
@pytest.mark.parametrize("way", ["torch", "jax.jit"])
def test_with_weights(way, by):
    (x, bias, dy), b = operands("logsumexp"), np.abs(logits(SHAPE, "float32", seed=3))
    got = gradient(way, "logsumexp", by, dy, x=x, b=b, bias=bias)
    assert_judged_right(got, "logsumexp_gradient", x, dy, axis=-1, by=by, b=b, bias=bias, temperature=0.7)


@pytest.mark.parametrize("by", ["x", "bias"])
@pytest.mark.parametrize("way", ["torch", "jax.jit"])
def test_a_broadcast_input_gets_the_sum_of_its_gradients(way, by):
    x, bias, dy = operands("logsumexp")
    inputs = {"x": x, "bias": bias}
    inputs[by] = inputs[by][-1]
    options = {"axis": -1, "by": by, "bias": inputs["bias"], "temperature": 0.7}
    exact = hm.reference.exact_and_bound("logsumexp_gradient", inputs["x"], dy, **options)[0]
    assert_allclose(gradient(way, "logsumexp", by, dy, **inputs), exact.sum(0).astype(float), rtol=1e-5, atol=1e-5)
