"""The Triton kernels: on a GPU if there is one and otherwise in the interpreter, and compiled for real GPUs."""

import pytest
import torch
from divergences.pairs import JS, KL, assert_within_bounds, hard_pairs
from gpu.assembly import compiling_for
from gpu.interpreter import DEVICE
from gpu.stand_in import a_gpu, loop_shape, tensors_passing_for_cuda
from support import logits

import halfmax as hm
from halfmax.backends.gpu import launch, plan


@pytest.mark.parametrize(
    ("op", "dtype", "length", "axis", "loop"),
    [
        (KL, "bfloat16", 40, 1, "whole rows"),
        (JS, "float64", 8, 1, "whole rows"),
        (KL, "float32", 513, 1, "streamed rotated rows"),
        (JS, "float16", 12, 0, "whole columns"),
        (JS, "float32", 300, 0, "split columns"),
    ],
)
def test_hard_pairs_under_a_mask(op, dtype, length, axis, loop, monkeypatch):
    loops = []
    monkeypatch.setattr(launch, "make_plan", lambda *given: loops.append(plan.make_plan(*given)) or loops[-1])
    rows = slice(None, None, 3) if length > 500 else slice(None)  # The interpreter's time goes by the tile.
    p, q = ((each if axis else each.T).copy() for each in (side[rows] for side in hard_pairs(length, dtype)))
    options = {"weight": 0.1} if op == JS else {}
    with a_gpu():
        where = logits(p.shape, "float32", seed=5) > -5
        assert_within_bounds(op, p, q, device=DEVICE, axis=axis, where=where, temperature=0.7, **options)
    assert loop_shape(loops[2]) == loop


@pytest.mark.parametrize(("op", "target"), [(KL, "sm_90"), (JS, "gfx942")])
def test_a_vocabulary_compiles_with_wide_loads_and_no_spills(op, target, monkeypatch, pytestconfig):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(pytestconfig.rootpath / ".pytest_cache" / "triton"))
    monkeypatch.setattr(launch, "is_usable", lambda: True)
    monkeypatch.setattr(launch, "_compiled", {})
    p, q = (torch.empty(4096, 151936, dtype=torch.bfloat16, device="meta") for _ in range(2))
    with compiling_for(target) as kernels, tensors_passing_for_cuda():
        value = getattr(hm, op)(p, q.requires_grad_())
        torch.autograd.grad(value, q, torch.empty_like(value))
    assert [each.spilled_bytes for each in kernels] == [0] * 5
    assert all(128 in kernels[place].load_bits for place in (0, 2, 4)) and 128 in kernels[4].store_bits
