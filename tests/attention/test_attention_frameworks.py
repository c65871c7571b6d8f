"""Attention on tensors and JAX arrays, with its gradients, by the kernel and by the blocks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from attention.calls import KERNELS, operands, random_call
from frameworks.ways import WAYS
from support import assert_judged_right, assert_same_bits, hide_torchs_kernels, logits, stored
from torch.utils._python_dispatch import TorchDispatchMode

import halfmax as hm
from halfmax.core.scalars import Scalars
from halfmax.frontends.torch import fused_attention
from halfmax.ops import attention_blocks
from halfmax.verify.arrays import as_numpy, as_tensor

NAMES = ("query", "key", "value")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention_blocks, "MAX_SCORES", 0)
    monkeypatch.setattr(attention_blocks, "MIN_QUERIES", 16)


def by_torch(inputs, options, dy, wanted):
    """The result and the wanted gradients, as NumPy arrays."""
    given = dict(zip(NAMES, inputs, strict=True)) | options
    given |= {name: as_tensor(np.array(each)) for name, each in given.items() if isinstance(each, np.ndarray)}
    leaves = [given[name].requires_grad_() for name in wanted]
    y = hm.attention(**given)
    return [as_numpy(each.detach(), "result") for each in (y, *torch.autograd.grad(y, leaves, as_tensor(dy)))]


def by_jax(inputs, options, dy, wanted):
    given = dict(zip(NAMES, map(jnp.asarray, inputs), strict=True)) | options

    @jax.jit
    def with_gradients(*leaves):
        y, pull_back = jax.vjp(lambda *x: hm.attention(**given | dict(zip(wanted, x, strict=True))), *leaves)
        return y, *pull_back(jnp.asarray(dy))

    return [np.asarray(each) for each in with_gradients(*[given[name] for name in wanted])]


def assert_right_with_gradients(how, inputs, options, wanted=NAMES):
    dy = logits(hm.attention(*inputs, **options).shape, inputs[0].dtype, 1.0, 0.3, seed=9)
    y, *gradients = results = how(inputs, options, dy, wanted)
    assert {each.dtype for each in results} == {dy.dtype}
    assert_judged_right(y, "attention", *inputs, **options)
    for name, gradient in zip(wanted, gradients, strict=True):
        assert_judged_right(gradient, "attention_gradient", *inputs, dy, by=name, **options)
    return results


def some_inputs(seed, options):
    names = [*NAMES, "bias"] if "bias" in options else NAMES
    return [name for place, name in enumerate(names) if (seed * 7 % 15 + 1) >> place & 1] or NAMES


@pytest.mark.parametrize("dtype", [*KERNELS, "float64"])
def test_torch(dtype, small_blocks):
    for seed in range(15 if dtype == "float64" else 60):
        inputs, options = random_call(seed, dtype, 90)
        assert_right_with_gradients(by_torch, inputs, options, some_inputs(seed, options))


def test_torch_on_a_device_without_kernels(monkeypatch, small_blocks):
    hide_torchs_kernels(monkeypatch)
    for seed in range(60):
        inputs, options = random_call(seed, "bfloat16", 90)
        assert_right_with_gradients(by_torch, inputs, options, some_inputs(seed, options))


@pytest.mark.parametrize("has_kernels", [True, False])
def test_jax(has_kernels, small_blocks, request):
    if not has_kernels:
        request.getfixturevalue("without_kernels")
    inputs, bias = operands("bfloat16", queries=50, keys=60, batch=(2,)), logits((4, 50, 60), "bfloat16", seed=4)
    options = {"causal": True, "window": 30, "softcap": 5.0, "scale": 0.3, "where": np.arange(60) % 7 > 0, "bias": bias}
    assert_right_with_gradients(by_jax, inputs, options, (*NAMES, "bias"))


@pytest.mark.parametrize("dtype", KERNELS)
def test_the_fused_backward_pass_serves_the_usual_calls(dtype, monkeypatch):
    monkeypatch.setattr(attention_blocks, "gradients", None)
    where = np.arange(70) < np.array([0, 50]).reshape(2, 1, 1, 1)
    query, key, value = operands(dtype, queries=70, keys=70, batch=(2,))
    for options in ({}, {"causal": True}, {"causal": True, "where": where}, {"bias": logits((4, 1, 70), dtype)}):
        assert_right_with_gradients(by_torch, (query, key, value), options)
    assert_right_with_gradients(by_torch, (query, key[0], value[0]), {})


@pytest.mark.parametrize("has_kernels", [True, False])
def test_what_is_hidden_reaches_no_gradient(has_kernels, monkeypatch):
    if not has_kernels:
        hide_torchs_kernels(monkeypatch)
    query, key, value = operands("float32", queries=6, keys=9)
    where = (np.arange(9) != 4) & (np.arange(6) != 2)[:, None]
    query[:, 2] = key[:, 4] = value[:, 4] = np.nan
    y, dquery, dkey, dvalue = results = assert_right_with_gradients(by_torch, (query, key, value), {"where": where})
    assert all(np.isfinite(each).all() for each in results)
    assert not (y[:, 2].any() or dquery[:, 2].any() or dkey[:, 4].any() or dvalue[:, 4].any())


def test_a_fully_masked_query_has_zero_gradients():
    zeros, where = np.zeros((2, 1), np.float32), np.array([[True, True], [False, False]])
    results = by_torch((zeros, zeros, np.float32([[1], [3]])), {"where": where}, zeros + 1, NAMES)
    assert [each.ravel().tolist() for each in results] == [[2, 0], [0, 0], [0, 0], [0.5, 0.5]]


def test_a_row_that_is_masked_by_the_lowest_number_has_the_gradient_of_a_mean():
    zeros, bias = np.zeros((4, 1), np.float32), np.float32([np.finfo(np.float32).min])
    assert by_torch((zeros, zeros, zeros), {"bias": bias}, zeros + 1, ["value"])[1].ravel().tolist() == [1] * 4


def test_the_reference_gradient_is_the_derivative():
    inputs = dict(zip(NAMES, operands("float64", queries=3, keys=5, sizes=(4, 2), batch=(2,)), strict=True))
    inputs["bias"], options = logits((4, 1, 5), "float64"), {"causal": True, "softcap": 1.5, "compute": "float64"}
    dy = logits((2, 4, 3, 2), "float64")
    for name, x in inputs.items():
        change = logits(x.shape, "float64", 1e-6, seed=3)
        ends = [hm.reference.attention(**inputs | {name: x + sign * change}, **options) for sign in (1, -1)]
        gradient = hm.reference.attention_gradient(**inputs, dy=dy, by=name, **options)
        assert (gradient * change).sum() == pytest.approx(((ends[0] - ends[1]) * dy).sum() / 2, rel=1e-6)


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_differentiating(way):
    """The ways take rows, and map them with `vmap`. Here a row is one query, and all rows share the keys."""
    query, key, value = (each[0] for each in operands("float32", (1, 1), 3, 5, (4, 4)))
    where, dy = np.arange(5) < np.array([[5], [0], [3]]), logits((3, 4), "float32")
    value[4, 0], where[:, 4] = np.nan, False

    def attend(query, key, value, where):
        return hm.attention(query[..., None, None, :], key, value, where=where[..., None, None, :])[..., 0, 0, :]

    gradient = WAYS[way](attend, dy, query, key, value, where)
    assert_judged_right(gradient, "attention_gradient", query, key, value, dy, by="query", where=where)


def test_vmap_gives_each_call_its_own_gradient_of_a_shared_input():
    query, key, value = map(torch.from_numpy, operands("float32", keys=7, batch=(3,)))
    shared = key[0], torch.from_numpy(logits((4, 1, 7), "float32"))
    gradient = torch.func.grad(lambda k, b, q, v: hm.attention(q, k, v, bias=b).square().sum(), (0, 1))
    each_alone = [torch.stack(each) for each in zip(*map(partial(gradient, *shared), query, value), strict=True)]
    torch.testing.assert_close(list(torch.vmap(partial(gradient, *shared))(query, value)), each_alone)


def test_second_derivatives():
    inputs = [torch.from_numpy(each).requires_grad_() for each in operands("float64", (2, 1), 3, 3, (2, 2))]
    assert torch.autograd.gradgradcheck(partial(hm.attention, causal=True), inputs, fast_mode=True)


def test_compiled_calls_give_the_same_bits_at_any_length():
    attend = partial(hm.attention, causal=True, window=100, scale=0.2)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for keys in (150, 301):
        inputs = operands("bfloat16", keys=keys)
        assert_same_bits(as_numpy(compiled(*map(as_tensor, inputs)), "y"), attend(*inputs))
    assert_same_bits(np.asarray(attend(*map(jnp.asarray, inputs))), attend(*inputs))


def test_autocast_rounds_nothing():
    with torch.autocast("cpu", torch.bfloat16):
        for options in ({}, {"softcap": 4.0}):
            assert_right_with_gradients(by_torch, operands("float32", keys=20), options)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.size = max(self.size, result.untyped_storage().nbytes() if torch.is_tensor(result) else 0)
        return result


def test_the_blocks_need_memory_linear_in_the_length(monkeypatch, small_blocks):
    length = 512
    inputs = operands("float32", (1, 1), length, length, (4, 4))
    options = {"causal": True, "bias": np.zeros(length, np.float32)}
    modes = []

    def watched(*arguments, blocks=attention_blocks._Call.over_blocks):
        with LargestTensor() as mode:
            modes.append(mode)
            return blocks(*arguments)

    monkeypatch.setattr(attention_blocks._Call, "over_blocks", watched)
    by_torch(inputs, options, inputs[0], (*NAMES, "bias"))
    assert 0 < max(mode.size for mode in modes) <= 16 * length * 8

    gradient = jax.jit(jax.grad(lambda *x: hm.attention(*x, **options).sum(), (0, 1, 2)))
    assert gradient.lower(*inputs).compile().memory_analysis().temp_size_in_bytes < length * length * 2


def test_the_vendors_kernel_is_given_only_what_it_can_express(monkeypatch):
    """PyTorch's CPU kernel stands in for a GPU's."""
    monkeypatch.setattr(fused_attention, "has_fused_kernel", lambda *_: True)

    def is_served(inputs, where=None, bias=None, causal=False, window=None, scale=None, softcap=None):
        tensors = [None if each is None else torch.from_numpy(each) for each in (*inputs, where, bias)]
        scalars = Scalars(softcap=softcap or 0.0, scale=scale or 1.0)
        y = fused_attention.by_vendor(tensors, scalars, (causal, window or 0, scale is None))
        if y is not None:
            options = {"where": where, "bias": bias, "causal": causal, "window": window, "scale": scale}
            np.testing.assert_allclose(y.numpy(), hm.attention(*inputs, **options), atol=1e-5)
        return y is not None

    prompt, step, chunk = (operands("float32", queries=count, keys=9, batch=(2,)) for count in (9, 1, 4))
    where, bias = np.arange(9) < np.arange(4)[:, None], stored(np.arange(9), "float32")
    assert is_served(prompt, causal=True) and is_served(step, causal=True, window=9, scale=0.5)
    assert is_served(chunk, where=where, bias=bias)
    assert not (is_served(chunk, causal=True) or is_served(prompt, causal=True, window=8))
    assert not (is_served(prompt, softcap=2.0) or is_served(chunk, where=where.T))
    chunk[2][:, :, 8] = np.nan
    assert not is_served(chunk, where=where)
