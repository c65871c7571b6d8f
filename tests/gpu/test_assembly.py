"""Every kernel compiles for NVIDIA and AMD GPUs, with wide sums, wide loads and no spills."""

import re

import pytest
import torch
from gpu import subjects
from gpu.assembly import TARGETS, compiling_for
from gpu.stand_in import tensors_passing_for_cuda

import halfmax as hm
from halfmax.backends.gpu import launch

HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
# AMD's "mix" instructions compute in float32.
NARROW_ARITHMETIC = re.compile(r"(v_(pk_)?)?(add|sub|mul|fma|mad|ex2|exp)[._](?!mix)(\w+[._])*b?f16")


def like(x, shape=None, dtype=None):
    return torch.empty(x.shape if shape is None else shape, dtype=dtype or x.dtype, device="meta")


def with_gradient(function):
    def call(x):
        result = function(x.requires_grad_())
        torch.autograd.grad(result, x, like(result))

    return call


def loss(**options):
    return lambda x: hm.cross_entropy_and_grad(x, like(x, x.shape[:1] + x.shape[2:], torch.int64), 1, **options)


# The call, its input, the kernels that it launches, and the bits of the loads and stores that do most of the work.
WHOLE, STREAMED, SPLIT = ["whole_rows"], ["streamed_rows"], ["summarize_parts", "finish_parts"]
CASES = {
    "short rows": (hm.softmax, HALF, (65536, 8), WHOLE, 128),
    "the longest row on chip": (hm.log_softmax, BRAIN, (4096, 32768), WHOLE, 128),
    "the longest wide row on chip": (hm.softmax, SINGLE, (4096, 32768), WHOLE, 128),
    "an odd width": (hm.softmax, BRAIN, (4096, 50257), STREAMED, 128),
    "an inner axis": (lambda x: hm.softmax_backward(x, like(x), 1), HALF, (8, 150, 16384), WHOLE, 64),
    "a few long rows": (lambda x: hm.log_softmax_backward(x, like(x)), HALF, (2, 2**32), SPLIT, 128),
    "gradient of softmax": (with_gradient(hm.softmax), HALF, (4096, 8192), WHOLE * 2, 128),
    "gradient of log_softmax": (with_gradient(lambda x: hm.log_softmax(x, 0)), BRAIN, (128, 65536), WHOLE * 2, 64),
    "gradient of logsumexp": (with_gradient(lambda x: hm.logsumexp(x, 1)), DOUBLE, (4096, 256), WHOLE * 2, 128),
    "a bias": (lambda x: hm.softmax(x, bias=like(x, (512,)), temperature=0.7), BRAIN, (4096, 512), WHOLE, 128),
    "weights": (lambda x: hm.logsumexp(x, 1, b=like(x)), SINGLE, (4096, 64), WHOLE, 128),
    "a mask and a blend": (
        lambda x: hm.softmax(x, where=like(x, (512,), torch.bool), out=like(x), alpha=2.0, beta=1.0),
        HALF,
        (4096, 512),
        WHOLE,
        128,
    ),
    "a loss at an odd width": (loss(), BRAIN, (4096, 50257), [*SPLIT, "finish_parts"], 128),
    "a loss with every option": (loss(label_smoothing=0.1, softcap=30.0), HALF, (4096, 128), WHOLE * 2, 128),
    "entropy on an inner axis": (lambda x: hm.entropy(x, 1), BRAIN, (8, 100, 16384), WHOLE, 64),
}


def compiled(target, call, *inputs):
    launch._compiled.clear()
    with compiling_for(target) as kernels, tensors_passing_for_cuda():
        call(*inputs)
    return kernels


def narrow_arithmetic(kernel):
    return [each for each in kernel.instructions if NARROW_ARITHMETIC.match(each)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES)
def test_the_assembly(case, target):
    call, dtype, shape, names, bits = CASES[case]
    kernels = compiled(target, call, torch.empty(shape, dtype=dtype, device="meta"))
    assert [each.name for each in kernels] == names
    for kernel in kernels:
        instructions = " ".join(kernel.instructions)
        assert kernel.spilled_bytes == 0
        assert not narrow_arithmetic(kernel)
        assert bool(re.search(r"(add|fma)\S*f64", instructions)) == (dtype == DOUBLE)
        assert "pointer_range" not in kernel.compiled.asm["ttir"], "AMD's compiler would use 32-bit offsets"
        if not kernel.is_amd:
            assert not re.search(r"\b(add|sub|mul)\.f(32|64)", instructions), "without .rn, ptxas may fuse them"
            assert all(each.startswith(("ex2", "rcp")) for each in kernel.instructions if ".ftz" in each)
            assert not re.search(r"cvt\.r[zmp]\.b?f16", instructions), "stores round to nearest"
            assert dtype in (HALF, BRAIN) or "ex2" not in instructions
    # A thread may also load and store a few numbers for each row, or the ends of a row.
    assert bits in kernels[0].load_bits and sum(each < bits for each in kernels[0].load_bits) <= 16
    assert max(kernels[-1].store_bits) == bits or case in ("weights", "entropy on an inner axis")


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_narrow_sum_would_show(target):
    y = torch.empty(128, 1500, dtype=HALF, device="meta")
    assert narrow_arithmetic(*compiled(target, subjects.narrow_sum, y, y))


def test_threads_of_short_rows_never_wait_for_each_other():
    """They would if Triton spread them over the tile's axes in another order than `loops.axes` expects."""
    (kernel,) = compiled("sm_90", hm.softmax, torch.empty(4096, 1024, dtype=HALF, device="meta"))
    assert not any(each.startswith("bar") for each in kernel.instructions)
    assert sum(each.startswith("shfl") for each in kernel.instructions) <= 20


def test_sizes_strides_and_scalars_are_not_compiled_in():
    def calls():
        for rows, length, temperature in [(4096, 1024, 0.5), (1, 1024, 0.7), (17, 520, 1e-9), (2**33, 1000, 2.0)]:
            hm.softmax(torch.empty(rows, length, dtype=HALF, device="meta"), temperature=temperature)

    (kernel,) = compiled("sm_90", calls)
    _, args, _ = kernel.compiled.src.signature.values()
    assert set(re.findall(r"'(\S+?)'", repr(args))) == {"*fp16", "i64"}
