import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LOOPS, OPS, assert_same_bits, assert_within_bound, inputs_for, logits

import halfmax as hm

# JAX arrays have one layout, and are never written.
pytestmark = pytest.mark.libraries("numpy", "torch")


@st.composite
def views(draw, shape):
    """A float32 array of this shape, with its axes in any order and any steps."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    margins = [draw(st.integers(0, 1)) for _ in shape]
    base = logits([shape[axis] * abs(steps[axis]) + margins[axis] for axis in order], "float32")
    stepped = base.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    return stepped[tuple(slice(size) for size in shape)]


@pytest.mark.parametrize("op", ["softmax", "logsumexp"])
@settings(max_examples=300)
@given(data=st.data(), shape=st.lists(st.sampled_from([1, 2, 5, 19, 40]), min_size=1, max_size=4))
@pytest.mark.libraries("numpy")
def test_any_strides_and_axes(op, data, shape):
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1))))
    if np.prod(shape) > 40_000:
        shape[0] = shape[1] = 3
    options = {"out": data.draw(views(shape))} if op == "softmax" and data.draw(st.booleans()) else {}
    assert_within_bound(op, data.draw(views(shape)), axis=axes, **options)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_gradient_in_another_layout(axis):
    y, dy = inputs_for("softmax_backward", logits((45, 70), "float32"), axis)
    assert_same_bits(hm.softmax_backward(y, np.asfortranarray(dy), axis), hm.softmax_backward(y, dy, axis))
    for broadcast in (dy[:1], dy[:, :1], dy[0, 0]):
        assert_within_bound("softmax_backward", y, np.broadcast_to(broadcast, y.shape), axis=axis)


def test_out_may_be_the_input_shifted_or_transposed():
    base = logits((300, 300), "float32")
    assert_within_bound("softmax", base[:-1], out=base[1:])
    assert_within_bound("softmax", base, out=base.T)


def test_a_broadcast_input():
    for axis in (0, 1):
        got = assert_within_bound("softmax", np.broadcast_to(logits(70, "float32"), (9, 70)), axis=axis)
        assert got.flags.c_contiguous


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_results_keep_the_memory_order(order):
    x = logits((6, 7, 50), "float32").transpose(order)
    assert hm.softmax(x).strides == x.strides
    assert hm.logsumexp(x, 1).strides == np.max(x, 1).strides


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.libraries("numpy")
def test_byte_swapped_unaligned_and_read_only(dtype):
    x = logits((5, 301), dtype)
    swapped = np.dtype(dtype).newbyteorder()
    unaligned = np.frombuffer(b"." + x.tobytes(), dtype, offset=1).reshape(x.shape)
    assert not unaligned.flags.aligned and not unaligned.flags.writeable
    assert_same_bits(hm.softmax(unaligned), hm.softmax(x))
    assert_same_bits(hm.softmax(x.astype(swapped)), hm.softmax(x))
    assert_same_bits(hm.softmax(x, out=np.empty(x.shape, swapped)).astype(dtype), hm.softmax(x))


@pytest.mark.libraries("numpy")
def test_memory_mapped_files(tmp_path):
    x = logits((5, 301), "float16")
    np.save(tmp_path / "x.npy", x)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", x.dtype, x.shape)
    assert hm.softmax(np.load(tmp_path / "x.npy", mmap_mode="r"), out=out) is out
    assert_same_bits(np.load(tmp_path / "y.npy"), hm.softmax(x))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("op", [op for op in OPS if op != "logsumexp"])
def test_out_may_be_any_input_and_others_stay_unwritten(op, loop):
    shape, axis = LOOPS[loop]
    inputs = inputs_for(op, logits(shape, "float32"), axis)
    expected = getattr(hm, op)(*inputs, axis)
    for position in range(len(inputs)):
        copies = [each.copy() for each in inputs]
        assert_same_bits(getattr(hm, op)(*copies, axis, out=copies.pop(position)[...]), expected)
        for untouched in copies:
            assert_same_bits(untouched, inputs[1 - position])


@pytest.mark.parametrize(
    "overlapping",
    [
        lambda base: (base[:-1], base[1:]),
        lambda base: (base[1:], base[:-1]),
        lambda base: (base[:, :-1], base[:, 1:]),
        lambda base: (base, base[::-1]),
        lambda base: (base, base.T),
        lambda base: (base.view("float16")[:, :200], base),
        lambda base: (np.broadcast_to(base[0], base.shape), base),
    ],
)
@pytest.mark.libraries("numpy")
def test_out_may_partly_overlap_the_input(overlapping):
    x, out = overlapping(logits((200, 400), "float16").view("float32"))
    assert_within_bound("softmax", x, out=out)


@pytest.mark.libraries("numpy")
def test_out_may_overlap_the_mask():
    out = np.ones((40, 64), "float16")
    where = out.view(bool)[::-1, :64]
    where[...] = np.arange(64) % 3 > 0
    assert_within_bound("softmax", logits(out.shape, "float16"), where=where.copy(), out=out.copy())
    expected = hm.softmax(logits(out.shape, "float16"), where=where.copy())
    assert_same_bits(hm.softmax(logits(out.shape, "float16"), where=where, out=out), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: hm.softmax(x, out=x),
        lambda x, out: hm.softmax(x.transpose(2, 0, 1), 2, out=out.transpose(2, 0, 1)),
        lambda x, out: hm.softmax(x[:, :-1], out=out[:, :-1]),
        lambda x, out: hm.softmax(x, (1, 2), where=np.ones((8, 1, 1000), bool), out=out),
        lambda x, out: hm.logsumexp(x[:, :-1]),
    ],
)
@pytest.mark.libraries("numpy")
def test_nothing_is_copied(call):
    x, out = np.zeros((2, 8, 200, 1000), "float16")
    call(x, out)
    tracemalloc.start()
    try:
        call(x, out)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 100
    finally:
        tracemalloc.stop()
