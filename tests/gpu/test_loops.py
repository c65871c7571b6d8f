"""Every op in every loop shape, and the same bits whichever of them takes a row."""

import math

import numpy as np
import pytest
from gpu.calls import CALLS
from support import FORMATS, assert_same_bits, assert_within_bound, stored

import halfmax as hm
from halfmax.backends.gpu import tuning

pytestmark = pytest.mark.usefixtures("arrays_on_gpu")

# With the small table, a row of 4504 is three tiles in two parts, and so is a column of 150.
LOOPS = {
    "whole rows": ((5, 200), 1),
    "streamed rows": ((2, 4504), 1),
    "split rows": ((2, 4504), 1),
    "streamed rotated rows": ((2, 4503), 1),
    "split rotated rows": ((2, 4501), 1),
    "whole columns": ((2, 40, 12), 1),
    "streamed columns": ((150, 70), 0),
    "split columns": ((150, 12), 0),
}
MIXES = [(call, loop, FORMATS[(i + j) % 4]) for i, call in enumerate(CALLS) for j, loop in enumerate(LOOPS)]


@pytest.fixture
def schedule(limits, monkeypatch):
    """Sets the small table, and gives a function that chooses between streaming and splitting."""
    monkeypatch.setattr(tuning, "_per_thread", lambda cost: 16)

    def choose(loop):
        monkeypatch.setattr(tuning, "is_streamed", lambda *_: loop.startswith("streamed"))
        limits(on_chip=4096, part=4096, columns_on_chip=128, column_part=128)

    return choose


def hard_logits(shape, axis, dtype):
    """Rising rows, so that every tile raises the maximum, at offsets that need different shifts. Some start masked."""
    rng, rows, length = np.random.default_rng(0), np.delete(shape, axis), shape[axis]
    offsets, rises = (np.resize(each, (*rows, 1)) for each in ([-100, 410, 0, 1800], [1, 60, 9]))
    x = offsets + rises * np.linspace(0, 1, length) + rng.normal(0, 1, (*rows, length))
    x.reshape(-1, length)[1::3, : length // 2] = -np.inf
    return stored(np.moveaxis(x, -1, axis), dtype).copy(order="C")


def as_it_is(array):
    return array


def shifted(start, gap):
    """Lays an array out from an element after an aligned address, with a gap after each of its last axes."""

    def lay_out(array):
        padded = (*array.shape[:-1], array.shape[-1] + gap)
        memory = np.ones(math.prod(padded) + 64, array.dtype)
        first = -memory.ctypes.data % 16 // array.itemsize + start
        view = memory[first : first + math.prod(padded)].reshape(padded)[..., : array.shape[-1]]
        view[...] = array
        return view

    return lay_out


@pytest.mark.parametrize(("call", "loop", "dtype"), MIXES)
def test_every_op_keeps_its_bound_in_every_loop(call, loop, dtype, schedule, loops_run):
    schedule(loop)
    shape, axis = LOOPS[loop]
    CALLS[call](hard_logits(shape, axis, dtype), axis, as_it_is)
    assert loops_run[0] == loop


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        ("softmax", "float32"),
        ("log_softmax_gradient", "float64"),
        ("entropy", "float16"),
        ("cross_entropy", "bfloat16"),
    ],
)
def test_alignment_and_schedule_change_no_bit_of_a_long_row(call, dtype, few_programs, schedule, loops_run):
    x, results, loops = hard_logits((8, 4504), 1, dtype), [], []
    # Gaps of 1 start the eight rows at every place in a vector.
    for loop, start, gap in [("split", 0, 0), ("streamed", 0, 1), ("split", 0, 3), ("streamed", 1, 0)]:
        schedule(loop)
        loops_run.clear()
        results.append(CALLS[call](x, 1, shifted(start, gap)))
        loops.append(loops_run[0])
    assert loops == ["split rows", "streamed rotated rows", "split rotated rows", "streamed rows"]
    for expected, *others in zip(*results, strict=True):
        for other in others:
            assert_same_bits(other, expected)


