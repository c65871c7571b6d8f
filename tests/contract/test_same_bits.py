import numpy as np
import pytest
from support import OPS, assert_same_bits, inputs_for, logits

import halfmax as hm


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1, 130_001), 1), ((3, 600_001), 1), ((700, 301), 1), ((30_001, 9), 1), ((9001, 50), 0), ((21, 9001), 0)],
)
@pytest.mark.libraries("numpy", "torch")
def test_the_thread_count_changes_nothing(op, dtype, shape, axis, threads):
    inputs = inputs_for(op, logits(shape, dtype, 10, 215), axis)
    threads(1)
    expected = getattr(hm, op)(*inputs, axis)
    for count in (2, 3, 7):
        threads(count)
        assert_same_bits(getattr(hm, op)(*inputs, axis), expected)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("length", [7, 33, 81, 301, 9001])
def test_other_rows_and_alignment_change_nothing(op, length):
    inputs = inputs_for(op, logits((37, length), "float32", 10))
    expected = getattr(hm, op)(*inputs, 1)
    for rows in (slice(5, 6), slice(1, 20), slice(None, None, -3)):
        assert_same_bits(getattr(hm, op)(*(each[rows] for each in inputs), 1), expected[rows])


@pytest.mark.parametrize("op", OPS)
def test_the_number_of_columns_changes_nothing(op):
    inputs = inputs_for(op, logits((1100, 37), "float32", 10), 0)
    expected = getattr(hm, op)(*inputs, 0)
    for columns in (2, 3, 8, 9):
        assert_same_bits(getattr(hm, op)(*(each[:, :columns].copy() for each in inputs), 0), expected[..., :columns])


@pytest.mark.parametrize("length", [7, 100, 700, 9001])
@pytest.mark.libraries("numpy", "torch")
def test_all_layouts_of_a_strided_axis_agree(length):
    x = logits((length, 37), "float32", 10)
    expected = hm.softmax(x, 0)
    every_other = np.repeat(x.T, 2, axis=1)[:, ::2]
    assert_same_bits(hm.softmax(every_other, 1).T, expected)
    assert_same_bits(hm.softmax(x[:, 3]), expected[:, 3])
    assert_same_bits(hm.softmax(x[:, 3:5], 0), expected[:, 3:5])
