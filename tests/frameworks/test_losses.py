"""The losses under PyTorch's and JAX's differentiation, compilers and batching."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from support import LOOPS, assert_judged_right, assert_same_bits, hide_torchs_kernels, labels, logits, slow, stored
from torch.nn import functional

import halfmax as hm
from halfmax.verify.arrays import as_numpy, as_tensor

X, SOFT = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
WEIGHT = np.linspace(0.5, 2, 5)
TARGET = np.array([[0, 4, -100, 2], [1, 1, 3, 0], [2, -100, 4, 3]])
EVERYTHING = {"label_smoothing": 0.2, "z_loss": 0.1, "softcap": 2.0}
CALLS = {
    "plain": lambda x, soft, weight, target: hm.cross_entropy(x, target),
    "options": lambda x, soft, weight, target: hm.cross_entropy(x, target, weight=weight, **EVERYTHING),
    "soft": lambda x, soft, weight, target: hm.cross_entropy(x, soft, weight=weight, reduction="none", **EVERYTHING),
    "gradient": lambda x, soft, weight, target: hm.cross_entropy_and_grad(x, target, weight=weight, **EVERYTHING)[1],
    "scores": lambda x, soft, weight, target: sum(hm.log_prob_and_entropy(x, target, temperature=0.7, softcap=2.0)),
    "one of two scores": lambda x, soft, weight, target: hm.log_prob_and_entropy(x, target, softcap=2.0)[0],
}


def tensors():
    return [torch.tensor(each, requires_grad=True) for each in (X, SOFT, WEIGHT)]


@pytest.fixture(autouse=True)
def float64_in_jax():
    with jax.enable_x64(True):
        yield


@given(
    shape=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    is_soft=st.booleans(),
    is_weighted=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.3, 1.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ignore_index=st.sampled_from([-100, 0]),
    seed=st.integers(0, 1000),
)
def test_float64_agrees_with_pytorch(shape, is_soft, is_weighted, smoothing, reduction, ignore_index, seed):
    axis, rng = min(1, len(shape) - 1), np.random.default_rng(seed)
    x = torch.tensor(rng.normal(0, 3, shape), requires_grad=True)
    index = labels(shape, axis, seed, 0.2 if ignore_index < 0 else 0)
    target = torch.tensor(rng.random(shape) if is_soft else index)
    options = {
        "weight": torch.tensor(rng.random(shape[axis])) if is_weighted else None,
        "label_smoothing": smoothing,
        "reduction": reduction,
        "ignore_index": -100 if is_soft else ignore_index,
    }
    got, expected = hm.cross_entropy(x, target, axis, **options), functional.cross_entropy(x, target, **options)
    torch.testing.assert_close(got, expected, rtol=1e-12, atol=1e-14, equal_nan=True)
    upstream = torch.tensor(rng.normal(size=got.shape))
    if not got.isnan().any():
        gradients = [torch.autograd.grad(each, x, upstream)[0] for each in (got, expected)]
        torch.testing.assert_close(*gradients, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("name", CALLS)
def test_pytorch_derivatives_of_first_and_second_order(name):
    def call(*inputs):
        return CALLS[name](*inputs, torch.tensor(TARGET))

    modes = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(call, tensors(), **modes)
    assert torch.autograd.gradgradcheck(call, tensors(), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", [each if each in ("options", "scores") else slow(each) for each in CALLS])
def test_jax_derivatives_of_first_and_second_order(name):
    call = jax.jit(lambda *inputs: CALLS[name](*inputs, TARGET))
    check_grads(call, [jnp.asarray(each) for each in (X, SOFT, WEIGHT)], 2 if name in ("options", "scores") else 1)


@pytest.mark.parametrize(("loop", "dtype"), list(zip(LOOPS, ["bfloat16", "float32", "float16"] * 2, strict=False)))
def test_each_rows_own_upstream_gradients_keep_the_bound(loop, dtype):
    shape, axis = LOOPS[loop]
    index = labels(shape, axis)
    upstreams = logits((2, *index.shape), "float32", 100)
    for spread, options in [(3, {}), (40, {"temperature": 0.7}), (10, {"softcap": 20.0})]:
        x = logits(shape, dtype, spread)
        x.flat[1] = -np.inf
        tensor = as_tensor(x).requires_grad_()
        scores = hm.log_prob_and_entropy(tensor, index, axis, **options)
        first, again = (torch.autograd.grad(scores, tensor, list(as_tensor(upstreams)), True)[0] for _ in range(2))
        assert torch.equal(first, again)
        pull_back = jax.vjp(lambda x, options=options: hm.log_prob_and_entropy(x, index, axis, **options), x)[1]
        for got in (first, pull_back(tuple(upstreams))[0]):
            gradient = as_numpy(got, "gradient")
            assert_judged_right(gradient, "log_prob_and_entropy_backward", x, index, *upstreams, axis=axis, **options)


@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT.astype("float32"), **EVERYTHING}])
def test_autograd_keeps_the_bound_under_a_loss_scale(options):
    x = stored(4 * X, "float16")
    tensor = as_tensor(x).requires_grad_()
    (hm.cross_entropy(tensor, TARGET, **options) * 4096).backward()
    with jax.enable_x64(False):
        from_jax = jax.grad(lambda x: hm.cross_entropy(x, TARGET, **options) * 4096)(jnp.asarray(x))
    for got in (tensor.grad, from_jax):
        assert_judged_right(as_numpy(got, "gradient"), "cross_entropy_grad", x, TARGET, grad_scale=4096, **options)


@pytest.mark.parametrize("name", CALLS)
def test_compiled_pytorch_agrees_with_eager(name):
    torch.compiler.reset()
    results = []
    for call in (CALLS[name], torch.compile(CALLS[name], backend="aot_eager", fullgraph=True, dynamic=name == "plain")):
        x, soft, weight = tensors()
        value = call(x, soft if name == "soft" else soft.detach(), weight.detach(), torch.tensor(TARGET))
        results.append([value] if name == "gradient" else [value, *torch.autograd.grad(value.sum(), x)])
    torch.testing.assert_close(*results, rtol=1e-14, atol=0)


def test_an_exported_loss_runs_and_has_a_gradient():
    class Loss(torch.nn.Module):
        def forward(self, x, target):
            return hm.cross_entropy(x, target)

    x, target = tensors()[0], torch.tensor(TARGET)
    exported = torch.export.export(Loss(), (x.detach(), target)).module()
    torch.testing.assert_close(torch.autograd.grad(exported(x, target), x)[0], hm.cross_entropy_and_grad(x, target)[1])
    with pytest.raises(IndexError, match="is 5"):
        exported(x, torch.full_like(target, 5))


@pytest.mark.parametrize("weight_axis", [None, 0])
def test_per_sample_gradients(weight_axis):
    def loss(x, target, weight):
        return hm.cross_entropy(x, target, weight=weight, **EVERYTHING)

    weights = np.stack([WEIGHT, WEIGHT[::-1], WEIGHT**2] if weight_axis == 0 else [WEIGHT] * 3)
    expected = [hm.cross_entropy_and_grad(X[i], TARGET[i], weight=weights[i], **EVERYTHING)[1] for i in range(3)]
    inputs, axes = (X, TARGET, weights if weight_axis == 0 else WEIGHT), (0, 0, weight_axis)
    np.testing.assert_allclose(torch.vmap(torch.func.grad(loss), axes)(*map(torch.tensor, inputs)), expected, 1e-13)
    np.testing.assert_allclose(jax.vmap(jax.grad(loss), axes)(*map(jnp.asarray, inputs)), expected, 1e-13)


def test_hessians_agree_between_the_frameworks():
    def ours(x):
        return hm.cross_entropy(x, TARGET[0])

    x = torch.tensor(X[0])
    expected = torch.func.hessian(lambda x: functional.cross_entropy(x, torch.tensor(TARGET[0])))(x)
    for got in (torch.func.hessian(ours)(x), torch.func.jacrev(torch.func.grad(ours))(x), jax.hessian(ours)(X[0])):
        np.testing.assert_allclose(got, expected, atol=1e-14)


@pytest.mark.parametrize("bad", [5, -3, 2**31 - 1])
def test_under_jit_a_class_out_of_range_spoils_only_its_row(bad):
    x, target = jnp.asarray(X[1]), np.array([1, bad, 0, -100])

    def both(x, target):
        return hm.cross_entropy_and_grad(x, target, weight=WEIGHT, reduction="none")

    for loss, gradient in (jax.jit(both)(x, target), jax.jit(lambda x: both(x, target))(x)):
        assert np.isnan(loss).tolist() == np.isnan(gradient).all(-1).tolist() == [False, True, False, False]
    with pytest.raises(IndexError):
        jax.grad(hm.cross_entropy)(x, target)


@pytest.mark.parametrize("name", CALLS)
def test_a_device_with_no_kernels_gets_the_same_values_and_gradients(name, monkeypatch):
    def value_and_gradient():
        x, soft, weight = tensors()
        with torch.no_grad():
            x[0, 0, 1], x[0, 2, 0] = -np.inf, 0 if name == "soft" else np.nan
        value = CALLS[name](x, soft, weight, torch.tensor(TARGET))
        return value, torch.autograd.grad(value.sum(), x)[0]

    expected = value_and_gradient()
    hide_torchs_kernels(monkeypatch)
    torch.testing.assert_close(value_and_gradient(), expected)


def test_jaxs_formula_keeps_the_special_values(without_kernels):
    x = jnp.asarray([[0, 2, -np.inf], [np.nan, 0, 0], [0, 0, 0]], "float32")
    got = jax.jit(lambda index: hm.log_prob_and_entropy(x, index, temperature=2.0))(jnp.asarray([1, -100, 3]))
    np.testing.assert_allclose(got, [[-0.3132617, 0, np.nan], [0.5822031, 0, np.nan]], rtol=1e-6)


def test_the_gradient_of_a_slice_reaches_its_base_and_leaves_the_logits_alone():
    x = logits((2, 9, 301), "bfloat16")
    tensor, target = as_tensor(x.copy()).requires_grad_(), labels((2, 8, 301), 2)
    hm.cross_entropy(tensor[:, :-1], target).backward()
    assert_same_bits(as_numpy(tensor, "logits"), x)
    assert_same_bits(as_numpy(tensor.grad[:, :-1], "gradient"), hm.cross_entropy_and_grad(x[:, :-1], target)[1])
    assert not tensor.grad[:, -1].any()


@pytest.mark.parametrize("has_int64", [False, True])
@pytest.mark.parametrize(
    ("target", "ignore_index"),
    [
        (np.array([1, 99, 7]), 7),
        (np.array([1, 99, 255], "uint8"), 255),
        (np.array([1, 2**32 + 1, -1]), -1),
        (np.array([1, 2**32 - 100, 1], "uint32"), -100),
        (np.array([1, 2**64 - 100, 1], "uint64"), -100),
    ],
)
def test_under_jit_no_stray_index_becomes_the_ignored_one(target, ignore_index, has_int64):
    def losses(x, target=target):
        return hm.cross_entropy(x, target, reduction="none", ignore_index=ignore_index)

    expected = [np.log(7), np.nan, np.log(7) * (target[2] == 1)]
    with jax.enable_x64(has_int64):
        x = jnp.zeros((3, 7), "float32")
        np.testing.assert_allclose(jax.jit(losses)(x), expected, rtol=1e-6)
        if has_int64 or target.itemsize < 8:  # Or JAX itself cuts it short.
            np.testing.assert_allclose(jax.jit(losses)(x, target), expected, rtol=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_huge_unsigned_index_is_refused(convert):
    with pytest.raises(IndexError, match="7 classes"):
        hm.cross_entropy(convert(np.zeros((2, 7), "float32")), convert(np.array([1, 2**64 - 100], "uint64")))


def test_a_traced_option_is_named():
    with pytest.raises(TypeError, match="temperature is a traced array"):
        jax.jit(lambda temperature: hm.entropy(jnp.zeros(7), temperature=temperature))(2.0)
