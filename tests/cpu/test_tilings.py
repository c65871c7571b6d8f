"""The tilings' optimisations: stores past a row's end, overlapped tiles, paired lanes, integer maxima and gathers."""

import itertools

import numpy as np
import pytest
from support import (
    LOOPS,
    assert_loss_within_bounds,
    assert_same_bits,
    assert_within_bound,
    beside_a_guard_page,
    inputs_for,
    logits,
    slow,
)

import halfmax as hm
from halfmax.core.formats import widen


@pytest.mark.parametrize("length", range(1, 32))
def test_a_short_rows_last_quad_harms_no_neighbour(length):
    for rows, side in zip((7, 8, 9, 12, 37, 600), itertools.cycle(("start", "end"))):
        x = beside_a_guard_page(logits((rows, length), "float32", 10), side)
        x[rows // 2, 0] = np.nan
        expected = assert_within_bound("softmax", x)
        assert_same_bits(hm.softmax(x, out=x), expected)

        x, where = logits((rows, length), "float16"), logits((rows, length), "float32", seed=1) > -1
        x, where, out = (beside_a_guard_page(each, side) for each in (x, where, x))
        assert_within_bound("softmax", x, where=where, out=out, alpha=2, beta=3)


@pytest.mark.parametrize("length", [5, 8, 11])
def test_the_gaps_between_short_rows_stay_unwritten(length):
    x, wider = logits((75, length), "float32"), np.full((75, length + 1), 7, "float32")
    assert_within_bound("softmax", x, out=wider[:, :-1])
    assert (wider[:, -1] == 7).all()


@pytest.mark.parametrize("shape", [(203, 301), (9, 9001), (11, 21, 83), (7, 1031, 25)])
@pytest.mark.parametrize("op", ["softmax", "softmax_backward", "log_softmax_backward"])
def test_a_tile_that_is_finished_late_keeps_its_own_scale(op, shape, threads):
    """Neighbouring tiles differ in their offset, and in whether their sums must be taken again, scaled down."""
    threads(1)
    inputs = inputs_for(op, logits(shape, "float32"), 1)
    for row in np.random.default_rng(0).choice(shape[0], 4, replace=False):
        inputs[-1][row] = inputs[-1][row] + 5000 if op == "softmax" else inputs[-1][row] * 1e30
    expected = assert_within_bound(op, *inputs, axis=1)
    one_by_one = [getattr(hm, op)(*(each[[row]] for each in inputs), 1) for row in range(shape[0])]
    assert_same_bits(np.concatenate(one_by_one), expected)
    assert_same_bits(getattr(hm, op)(*inputs, 1, out=inputs[-1]), expected)


@pytest.mark.parametrize("shape", [(2, 301), (2, 11), (1, 21, 83)])
def test_a_row_that_is_summed_again_leaves_its_neighbours_subnormals_alone(shape):
    y, dy = np.zeros(shape, "float32"), np.full(shape, 1e-38, "float32")
    dy[:, :8] = 2e-38
    expected = hm.log_softmax_backward(y, dy, 1)
    dy.flat[-1] = np.nan
    assert hm.log_softmax_backward(y, dy, 1).flat[0] == expected.flat[0] != 0


@pytest.mark.parametrize("loop", LOOPS)
def test_a_block_takes_its_scale_from_weights_beside_huge_logits(loop):
    """x + log(b) rounds to x here, so only a second pass can find the largest term."""
    shape, axis = LOOPS[loop]
    b = (2.0 ** np.random.default_rng(0).uniform(-120, 120, shape) * np.sign(logits(shape, "float32"))).astype("f4")
    largest = np.take_along_axis(b, np.abs(b).argmax(axis, keepdims=True), axis)
    b = np.where(b == largest, b, b / 1024 / shape[axis])
    for x in (1e9, -3e38):
        magnitude, sign = hm.logsumexp(np.full(shape, x, "float32"), axis, b=b, return_sign=True)
        np.testing.assert_array_equal(sign, np.sign(largest).squeeze(axis))
        np.testing.assert_allclose(magnitude, x + np.log(np.abs(largest.astype("f8"))).squeeze(axis), rtol=2**-23)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_result_that_is_not_packed_is_blended(axis):
    x, out = logits((83, 301), "float32"), logits((301, 83), "float32", seed=1).T
    assert_within_bound("softmax", x, axis=axis, out=out, beta=3)


@pytest.mark.parametrize("shape", [(203, 301), (11, 21, 83)])
def test_a_tile_that_is_finished_late_is_blended_once_with_its_own_mask(shape, threads):
    threads(1)
    x, where = logits(shape, "float16"), logits(shape, "float32", seed=1) > -1
    assert_within_bound("softmax", x, axis=1, where=where, out=logits(shape, "float16", seed=2), alpha=2, beta=3)


@pytest.mark.parametrize("shape", [(1031, 4096), (2, 7, 4093), (2, 512, 1024)])
def test_the_widest_tiles_have_the_bits_of_narrow_ones(shape):
    x = logits(shape, "float32", 10)
    for op in ("softmax", "softmax_backward"):
        inputs = (x,) if op == "softmax" else (hm.softmax(x, -2), x)
        got = getattr(hm, op)(*inputs, -2)
        for columns in (slice(40), slice(-40, None)):
            narrow = assert_within_bound(op, *(each[..., columns].copy() for each in inputs), axis=-2)
            assert_same_bits(got[..., columns], narrow)


@pytest.mark.parametrize("axis", [0, 1])
def test_other_operands_follow_the_pairs_of_bfloat16(axis):
    y, _ = inputs_for("softmax_backward", logits((83, 301), "bfloat16"), axis)
    dy, where = logits(y.shape, "float16", seed=1), logits(y.shape, "float32", seed=2) > -1
    assert_within_bound("softmax_backward", y, dy, axis=axis, where=where, dtype="float32")


def test_paired_columns_have_the_bits_of_single_ones():
    x = logits((21, 83), "bfloat16", 10)
    expected = assert_within_bound("softmax", x, axis=0)
    for start in (1, 40, 75):
        assert_same_bits(hm.softmax(x[:, start:], 0), expected[:, start:])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("peak", "others"), [(900, 5), (900, -2000), (-900, -2000), (-0.0, -2000), (0, -np.inf)])
