"""`topk_softmax` against a stable sort, and its gradient against those of the softmax family."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling.cases import SHAPES_OF_ROWS, WAYS, batches, by_formula, on_arrays, on_jax_arrays, on_tensors, rows_of
from support import assert_same_bits, beside_a_guard_page

import halfmax as hm

MODES = [{"renormalize": renormalize, "log": log} for renormalize in (False, True) for log in (False, True)]


def assert_top_right(x, k, way=on_arrays, **options):
    values, indices = way(hm.topk_softmax, x, k=k, **options)
    exact, ranked = hm.reference.topk_softmax(x, k, **options)
    assert np.array_equal(indices, ranked)
    assert values.dtype == ("float64" if x.dtype == "float64" else "float32")
    if way.__name__.startswith("on_"):
        wrong = hm.reference.violations(values, "topk_softmax", x, k, **options)
        assert not wrong.any(), (values[wrong], exact[wrong])
    else:  # A formula does not keep the kernels' bound.
        np.testing.assert_allclose(values, exact.astype(float), rtol=3e-5, atol=1e-36)


@settings(max_examples=200)
@given(batches(11), st.sampled_from([1, 2, 8, 20, 300, 10**4]), st.sampled_from([1, 0.07, 3]), st.sampled_from(MODES))
def test_it_agrees_with_a_sort(batch, k, temperature, mode):
    x, where = batch
    x, where = (x, where) if x.shape[1] < 1000 else (x[:2], None if where is None else where[:2])
    assert_top_right(x, min(k, x.shape[1]), where=where, temperature=temperature, **mode)
    assert_top_right(x, min(k, x.shape[1]), by_formula, where=where, temperature=temperature, **mode)


@pytest.mark.parametrize("kind", SHAPES_OF_ROWS)
def test_a_large_vocabulary(kind):
    x, _ = rows_of(kind, (1, 150_001), "float32", False)
    assert_top_right(x, 20, log=True)


@pytest.mark.parametrize("length", [3, 3000])
def test_the_winner_keeps_its_tiny_log_probability(length):
    assert_top_right(np.float32([0] * (length - 1) + [35]), 2, log=True)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("length", "mode"), list(zip([6, 3000, 3000, 6], MODES, strict=True)))
def test_special_values(way, length, mode):
    x, where = np.ones((7, length), np.float16), np.ones((7, length), bool)
    x[0, 5], x[1, 4], x[2], x[3, 1:], x[6, 5] = np.nan, np.inf, -np.inf, -np.inf, np.nan
    where[4], where[5, :-2], where[6, 1] = False, False, False
    assert_top_right(x, 4, WAYS[way], where=where, **mode)


@pytest.mark.parametrize("length", [61, 4001])
def test_layouts_batches_and_threads_change_no_bit(length, threads):
    x, where = rows_of("normal", (70, length), "float16", True)
    alone = [hm.topk_softmax(row, 5, where=mask) for row, mask in zip(x, where, strict=True)]
    threads(3)
    for expected, got, transposed, guarded in zip(
        map(np.stack, zip(*alone, strict=True)),
        on_tensors(hm.topk_softmax, x, k=5, where=where),
        hm.topk_softmax(x.T.copy(), 5, dim=0, where=where.T),
        hm.topk_softmax(beside_a_guard_page(x, "end"), 5, where=beside_a_guard_page(where, "end")),
        strict=True,
    ):
        for each in (got, transposed.T, guarded):
            assert_same_bits(each, expected)


def test_every_target(target):
    for length in (70, 9001):
        assert_top_right(rows_of("normal", (19, length), "bfloat16", False)[0], 8, temperature=0.7)


def test_a_k_beyond_the_kernels():
    for way in (on_arrays, on_tensors, on_jax_arrays):
        assert_top_right(rows_of("normal", (1, 70_000), "float32", False)[0], 66_000, way)


def _pytorch_gradient(function, x, dy, compiles=False):
    if compiles:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    x = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(function(x), x, torch.from_numpy(dy))[0].numpy()


GRADIENTS = {
    "torch": _pytorch_gradient,
    "torch.compile": partial(_pytorch_gradient, compiles=True),
    "torch.vmap": lambda function, x, dy: _pytorch_gradient(torch.vmap(function), x, dy),
    "jax": lambda function, x, dy: np.asarray(jax.jit(lambda x: jax.vjp(jax.vmap(function), x)[1](dy)[0])(x)),
}


@pytest.mark.parametrize("way", GRADIENTS)
@pytest.mark.parametrize("mode", MODES)
def test_the_gradient_is_within_the_bound_of_a_whole_softmax(way, mode):
    x, dy = rows_of("normal", (5, 70), "float32", False)[0], rows_of("normal", (5, 4), "float32", False, 1)[0]
    x[0, 7], dy[0, 1:] = 30, 0
    got = GRADIENTS[way](lambda x: hm.topk_softmax(x, 4, temperature=0.7, **mode)[0], x, dy)

    indices, upstream, where = hm.reference.topk_softmax(x, 4)[1], np.zeros_like(x), np.zeros(x.shape, bool)
    np.put_along_axis(upstream, indices, dy, 1)
    np.put_along_axis(where, indices, True, 1)
    op = "log_softmax_gradient" if mode["log"] else "softmax_gradient"
    assert not hm.reference.violations(
        got, op, x, upstream, temperature=0.7, where=where | (not mode["renormalize"])
    ).any()


@pytest.mark.parametrize("mode", MODES)
def test_other_derivatives_by_the_formula(mode, without_kernels, monkeypatch):
    monkeypatch.setattr("halfmax.frontends.torch.private.plain_cpu_layouts", lambda inputs: None)
    x = torch.tensor([[0.3, 2, -1, 5], [1, 0, 0.5, 3]], dtype=torch.float64, requires_grad=True)
    function = partial(hm.topk_softmax, k=2, where=[True, True, True, False], **mode)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.parametrize("mode", MODES[1:3])
def test_hessians_agree_with_pytorchs(mode):
    x = np.float32([0.3, 2, -1, 1.5])

    def plain(x):
        p = x.topk(2).values.softmax(0) if mode["renormalize"] else x.log_softmax(0).topk(2).values
        return p[1]

    def ours(x):
        return hm.topk_softmax(x, 2, **mode)[0][1]

    expected = torch.autograd.functional.hessian(plain, torch.tensor(x))
    np.testing.assert_allclose(torch.autograd.functional.hessian(ours, torch.tensor(x)), expected, atol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.hessian(ours))(x), expected, atol=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, jnp.asarray])
def test_limits_and_errors(convert):
    x = convert(np.zeros((2, 3), np.float32))
    assert [each.shape for each in hm.topk_softmax(x, 0)] == [(2, 0)] * 2
    assert [each.shape for each in hm.topk_softmax(x[:0], np.int64(2))] == [(0, 2)] * 2
    for name, value, error in [
        ("k", 4, ValueError),
        ("k", -1, ValueError),
        ("k", 2.0, TypeError),
        ("temperature", 0, ValueError),
        ("where", [True, False], ValueError),
        ("where", [1, 0, 1], TypeError),
        ("axis", 2, ValueError),
    ]:
        with pytest.raises(error, match=f"^{name} "):
            hm.topk_softmax(x, **{"k": 1, name: value})
