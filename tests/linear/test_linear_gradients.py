"""`linear` in PyTorch and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from linear.gradients import WAYS, tensor
from support import assert_judged_right, assert_same_bits, logits

import halfmax as hm
from halfmax.backends.cpu.linear.layout import MAX_FEW_ROWS
from halfmax.verify.arrays import as_numpy

MANY = MAX_FEW_ROWS + 1


def operands(leading, dtype="bfloat16", columns=37, depth=45):
    """dy, x, the weight and the bias."""
    shapes = [(*leading, columns), (*leading, depth), (columns, depth), (columns,)]
    return [logits(shape, dtype, 1.0, 0.5, seed) for seed, shape in enumerate(shapes)]


def assert_all_right(results, dy, x, weight, bias):
    y, dx, dweight, dbias = results
    flat_dy, flat_x = dy.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
    assert {each.dtype for each in results} == {x.dtype}
    assert_judged_right(y, "linear", x, weight, bias)
    assert_judged_right(dx, "linear", dy, weight.T)
    assert_judged_right(dweight, "linear", flat_dy.T, flat_x.T)
    assert_judged_right(dbias, "linear", np.ones(len(flat_dy)), flat_dy.T)


@pytest.mark.parametrize(("way", "leading"), [*[(way, (3, 401)) for way in WAYS], ("torch", ()), ("jax", ())])
def test_gradients_are_within_the_bound(way, leading):
    arrays = operands(leading)
    assert_all_right(WAYS[way](hm.linear, *arrays), *arrays)


def test_no_rows_give_zero_gradients():
    _, dx, dweight, dbias = WAYS["torch"](hm.linear, *operands((0,)))
    assert (dx.shape, dweight.shape, dbias.shape) == ((0, 45), (37, 45), (37,))
    assert not (dweight.any() or dbias.any())


def test_a_weight_shared_under_jax_vmap_gets_one_sum():
    """Rounding each example's gradient first would miss the bound, and take the memory of a weight for each."""
    arrays = operands((3, 401))
    layer = jax.vmap(jax.vmap(hm.linear, (0, None, None)), (0, None, None))
    assert_all_right(WAYS["jax"](layer, *arrays), *arrays)


@pytest.mark.parametrize("library", ["torch", "jax"])
@pytest.mark.parametrize("batched", [(0, 0, None, None), (None, None, 0, 0)])
def test_vmap_gives_each_example_its_own_gradients(library, batched):
    vmap, vjp, convert = (
        (torch.vmap, torch.func.vjp, tensor) if library == "torch" else (jax.vmap, jax.vjp, jnp.asarray)
    )
    plain = operands((2, 3))
    arrays = [
        each if axis is None else np.stack([each, -np.flip(each)]) for each, axis in zip(plain, batched, strict=True)
    ]

    def both(dy, *inputs):
        y, pull_back = vjp(hm.linear, *inputs)
        return y, *pull_back(dy)

    results = [as_numpy(each, "a result") for each in vmap(both, batched)(*map(convert, arrays))]
    for place in range(2):
        own = [each if axis is None else each[place] for each, axis in zip(arrays, batched, strict=True)]
        assert_all_right([each[place] for each in results], *own)


def test_higher_derivatives_and_forward_mode():
    inputs = [tensor(each).requires_grad_() for each in operands((MANY,), "float64", MANY, 2)[1:3]]
    assert torch.autograd.gradcheck(hm.linear, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(hm.linear, inputs, fast_mode=True)


def test_jax_forward_mode():
    _, x, weight, bias = map(jnp.asarray, operands((3,), "float32"))
    jacobians = [jax.jacfwd(each, (0, 1, 2))(x, weight, bias) for each in (hm.linear, lambda x, w, b: x @ w.T + b)]
    for ours, expected in zip(*jacobians, strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_frozen_weight_does_not_keep_x():
    _, x, weight, _ = map(tensor, operands((3,)))
    y = hm.linear(x.requires_grad_(), weight)
    assert [each.data_ptr() for each in y.grad_fn.saved_tensors] == [weight.data_ptr()]
    assert_judged_right(
        as_numpy(torch.autograd.grad(y, x, y)[0], "dx"), "linear", as_numpy(y, "y"), as_numpy(weight.T, "w")
    )


@pytest.mark.parametrize("way", ["torch", "torch on another device"])
def test_autocast_changes_nothing(way):
    arrays = operands((20,), "float32")
    with torch.autocast("cpu", torch.bfloat16):
        y = WAYS[way](hm.linear, *arrays[:3])[0]
    assert_same_bits(y, WAYS[way](hm.linear, *arrays[:3])[0])


def test_a_cpu_with_matrix_instructions_uses_pytorchs_product_for_many_rows(monkeypatch):
    monkeypatch.setattr("halfmax.frontends.torch.matrices.formats_with_matrix_instructions", lambda: ("bfloat16",))
    _, x, weight, bias = (tensor(each).requires_grad_() for each in operands((40,), columns=128, depth=128))
    assert "Addmm" in hm.linear(x, weight, bias).grad_fn.name()
    assert "Addmm" not in hm.linear(x[:4], weight, bias).grad_fn.name()
    with pytest.raises(ValueError, match="bias has shape"):
        hm.linear(x, weight, bias[:1])