def test_a_16_bit_maximum_is_found_wherever_it_lies(dtype, peak, others):
    x = np.where(np.eye(301), peak, others).astype(dtype)
    np.testing.assert_array_equal(widen(hm.softmax(x)), np.eye(301))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_other_element_is_read_up_to_the_last_and_no_further(dtype):
    for length in (65, 66, 80, 81, 127, 256, 259):
        spaced = beside_a_guard_page(logits((3, 2 * length - 1), dtype), "end")[:, ::2]
        assert_same_bits(assert_within_bound("softmax", spaced), hm.softmax(np.asfortranarray(spaced)))


@pytest.mark.parametrize(
    ("dtype", "axis", "length"), [("float16", 1, 70), slow("float64", 1, 70), ("float32", 0, 70), ("float32", 1, 9001)]
)
def test_transposed_gradients_and_masks_change_no_bit(dtype, axis, length):
    for rows, side in zip((3, 16, 37, 70), itertools.cycle(("start", "end"))):
        y, dy = inputs_for("softmax_backward", logits((rows, length), dtype), axis)
        crossed = beside_a_guard_page(dy.T, side).T
        got = assert_within_bound("softmax_backward", y, crossed, axis=axis)
        assert_same_bits(got, hm.softmax_backward(y, dy, axis))
        if dtype == "float32":
            x, where = logits(y.shape, dtype, 300), dy > -1
            crossed = beside_a_guard_page(where.T, side).T
            got = assert_within_bound("softmax", x, axis=axis, where=crossed)
            assert_same_bits(got, hm.softmax(x, axis, where=where))


def test_a_transposed_soft_target_of_long_rows_changes_no_bit():
    x = logits((37, 9001), "bfloat16")
    soft = hm.reference.softmax(logits(x.shape, "float32", seed=1), compute="float32").copy(order="C")
    got = assert_loss_within_bounds(x, np.asfortranarray(soft), reduction="none")
    expected = hm.cross_entropy_and_grad(x, soft, reduction="none")
    assert_same_bits(got[0], expected[0])
    assert_same_bits(got[1], expected[1])