def telltale(shape, dtype):
    """y and dy, whose log-softmax backward starts with sum(dy). That cancels, so it shows every rounding on its way."""
    rng = np.random.default_rng(0)
    half = rng.normal(size=(shape[0], shape[1] // 2 - 1)) * 2.0 ** rng.integers(-30, 30, shape[1] // 2 - 1)
    dy = np.pad(rng.permuted(np.hstack([half, -half]), axis=1), [(0, 0), (2, 0)])
    return np.zeros(shape, dtype), stored(dy, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rotation_changes_no_rounding_of_a_sum(dtype, few_programs, schedule, loops_run):
    schedule("split")
    inputs = telltale((8, 4504), dtype)
    aligned, rotated = (hm.log_softmax_backward(*map(shifted(0, gap), inputs)) for gap in (0, 1))
    assert loops_run == ["split rows", "split rotated rows"] and aligned[:, 0].any()
    assert_same_bits(rotated, aligned)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_order_of_lanes_changes_no_rounding_of_a_sum(dtype, schedule):
    """So the order in which Triton adds them cannot."""
    y, dy = telltale((4, 1024), dtype)
    lanes = dy.reshape(4, -1, 64, 16 // dy.itemsize)  # With 16 elements a thread, there are 64.
    shuffled = lanes[:, :, [0, *np.random.default_rng(1).permutation(range(1, 64))]].reshape(dy.shape)
    expected = hm.log_softmax_backward(y, dy)[:, 0]
    assert expected.any()
    assert_same_bits(hm.log_softmax_backward(y, shuffled)[:, 0], expected)


@pytest.mark.parametrize(("shape", "axis"), [((9, 1000), 1), ((40, 12), 0), ((150, 12), 0)])
def test_alignment_and_schedule_change_no_bit_of_other_rows(shape, axis, schedule):
    x = hard_logits(shape, axis, "float32")
    schedule("split")
    (expected,) = CALLS["log_softmax"](x, axis, shifted(0, 0))
    schedule("streamed")
    for start, gap in [(0, 1), (1, 0)]:
        assert_same_bits(CALLS["log_softmax"](x, axis, shifted(start, gap))[0], expected)


@pytest.mark.parametrize("length", [513, 1025, 2047, 2049, 4097, 4099])
def test_the_ends_of_rotated_rows_next_to_the_ends_of_tiles(length, few_programs, schedule, loops_run):
    schedule("split")
    x = stored(np.random.default_rng(0).normal(0, 0.1, (8, length)), "float16")
    assert_within_bound("softmax", x, dtype="float32")
    assert loops_run == ["split rotated rows"]


def test_a_result_out_of_step_with_its_rotated_input(few_programs, schedule, loops_run):
    schedule("split")
    x = hard_logits((3, 3, 1001), 2, "bfloat16")[:, :-1]
    assert_within_bound("softmax_backward", np.exp(x / 1e4) / 1001, x.clip(0), dtype="float32")
    assert_within_bound("softmax", x)
    assert loops_run == ["split rotated rows"] * 2


@pytest.mark.parametrize("call", ["masked and blended", "smoothed and capped"])
def test_tiles_run_on_across_short_inner_axes(call, loops_run):
    CALLS[call](hard_logits((90, 5, 3), 1, "float32"), 1, as_it_is)
    assert set(loops_run) == {"whole columns"}


@pytest.mark.parametrize(("shape", "axis"), [((1, 40_000), 1), ((1300, 3), 0)])
def test_more_parts_than_one_program_takes(shape, axis, limits, loops_run):
    limits(part=2048, column_part=64, many_parts_from=1000)
    ramp = 4321 + np.linspace(0, 2, math.prod(shape)).reshape(shape)
    assert_within_bound("logsumexp", stored(ramp - 4330, "float32"), axis=axis)
    assert loops_run[0].startswith("split")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_maximum_that_rises_in_each_of_many_tiles_costs_nothing(dtype, limits, loops_run):
    limits(per_thread=4, min_threads=64, on_chip=256)
    assert_within_bound("softmax", stored(np.linspace(0, 1, 16384), dtype))
    assert loops_run == ["streamed rows"]
