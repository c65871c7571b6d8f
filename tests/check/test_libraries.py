"""Real libraries, and whole kernels written in PyTorch that share nothing with the catalogue."""

import math
from functools import partial

import jax
import pytest
import scipy.special
import torch
from torch.nn.functional import pad

import halfmax as hm

LOG2E = math.log2(math.e)


def causes(kernel, *arguments, **options):
    return [each.cause for each in hm.check(kernel, *arguments, **options).findings]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_pytorch_softmax_and_backward_ops_are_sound(dtype):
    max_width = None if dtype == "float16" else 1100  # Only a float16 sum could overflow on the longest row.
    assert not causes(
        partial(torch.softmax, dim=-1), "softmax", dtype, array="torch", device="cpu", max_width=max_width
    )
    for op in ("softmax_backward", "log_softmax_backward"):
        function = getattr(torch, f"_{op}_data")
        kernel = lambda y, dy, f=function: f(dy, y, -1, y.dtype)  # noqa: E731
        assert not causes(kernel, op, dtype, array="torch", max_width=1100)


@pytest.mark.parametrize(
    ("kernel", "op", "array"),
    [
        (partial(scipy.special.softmax, axis=-1), "softmax", "numpy"),
        (jax.jit(jax.nn.softmax), "softmax", "jax"),
        (partial(torch.log_softmax, dim=-1), "log_softmax", "torch"),
    ],
)
def test_live_float16_sums_are_caught(kernel, op, array):
    assert causes(kernel, op, "float16", array=array, widths=[2, 70000]) == ["narrow-accumulator"]


def test_scipy_without_an_axis_mixes_rows():
    (finding,) = hm.check(scipy.special.softmax, dtype="float32", max_width=64).findings
    assert "last axis" in finding.evidence


def test_jax_keeps_float64():
    assert not causes(jax.jit(jax.nn.softmax), "softmax", "float64", array="jax", device="cpu", widths=[4])


def minus_logsumexp(x):
    return (x.float() - x.float().logsumexp(-1, keepdim=True)).exp().to(x.dtype)


def prescaled_reciprocal(x):
    scaled = x.float() * LOG2E
    exps = (scaled - scaled.amax(-1, keepdim=True)).exp2()
    return (exps * exps.sum(-1, keepdim=True).reciprocal()).to(x.dtype)


def block_logaddexp(x):
    total = torch.full((len(x),), -math.inf)
    for block in x.float().split(50, -1):
        total = torch.logaddexp(total, block.logsumexp(-1))
    return total.to(x.dtype)


def distributed_backward(y, dy):
    products = y.float() * dy.float()
    return (products - y.float() * products.cumsum(-1)[:, -1:]).to(y.dtype)


def power_of_two_padding(x):
    width = x.shape[1]
    return pad(x, (0, 2 ** math.ceil(math.log2(width)) - width)).softmax(-1)[:, :width]


def clamped(x):
    exps = x.float().clamp(-80, 70).exp()
    return (exps / exps.sum(-1, keepdim=True)).to(x.dtype)


def masked_bits(x):
    return (x.float().log_softmax(-1).view(torch.int32) & -65536).view(torch.float32)


def squared_up_exp(x):
    exps = (1 + (x.double() - x.amax(-1, keepdim=True)) / 256).clamp(min=0) ** 256
    return (exps / exps.sum(-1, keepdim=True)).to(x.dtype)


def half_running_total(y, dy):
    total = torch.zeros(len(y), 1, dtype=torch.float16)
    for block in dy.float().split(160, -1):
        total = (total + block.sum(-1, keepdim=True)).half()
    return (dy.float() - y.float().exp() * total).to(y.dtype)


def uninitialised_tail(x):
    out, stored = torch.empty(x.shape, dtype=x.dtype), x.shape[1] // 10 * 10
    out[:, :stored] = x.softmax(-1)[:, :stored]
    return out


def stored_exps_not_rescaled(x):
    peaks = x.float().cummax(-1).values.nan_to_num(math.nan, neginf=-1e30)
    return ((x - peaks).exp() / (x - peaks[:, -1:]).exp().sum(-1, keepdim=True)).to(x.dtype)


def warm(x):
    return (x.float() / 1.05).softmax(-1).to(x.dtype)


@pytest.mark.parametrize(
    ("kernel", "op", "dtype", "expected"),
    [
        (minus_logsumexp, "softmax", "float32", []),
        (minus_logsumexp, "softmax", "float16", []),
        (prescaled_reciprocal, "softmax", "float32", []),
        (block_logaddexp, "logsumexp", "float32", []),
        (distributed_backward, "softmax_backward", "bfloat16", []),
        (power_of_two_padding, "softmax", "float16", ["padding-in-sum"]),
        (clamped, "softmax", "bfloat16", ["no-max-shift"]),
        (masked_bits, "log_softmax", "bfloat16", ["truncating-store"]),
        (squared_up_exp, "softmax", "float16", ["inexact-exp"]),
        (half_running_total, "log_softmax_backward", "float32", ["narrow-accumulator"]),
        (uninitialised_tail, "softmax", "float16", ["dropped-tail"]),
        (stored_exps_not_rescaled, "softmax", "float32", ["missed-rescale"]),
        (warm, "softmax", "float16", ["wrong-values"]),
        (
            lambda x: x.as_strided(x.shape, (x.shape[1], 1)).softmax(-1),
            "softmax",
            "float16",
            ["ignores-strides"],
        ),
        (lambda x: x.copy_(x.contiguous().softmax(-1)), "softmax", "float16", ["modifies-input", "raises"]),
    ],
)
def test_kernels_written_in_pytorch(kernel, op, dtype, expected):
    assert causes(kernel, op, dtype, array="torch", max_width=1100) == expected
