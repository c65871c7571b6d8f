"""Gradients through PyTorch and JAX keep the bounds; and the formula for other devices keeps the special values."""

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import FORMATS, FORWARD, LOOPS, OPS, inputs_for, logits, stored

import halfmax as hm
from halfmax import reference
from halfmax.core.formats import format_of, widen
from halfmax.reference.bounds import ALLOWANCES
from halfmax.verify.arrays import as_numpy, as_tensor

inf, nan = np.inf, np.nan


def through_torch(function, x, upstream):
    x = as_tensor(x).requires_grad_()
    result = function(x)
    return as_numpy(result, "y"), as_numpy(torch.autograd.grad(result, x, as_tensor(upstream))[0], "dx")


def through_jax(function, x, upstream):
    with jax.enable_x64(True):
        result, backward = jax.vjp(function, jax.numpy.asarray(x))
        return np.asarray(result), np.asarray(backward(jax.numpy.asarray(upstream))[0])


both = pytest.mark.parametrize("differentiate", [through_torch, through_jax])
MIXES = [(dtype, loop) for dtype, loop in zip([*FORMATS, "bfloat16"], LOOPS, strict=True)] + [("float32", "long rows")]


@both
@pytest.mark.parametrize(("dtype", "loop"), MIXES)
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_gradients_keep_their_bound(differentiate, op, dtype, loop):
    shape, axis = LOOPS[loop]
    for offset, spread, size in [(0, 3, 1), (-100, 10, 100), (222, 20, format_of(dtype).largest / 8)]:
        x, dy = logits(shape, dtype, spread, offset), logits(shape, dtype, size, size / 3, seed=1)
        _, dx = differentiate(lambda x: getattr(hm, op)(x, axis), x, dy)
        assert dx.dtype == dtype
        assert not reference.violations(dx, f"{op}_gradient", x, dy, axis=axis).any()


@both
@pytest.mark.parametrize(("dtype", "loop"), MIXES)
def test_the_gradient_of_logsumexp_is_rounded_once(differentiate, dtype, loop):
    shape, axis = LOOPS[loop]
    x = logits(shape, dtype, 5, -100)
    upstream = logits(np.sum(x, axis, keepdims=True).shape, dtype, 1000, seed=1)
    _, dx = differentiate(lambda x: hm.logsumexp(x, axis, keepdims=True), x, upstream)
    exact, allowance = reference.softmax(x, axis) * widen(upstream), ALLOWANCES[format_of(dtype)]
    assert (reference.errors(dx, exact) <= allowance.ulps * format_of(dtype).ulp(exact) + 1e4 * allowance.floor).all()


@both
def test_temperature_masks_and_a_wider_result(differentiate):
    x, dy = logits((6, 301), "bfloat16"), logits((6, 301), "float32", seed=1)
    where = np.random.default_rng(2).random(x.shape) < 0.8
    where[2] = False
    x[~where], dy[~where] = nan, inf
    _, dx = differentiate(lambda x: hm.log_softmax(x, where=where, temperature=0.7, dtype="float32"), x, dy)
    exact = reference.log_softmax(x, where=where, temperature=0.7)
    assert dx.dtype == "bfloat16" and not dx[~where].any()
    assert not reference.violations(dx, "log_softmax_backward", exact, dy, where=where, alpha=1 / 0.7).any()


@both
def test_an_offset_does_not_spoil_the_gradient(differentiate):
    _, dx = differentiate(hm.log_softmax, np.float32([2**25] * 3), np.float32([-1, 0, 0]))
    assert_allclose(dx, [-2 / 3, 1 / 3, 1 / 3], rtol=4e-7)


@both
@pytest.mark.parametrize("op", FORWARD)
@pytest.mark.parametrize("shape", [(), (3, 0), (0, 3)])
def test_empty_and_scalar_inputs(differentiate, op, shape):
    x = np.ones(shape, "float32")
    upstream = np.ones(shape[:-1] if op == "logsumexp" else shape, "float32")
    _, dx = differentiate(lambda x: getattr(hm, op)(x, -1), x, upstream)
    assert_allclose(dx, x * (op == "logsumexp"), rtol=0, atol=2**-21, strict=True)


FRAMEWORKS = {"torch": as_tensor, "jax": jax.numpy.asarray}
SPECIAL_ROWS = [[1, 2, 3], [-inf, 2, -inf], [-inf] * 3, [1, inf, 2], [inf, nan, 1], [-inf, nan, -inf], [300, 299, 1]]


@pytest.mark.parametrize("library", FRAMEWORKS)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("where", [None, [True, False, True], [False] * 3])
def test_the_formula_for_other_devices(without_kernels, library, op, where):
    inputs = inputs_for(op, stored(SPECIAL_ROWS, "float32"))
    got = getattr(hm, op)(*map(FRAMEWORKS[library], inputs), axis=1, where=where)
    expected = reference.OPS[op](*inputs, axis=1, where=where, dtype="float32")
    assert_allclose(as_numpy(got, op), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("library", FRAMEWORKS)
def test_the_formula_sums_wide(without_kernels, library):
    got = hm.softmax(FRAMEWORKS[library](np.zeros(70_000, "float16")))
    assert (as_numpy(got, "y") == np.float16(1 / 70_000)).all()
