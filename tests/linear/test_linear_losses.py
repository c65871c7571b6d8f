"""The output layer fused with its loss."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from frameworks.ways import two_devices
from hypothesis import given, settings
from hypothesis import strategies as st
from linear.gradients import WAYS, tensor
from support import assert_judged_right, assert_same_bits, labels, logits, run_python

import halfmax as hm
from halfmax.ops import linear_blocks
from halfmax.verify.arrays import as_numpy

CLASSES, SIZE = 301, 24
LAYER = ("hidden", "linear_weight", "linear_bias")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """About 40 rows for the kernels, and 6 for the formulas."""
    monkeypatch.setattr(linear_blocks, "BLOCK_BYTES", 70_000)


def layer(leading, dtype="float32", classes=CLASSES, size=SIZE, seed=0):
    """The targets, and the hidden states, weight and bias. Ignored rows hold NaN."""
    shapes = [(*leading, size), (classes, size), (classes,)]
    hidden, weight, bias = [logits(shape, dtype, 0.7, seed=seed + place) for place, shape in enumerate(shapes)]
    target = labels((*leading, classes), -1, seed).astype("int32")  # As in JAX, so that both use the same kernels.
    hidden[target == -100] = np.nan
    return target, hidden, weight, bias


def for_library(way, array):
    return tensor(array) if way.startswith("torch") and array is not None else array


def assert_cross_entropy_right(way, target, *arrays, weight=None, **options):
    shape = target.shape if options.get("reduction") == "none" else ()
    upstream = logits(shape, "float64" if arrays[0].dtype == "float64" else "float32", seed=7)
    loss = partial(hm.linear_cross_entropy, target=for_library(way, target), weight=for_library(way, weight), **options)
    value, *gradients = WAYS[way](lambda h, w, b=None: loss(h, w, linear_bias=b), upstream, *arrays)
    options |= {"linear_bias": arrays[2] if len(arrays) > 2 else None, "weight": weight}
    assert_judged_right(value, "linear_cross_entropy", *arrays[:2], target, **options)
    for by, gradient, array in zip(LAYER, gradients, arrays, strict=False):
        assert gradient.dtype == array.dtype
        assert_judged_right(gradient, "linear_cross_entropy_grad", *arrays[:2], target, by, upstream, **options)


@pytest.mark.parametrize(("way", "reduction"), [*[(way, "mean") for way in WAYS], ("torch", "none"), ("jax", "none")])
def test_cross_entropy_and_its_gradients_are_within_the_bound(way, reduction):
    assert_cross_entropy_right(way, *layer((3, 41), "bfloat16"), reduction=reduction)


@pytest.mark.parametrize(
    ("way", "reduction"), [("torch", "mean"), ("torch", "sum"), ("jax", "mean"), ("torch on another device", "sum")]
)
def test_every_option_at_once(way, reduction):
    weight = np.abs(logits(CLASSES, "float32"))
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "reduction": reduction}
    assert_cross_entropy_right(way, *layer((99,)), weight=weight, **options)


@settings(max_examples=15)
@given(
    leading=st.lists(st.integers(1, 12), max_size=2),
    classes=st.integers(100, 900),
    size=st.integers(1, 300),
    reduction=st.sampled_from(["sum", "none"]),
    seed=st.integers(0, 99),
)
def test_any_shape(leading, classes, size, reduction, seed):
    assert_cross_entropy_right("torch", *layer(leading, "float32", classes, size, seed), reduction=reduction)


@pytest.mark.parametrize("way", ["torch", "torch.compile", "jax"])
def test_log_prob_and_entropy_and_their_gradients_are_within_the_bound(way):
    index, *arrays = layer((3, 41))
    upstream, options, own_index = logits((2, 3, 41), "float32"), {"temperature": 0.7}, for_library(way, index)

    def both(hidden, weight, bias):
        results = hm.linear_log_prob_and_entropy(hidden, weight, own_index, linear_bias=bias, **options)
        return (torch if way.startswith("torch") else jnp).stack(results)

    values, *gradients = WAYS[way](both, upstream, *arrays)
    inputs, options = (*arrays[:2], index), options | {"linear_bias": arrays[2]}
    assert_judged_right(values[0], "linear_log_prob", *inputs, **options)
    assert_judged_right(values[1], "linear_entropy", *inputs, **options)
    for by, gradient in zip(LAYER, gradients, strict=True):
        assert_judged_right(gradient, "linear_log_prob_and_entropy_backward", *inputs, *upstream, by, **options)


def test_threads_may_share_a_long_row_while_its_gradient_overwrites_it(threads, monkeypatch):
    monkeypatch.setattr(linear_blocks, "BLOCK_BYTES", 1 << 20)
    threads(2)
    assert_cross_entropy_right("torch", *layer((3,), classes=150_001, size=2)[:3], reduction="sum")


def test_numpy_arrays_in_any_layout_and_alone_give_the_same_bits():
    index, hidden, weight, _ = layer((3, 41))
    log_prob = hm.linear_log_prob(hidden, weight, index)
    assert_judged_right(log_prob, "linear_log_prob", hidden, weight, index)
    assert_same_bits(
        hm.linear_log_prob(hidden[::-1, :-1], np.asfortranarray(weight), index[::-1, :-1]), log_prob[::-1, :-1]
    )
    assert hm.linear_log_prob(hidden[2, 5], weight, index[2, 5]) == log_prob[2, 5] != 0


@pytest.mark.parametrize("way", ["torch", "jax", "torch.func on another device"])
def test_the_weights_gradient_is_summed_in_float32(way, monkeypatch):
    """In bfloat16, a sum of blocks stops growing long before 512."""
    monkeypatch.setattr(linear_blocks, "BLOCK_BYTES", 3000)
    target, dtype = for_library(way, np.zeros(1024, "int32")), logits(1, "bfloat16").dtype
    loss = partial(hm.linear_cross_entropy, target=target, reduction="sum")
    gradient = WAYS[way](loss, np.float32(1), np.ones((1024, 1), dtype), np.zeros((2, 1), dtype))[2]
    assert gradient.tolist() == [[-512], [512]]


def test_autocast_gives_float32_gradients():
    target, *arrays = layer((50,))
    with torch.autocast("cpu", torch.bfloat16):
        assert_cross_entropy_right("torch", target, *arrays)
        assert_cross_entropy_right("torch on another device", target, *arrays)


def test_ignored_rows_are_never_multiplied_and_a_sum_takes_three_products(monkeypatch):
    products, product = [], linear_blocks.product

    def counted(rows, x, weight, *others):
        if x.numel() > 1:  # Not the scaling by the upstream gradient.
            products.append(x.numel() * weight.numel() // ({*x.shape} & {*weight.shape}).pop())
        return product(rows, x, weight, *others)

    monkeypatch.setattr(linear_blocks, "product", counted)
    target, hidden, weight, _ = map(tensor, layer((130,)))
    target[::2] = -100
    once = int((target >= 0).sum()) * CLASSES * SIZE
    for hidden_trains, weight_trains, expected in [(True, True, 3), (True, False, 2), (False, False, 1)]:
        products.clear()
        loss = hm.linear_cross_entropy(
            hidden.requires_grad_(hidden_trains), weight.requires_grad_(weight_trains), target
        )
        if hidden_trains:
            loss.backward()
        assert sum(products) == expected * once


@pytest.mark.parametrize(("way", "rows"), [("torch", 0), ("torch", 90), ("jax", 90)])
def test_no_counted_rows_give_zero_gradients(way, rows):
    _, *arrays, _ = layer((rows,))
    loss = partial(hm.linear_cross_entropy, target=for_library(way, np.full(rows, -100, "int32")))
    value, *gradients = WAYS[way](loss, np.float32(1), *arrays)
    assert np.isnan(value)
    assert [each.shape for each in gradients] == [each.shape for each in arrays]
    assert not any(each.any() for each in gradients)


def test_a_loss_can_be_scaled_in_place_and_its_graph_used_twice():
    target, hidden, weight, _ = map(tensor, layer((50,)))
    loss = hm.linear_cross_entropy(hidden, weight.requires_grad_(), target)
    (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
    loss /= 4
    assert torch.equal(torch.autograd.grad(loss, weight)[0] * 4, first)


def test_huge_class_weights_do_not_change_a_mean():
    target, hidden, weight, _ = layer((50,))
    weighted = hm.linear_cross_entropy(hidden, weight, target, weight=np.full(CLASSES, 1e38, "float32"))
    assert weighted == pytest.approx(hm.linear_cross_entropy(hidden, weight, target), rel=1e-6)


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_vmap_gives_each_example_its_own_loss_and_gradient(library):
    vmap, grad, convert = (
        (torch.vmap, torch.func.grad, tensor) if library == "torch" else (jax.vmap, jax.grad, jnp.asarray)
    )
    target, hidden, weight, _ = layer((3, 41))
    inputs = [convert(each) for each in (hidden, weight, target)]
    losses = as_numpy(vmap(hm.linear_cross_entropy, (0, None, 0))(*inputs), "losses")
    gradients = as_numpy(vmap(grad(hm.linear_cross_entropy, 1), (0, None, 0))(*inputs), "gradients")
    for place in range(3):
        own = hidden[place], weight, target[place]
        assert_judged_right(losses[place], "linear_cross_entropy", *own)
        assert_judged_right(gradients[place], "linear_cross_entropy_grad", *own, "linear_weight")
    summed = grad(lambda weight: vmap(hm.linear_cross_entropy, (0, None, 0))(inputs[0], weight, inputs[2]).sum())
    np.testing.assert_allclose(summed(inputs[1]), gradients.sum(0), atol=1e-6)


@pytest.mark.parametrize("mode", ["shard_map", "explicit"])
def test_rows_may_be_sharded_over_jax_devices(mode):
    target, hidden, weight, _ = layer((200,))
    loss, specs = partial(hm.linear_cross_entropy, reduction="sum"), (jax.P("devices"), jax.P(), jax.P("devices"))
    with jax.set_mesh(two_devices(jax.sharding.AxisType.Explicit)):
        total = jax.shard_map(lambda *each: jax.lax.psum(loss(*each), "devices"), in_specs=specs, out_specs=jax.P())
        inputs = map(jax.device_put, (hidden, weight, target), specs)
        gradients = jax.jit(jax.grad(total if mode == "shard_map" else loss, (0, 1)))(*inputs)
    for by, gradient in zip(LAYER, gradients, strict=False):
        assert_judged_right(gradient, "linear_cross_entropy_grad", hidden, weight, target, by, reduction="sum")


def test_second_derivatives_and_the_class_weights_gradient_match_pytorchs():
    target, hidden, weight, _ = map(tensor, layer((15,)))
    inputs = [each.requires_grad_() for each in (hidden.nan_to_num(), weight, torch.linspace(1, 2, CLASSES))]

    def plain(hidden, linear_weight, target, weight):
        return -(weight[target] * (target >= 0) * (hidden @ linear_weight.T).log_softmax(1)[range(15), target]).sum()

    def derivatives(function):
        first = torch.autograd.grad(function(*inputs[:2], target, weight=inputs[2]), inputs, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), inputs)

    ours = derivatives(partial(hm.linear_cross_entropy, reduction="sum"))
    torch.testing.assert_close(ours, derivatives(plain), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("convert", [np.asarray, tensor, jnp.asarray])
def test_bad_input_is_refused(convert):
    target, hidden, weight, bias = map(convert, layer((5,)))
    with pytest.raises(IndexError, match="is 301, but there are 301 classes"):
        hm.linear_cross_entropy(hidden, weight, target * 0 + CLASSES)
    with pytest.raises(ValueError, match=r"linear_weight has shape \(24, 301\)"):
        hm.linear_cross_entropy(hidden, weight.T, target)
    with pytest.raises(ValueError, match=r"linear_bias has shape \(300,\)"):
        hm.linear_log_prob(hidden, weight, target, linear_bias=bias[1:])
    with pytest.raises(ValueError, match=r"index has shape \(4,\)"):
        hm.linear_log_prob(hidden, weight, target[1:])
    with pytest.raises(ValueError, match=r"weight has shape \(300,\)"):
        hm.linear_cross_entropy(hidden, weight, target, weight=bias[1:])
    with pytest.raises(TypeError, match=r"target holds .*float32 data"):
        hm.linear_cross_entropy(hidden, weight, hidden[:, 0])


def test_the_bound_rejects_logits_that_were_rounded_to_16_bits():
    index, hidden, weight, _ = layer((50,), "bfloat16")
    narrow = hm.reference.log_prob(hm.reference.linear(hidden, weight, dtype="bfloat16"), index, dtype="float32")
    assert hm.reference.violations(narrow, "linear_log_prob", hidden, weight, index).any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_holds_one_block_and_nothing_for_a_frozen_weight():
    source = """
        import torch
        import halfmax as hm

        def mebibytes(field):
            return int(open("/proc/self/status").read().partition(field)[2].split()[0]) // 1024

        def growth(rows, classes, size, weight_trains):
            hidden = torch.ones(rows, size, dtype=torch.bfloat16, requires_grad=True)
            weight = torch.ones(classes, size, dtype=torch.bfloat16, requires_grad=weight_trains)
            open("/proc/self/clear_refs", "w").write("5")  # Forgets the peak so far.
            before = mebibytes("VmRSS:")
            hm.linear_cross_entropy(hidden, weight, torch.zeros(rows, dtype=torch.int32)).backward()
            return mebibytes("VmHWM:") - before

        growth(4, 65536, 8, True)
        print(growth(2048, 65536, 8, True), growth(4, 65536, 512, False), growth(4, 65536, 512, True))
    """
    many_rows, frozen, trained = map(int, run_python(source).split())
    assert many_rows < 200  # The float32 logits would take 512 MiB.
    assert frozen < 32  # The weight takes 64 MiB,
    assert 128 < trained < 128 + 64 + 32  # and its gradient's float32 sum 128.
