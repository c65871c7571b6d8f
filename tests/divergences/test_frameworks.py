"""The divergences under every transform of PyTorch and JAX, and their formulas for devices without kernels."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from divergences.pairs import JS, KL, SIDES, assert_right, hard_pairs, run, upstream
from frameworks.ways import BY_FORMULA, BY_KERNELS
from support import assert_same_bits, logits

import halfmax as hm
from halfmax.verify.arrays import as_numpy, as_tensor

OPTIONS = {KL: {"temperature": 0.7}, JS: {"temperature": 2.0, "weight": 0.25}}
MIXES = [(op, by) for op in OPTIONS for by in SIDES]


def gradient_by(way, op, by, p, q, dy):
    function = partial(getattr(hm, op), **OPTIONS[op])
    return way(function, dy, p, q) if by == "p_logits" else way(lambda q, p: function(p, q), dy, q, p)


@pytest.mark.parametrize("op", OPTIONS)
def test_every_front_end_gives_the_same_bits(op):
    function, inputs = partial(getattr(hm, op), **OPTIONS[op]), [each[:30] for each in hard_pairs(301, "bfloat16")]
    expected, tensors = function(*inputs), list(map(as_tensor, inputs))
    assert_right(expected, op, *inputs, **OPTIONS[op])
    for call in (function, torch.vmap(function), torch.compile(function, backend="aot_eager", fullgraph=True)):
        assert_same_bits(as_numpy(call(*tensors), "the result"), expected)
    for call in (function, jax.jit(function), jax.vmap(function)):
        assert_same_bits(np.asarray(call(*map(jax.numpy.asarray, inputs))), expected)


@pytest.mark.parametrize(("way", "op", "by"), [(way, *MIXES[place % 4]) for place, way in enumerate(BY_KERNELS)])
def test_every_way_to_a_gradient_keeps_the_bound(way, op, by):
    p, q = hard_pairs(301, "bfloat16")
    got = gradient_by(BY_KERNELS[way], op, by, p, q, upstream(p, q))
    assert_right(got, f"{op}_gradient", p, q, upstream(p, q), by=by, **OPTIONS[op])


def test_vmap_over_one_side_sums_the_gradient_of_the_other():
    p, q = logits((4, 301), "bfloat16"), logits(301, "bfloat16", seed=1)
    wanted, everywhere = as_tensor(q).requires_grad_(), np.broadcast_to(q, p.shape)
    value = torch.vmap(hm.kl_divergence, (0, None))(as_tensor(p), wanted)
    assert_right(as_numpy(value.detach(), "the result"), KL, p, everywhere)
    exact, allowed = hm.reference.exact_and_bound(f"{KL}_gradient", p, everywhere, np.ones(4), by="q_logits")
    gradient = as_numpy(torch.autograd.grad(value.sum(), wanted)[0], "the gradient")
    # PyTorch adds up the rows' rounded gradients, and rounds again.
    assert (hm.reference.errors(gradient, exact.sum(0)) <= allowed.sum(0) + 2**-8 * np.abs(exact).sum(0)).all()


@pytest.mark.parametrize(("way", "op", "by"), [(way, *MIXES[place]) for place, way in enumerate(BY_FORMULA)])
def test_derivatives_through_the_formula(way, op, by):
    p, q = (each[[0, 2, 4, 16, 17, 25, 27, 28, 31, 34]] for each in hard_pairs(7, "float64"))
    exact = hm.reference.exact_and_bound(f"{op}_gradient", p, q, upstream(p, q), by=by, **OPTIONS[op])[0]
    np.testing.assert_allclose(gradient_by(BY_FORMULA[way], op, by, p, q, upstream(p, q)), exact, 1e-10, 1e-13)


@pytest.mark.parametrize("op", OPTIONS)
def test_the_formula_keeps_the_special_values(op, without_kernels):
    p, q = hard_pairs(40, "float32")
    options = {"where": logits(p.shape, "float32", seed=5) > -4, **OPTIONS[op]}
    options["where"][:, 22], options["where"][3] = True, False
    dy, exact = upstream(p, q), getattr(hm.reference, op)(p, q, **options)
    value, *gradients = run(op, p, q, dy, **options)
    is_kept = np.arange(len(p)) != 33  # There p underflows beside a huge d.
    for got in (value, np.asarray(getattr(hm, op)(jax.numpy.asarray(p), q, **options))):
        np.testing.assert_allclose(got[is_kept], exact[is_kept].astype(float), 1e-3, 1e-8)
        assert not (got < 0).any() and got[16] == 0
    for by, gradient in zip(SIDES, gradients, strict=True):
        expected = hm.reference.exact_and_bound(f"{op}_gradient", p, q, dy, by=by, **options)[0].astype(float)
        rows = is_kept & np.isfinite(expected).all(-1)
        np.testing.assert_allclose(gradient[rows], expected[rows], 1e-3, 1e-5)
        assert not np.isfinite(gradient[is_kept & ~rows]).all(-1).any()


@pytest.mark.parametrize("op", OPTIONS)
def test_second_derivatives(op):
    """At equal rows, the Hessian of either divergence is a multiple of diag(p) - outer(p, p)."""
    x = torch.tensor([0.3, -1.0, 2.0, -np.inf, 0.0, 1.0, 0.5], dtype=torch.float64)
    p, factor = x.softmax(0), 1 if op == KL else 1 / 4
    hessian = torch.autograd.functional.hessian(partial(getattr(hm, op), x), x.clone())
    torch.testing.assert_close(hessian, factor * (p.diag() - p.outer(p)), rtol=1e-12, atol=1e-15)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # Checking the shapes compares traced sizes.
def test_export_to_onnx(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    class Both(torch.nn.Module):
        def forward(self, p, q):
            return [getattr(hm, op)(p, q, **options) for op, options in OPTIONS.items()]

    p, q = logits((2, 4, 40), "float32")
    torch.onnx.export(
        Both(), (as_tensor(q), as_tensor(q.copy())), tmp_path / "both.onnx", input_names=SIDES, dynamo=False
    )
    results = onnxruntime.InferenceSession(tmp_path / "both.onnx").run(None, {"p_logits": p, "q_logits": q})
    for (op, options), got in zip(OPTIONS.items(), results, strict=True):
        assert_right(got, op, p, q, **options)
