"""Each target that this machine runs is forced and checked; every target is compiled."""

import itertools
import os
import sys

import numpy as np
import pytest
from support import (
    FORMATS,
    LOOPS,
    OPS,
    assert_loss_within_bounds,
    assert_same_bits,
    assert_scores_within_bounds,
    assert_within_bound,
    beside_a_guard_page,
    inputs_for,
    labels,
    logits,
    run_python,
    slow,
    stored,
)

import halfmax as hm
from halfmax.backends.cpu.jit.machine_code import assembly
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.plan import choose_variant, recipe_of
from halfmax.backends.cpu.targets import TARGETS
from halfmax.core.declaration import OPS as DECLARED
from halfmax.core.declaration import Request
from halfmax.core.formats import format_of, widen

# Every op with every format, and each loop with each of either.
MIXES = [(op, dtype, list(LOOPS)[(i + j) % 5]) for i, op in enumerate(OPS) for j, dtype in enumerate(FORMATS)]


@pytest.mark.parametrize(("op", "dtype", "loop"), MIXES)
def test_bounds_and_special_values(target, op, dtype, loop):
    shape, axis = LOOPS[loop]
    for offset, spread in [(0, 3), (0, 40), (-100, 0.1), (222, 20), (1800, 300)]:
        x = logits(shape, dtype, spread, offset)
        x.flat[[1, x.size // 2, -1]] = [-np.inf, np.nan, np.inf if offset else 0]
        assert_within_bound(op, *inputs_for(op, x, axis), axis=axis)
    if op in ("softmax", "log_softmax"):
        assert_within_bound(op, logits(shape, dtype, 10, 100), axis=axis, temperature=0.37)


@pytest.mark.parametrize(("op", "dtype", "loop"), MIXES)
def test_nothing_outside_the_arrays_is_touched(target, op, dtype, loop):
    """A stray access crashes the test."""
    shape, axis = LOOPS[loop]
    for extra in range(17):
        inputs = inputs_for(op, logits((*shape[:-1], shape[-1] - 8 + extra), dtype), axis)
        expected = getattr(hm, op)(*inputs, axis)
        for side in ("start", "end"):
            out = {} if op == "logsumexp" else {"out": beside_a_guard_page(np.zeros_like(expected), side)}
            guarded = [beside_a_guard_page(each, side) for each in inputs]
            assert_same_bits(getattr(hm, op)(*guarded, axis, **out), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_masks_and_blends_stay_inside_their_arrays(target, axis):
    for width in range(41, 58):
        x, where = logits((5, width), "float16"), logits((5, width), "float32", seed=1) > -1
        for side in ("start", "end"):
            x, where, out = (beside_a_guard_page(each, side) for each in (x, where, x))
            assert_within_bound("softmax", x, axis=axis, where=where, out=out, alpha=2, beta=3)


@pytest.mark.parametrize(
    ("loop", "dtype"), [("long rows", "bfloat16"), ("short rows", "float16"), ("columns", "float64")]
)
def test_losses_keep_their_bounds_inside_their_arrays(target, loop, dtype):
    shape, axis = LOOPS[loop]
    for extra, side in itertools.product(range(0, 17, 3), ("start", "end")):
        x = logits((*shape[:-1], shape[-1] + extra), dtype, 10)
        x, index = beside_a_guard_page(x, side), beside_a_guard_page(labels(x.shape, axis), side)
        if loop == "long rows":
            assert_scores_within_bounds(x, index, axis=axis, softcap=20.0)
        else:
            weight = beside_a_guard_page(np.linspace(0, 2, x.shape[axis], dtype=np.result_type(dtype, "f4")), side)
            assert_loss_within_bounds(x, index, axis=axis, weight=weight, label_smoothing=0.1 * (loop == "columns"))


def test_thin_inner_axes_have_the_bits_of_wide_ones(target):
    for length in (129, 1024, 1100, 20_001):
        x = logits((length, 40), "float32", 10, 215)
        expected = hm.softmax(x, 0)
        for columns, side in itertools.product((2, 3, 7), ("start", "end")):
            thin = beside_a_guard_page(x[:, :columns], side)
            assert_same_bits(hm.softmax(thin, 0, out=thin), expected[:, :columns])


@pytest.mark.parametrize(("op", "dtype", "length"), [("softmax", "float16", 21), ("softmax_backward", "float32", 150)])
def test_short_inner_axes_have_the_bits_of_wide_ones(target, op, dtype, length):
    inputs = inputs_for(op, logits((67, length, 40), dtype, 10), 1)
    where = logits((67, length, 1), "float32", seed=5) > -3
    expected = assert_within_bound(op, *inputs, axis=1, where=where)
    for inner, side in zip((2, 3, 5, 7, 8, 9, 11, 17, 20, 23), itertools.cycle(("start", "end"))):
        short = [beside_a_guard_page(each[..., :inner], side) for each in inputs]
        assert_same_bits(getattr(hm, op)(*short, 1, where=where, out=short[-1]), expected[..., :inner])
        spaced = [each[..., : 2 * inner : 2] for each in inputs]
        assert_same_bits(getattr(hm, op)(*spaced, 1, where=where), expected[..., : 2 * inner : 2])


def test_a_row_of_one_gives_exactly_one(target):
    assert (hm.softmax(logits((100_000, 1), "float32", 30)) == 1).all()


def test_a_nan_of_any_payload_stays_a_nan_in_bfloat16(target):
    nans = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], "uint32").view("float32")
    x = logits((3, 301), "bfloat16")
    gradient = hm.cross_entropy_and_grad(x, [0, 1, 2], reduction="none", grad_scale=nans)[1]
    x[:, 7] = np.array([0x7FFF, 0xFFFF, 0x7F81], "uint16").view("bfloat16")
    assert np.isnan(widen(gradient)).all() and np.isnan(widen(hm.softmax(x))).all()


def test_the_guard_pages_do_catch_a_stray_read():
    source = """
        import subprocess, sys
        stray = "import ctypes, numpy; from support import beside_a_guard_page as guarded;" \\
            "x = guarded(numpy.ones(3), 'end'); ctypes.string_at(x.ctypes.data, x.nbytes + 1)"
        print(subprocess.run([sys.executable, "-c", stray]).returncode)
    """
    assert run_python(source, PYTHONPATH=os.pathsep.join(sys.path)) in ("-11", "-10")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_every_code_loads_exactly(target, dtype, wide):
    codes = np.arange(65536, dtype="uint16").view(dtype)
    np.testing.assert_array_equal(hm.logsumexp(codes, (), dtype=wide), stored(widen(codes), wide))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_every_code_and_every_rounding_boundary_stores_exactly(target, dtype, wide):
    codes = widen(np.arange(65536, dtype="uint16").view(dtype))
    numbers = codes[np.isfinite(codes)]
    halfway = stored(numbers + np.copysign(format_of(dtype).ulp(numbers), numbers) / 2, wide)
    nans = np.array([-1, np.iinfo(f"i{halfway.itemsize}").max], f"i{halfway.itemsize}").view(wide)
    with np.errstate(all="ignore"):
        x = np.concatenate(
            [stored(codes, wide), halfway, *(np.nextafter(halfway, to) for to in (-np.inf, np.inf)), nans]
        )
    got, expected = widen(hm.logsumexp(x, (), dtype=dtype)), widen(stored(x, dtype))
    # From float64, what is subnormal in float32 may be flushed.
    is_delivered = ~(np.abs(widen(x)) < 2.0**-126) | (wide == "float32")
    np.testing.assert_array_equal(got[is_delivered], expected[is_delivered])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_code_passes_through_a_full_result(target, dtype):
    """With y = -inf and a finite sum, the gradient is dy itself."""
    codes = np.arange(65536, dtype="uint16").view(dtype)[:, None]
    got = widen(assert_within_bound("log_softmax_backward", np.full_like(codes, -np.inf), codes))
    is_normal = np.isfinite(widen(codes)) & (np.abs(widen(codes)) >= 2.0**-126)
    np.testing.assert_array_equal(got[is_normal], widen(codes)[is_normal])


def _assembly(target, name, dtype, loop):
    op, (shape, axis) = DECLARED[name], LOOPS[loop]
    x, result = np.empty(shape, dtype), op.outputs[0]
    arrays = {each.name: x for each in op.inputs if not each.optional}
    arrays[result.name] = x.take([0], axis) if result.per == "row" else x
    layouts = {name: (each.shape, each.strides, each.dtype) for name, each in arrays.items()}
    variant, _ = choose_variant(TARGETS[target], Request(op, (axis,), (result.name,), dtype), layouts)
    return assembly(recipe_of(variant))


@pytest.mark.parametrize(
    ("name", "conversion"),
    [
        ("avx512-bf16", "vcvtph2ps"),
        slow("avx512", "vcvtph2ps"),
        slow("avx2", "vcvtph2ps"),
        ("neon", "fcvtl"),
        slow("baseline", ""),
    ],
)
def test_every_target_compiles_with_no_call_to_a_runtime_helper(name, conversion):
    for op, dtype, loop in MIXES[:: 4 if name == "neon" else 20] + (MIXES[1:4] if name == "neon" else []):
        code = _assembly(name, op, dtype, loop)
        assert not any(helper in code for helper in ("__extend", "__trunc", "__gnu_", "fmaf", "numba_"))
        assert dtype != "float16" or conversion in code
    assert "sched_yield" in assembly(Recipe("halfmax.backends.cpu.runtime.native.build", TARGETS[name]))


def test_an_unknown_target_is_refused():
    source = """
        import halfmax
        try:
            halfmax.softmax([1.0])
        except ValueError as error:
            print(error)
    """
    assert "HALFMAX_TARGET is 'sparc'; this machine runs:" in run_python(source, HALFMAX_TARGET="sparc")


def test_a_bias_that_cancels_is_rounded_once(target):
    x, temperature = logits((19, 301), "float32", 1000), 0.003
    bias = (logits(x.shape, "float64", seed=1) - x.astype(float) / temperature).astype("float32")
    bias[:, 5], x[:, 6] = -np.inf, -np.inf
    assert_within_bound("softmax", x, bias=bias, temperature=temperature)
