import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import BACKWARD, FORMATS, FORWARD, LOOPS, assert_same_bits, assert_within_bound, inputs_for, logits

import halfmax as hm

inf, nan = np.inf, np.nan


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize(
    ("row", "softmax", "log_softmax", "logsumexp"),
    [
        ([-inf, 2, -inf], [0, 1, 0], [-inf, 0, -inf], 2),
        ([-inf, -inf], [nan] * 2, [nan] * 2, -inf),
        ([1, inf, inf], [nan] * 3, [nan] * 3, inf),
        ([-inf, inf], [nan] * 2, [nan] * 2, inf),
        ([inf, nan], [nan] * 2, [nan] * 2, nan),
        ([nan, -inf, -inf], [nan] * 3, [nan] * 3, nan),
        ([-inf, -nan, -inf], [nan] * 3, [nan] * 3, nan),
        ([-inf, -inf, nan], [nan] * 3, [nan] * 3, nan),
        (3.5, 1, 0, 3.5),
    ],
)
def test_the_table(dtype, row, softmax, log_softmax, logsumexp):
    for op, expected in zip(FORWARD, (softmax, log_softmax, logsumexp), strict=True):
        assert_array_equal(getattr(hm, op)(np.array(row, dtype)).astype(float), np.float64(expected), strict=True)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("dtype", FORMATS)
def test_a_rows_only_class_gets_exactly_one(dtype, loop):
    shape, axis = LOOPS[loop]
    for seed in range(5):
        x = logits(shape, dtype, 30, seed=seed)
        is_winner = np.arange(shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1)) == x.argmax(axis, keepdims=True)
        x[~is_winner] = -inf
        assert_array_equal(hm.softmax(x, axis).astype(float), is_winner)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("op", FORWARD)
def test_special_values_anywhere_in_any_loop_affect_only_their_row(op, dtype, loop):
    shape, axis = LOOPS[loop]
    clean, length = logits(shape, dtype), shape[axis]
    expected = np.moveaxis(np.expand_dims(*(getattr(hm, op)(clean, axis), axis if op == "logsumexp" else ())), axis, -1)
    places = [0, length // 2, length - 1, slice(None), slice(0, -1), slice(1, None)]
    for background in (None, -inf):
        for value in (nan, -nan, inf, -inf):
            for place in places:
                x = clean.copy()
                row = np.moveaxis(x, axis, -1)[..., 1, :]
                if background:
                    row[...] = background
                row[..., place] = value
                got = assert_within_bound(op, x, axis=axis)
                got = np.moveaxis(np.expand_dims(got, axis if op == "logsumexp" else ()), axis, -1)
                assert_same_bits(np.delete(got, 1, -2), np.delete(expected, 1, -2))
                if op == "softmax":
                    assert not (got[..., 1, :][row == -inf] > 0).any()


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("op", BACKWARD)
@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_a_gradient_that_is_not_finite_shows_in_its_row(op, loop, value):
    shape, axis = LOOPS[loop]
    y, dy = inputs_for(op, logits(shape, "float32"), axis)
    dy.flat[dy.size // 2] = value
    assert (~np.isfinite(assert_within_bound(op, y, dy, axis=axis))).sum() == shape[axis]


def test_log_softmax_backward_passes_the_gradient_of_an_impossible_class():
    assert_array_equal(hm.log_softmax_backward(np.float32([0, -inf]), np.float32([2, 3])), [-3, 3])
