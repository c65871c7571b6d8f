"""The interpreter follows a GPU where it matters, and the assembly is read rightly."""

import pytest
import torch
import triton
import triton.language as tl
from gpu.assembly import TARGETS, compiling_for
from gpu.interpreter import DEVICE, gpu_or_interpreter


@triton.jit
def square_less_one(source, target, count, block: tl.constexpr):
    for start in range(0, count, block):
        at = start + tl.arange(0, block)
        x = tl.load(source + at, at < count)
        tl.store(target + at, tl.fma(x, x, tl.full(x.shape, -1, x.dtype)), at < count)


@pytest.mark.parametrize(
    ("x", "source", "target", "expected"),
    [
        (1 + 2**-20, torch.float32, torch.float32, 2**-19 + 2**-40),
        (1 + 2**-50, torch.float64, torch.float64, 2**-49 + 2**-100),
        (2 - 2**-12, torch.float32, torch.bfloat16, 3),
    ],
)
def test_fused_products_and_narrow_stores_round_once_to_nearest(x, source, target, expected):
    result = torch.empty(5, dtype=target, device=DEVICE)
    with gpu_or_interpreter():
        square_less_one[(1,)](torch.full((5,), x, dtype=source, device=DEVICE), result, 5, 4)
    assert result.tolist() == [expected] * 5


@pytest.mark.parametrize("target", TARGETS)
def test_the_width_of_loads_and_stores_is_read(target):
    x = torch.empty(4096, device="meta")
    with compiling_for(target) as kernels:
        square_less_one[(1,)](x, x, 4096, 512, num_warps=2)
        square_less_one[(1,)](x, x, 4095, 512, num_warps=2)
    assert [(max(each.load_bits), max(each.store_bits)) for each in kernels] == [(128, 128), (32, 32)]
    assert kernels[0].spilled_bytes == 0 < kernels[0].registers
