"""Inputs that other libraries get wrong, with the right values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import OPS, stored

import halfmax as hm


def test_the_winner_keeps_its_log_probability():
    assert_allclose(hm.log_softmax(np.float32([25, 0, 0]))[0], -2.7775888e-11, rtol=4e-7)


def test_an_offset_does_not_swallow_the_normaliser():
    assert_allclose(hm.log_softmax(np.float32([2**25] * 3)), [-1.0986123] * 3, rtol=4e-7)


@pytest.mark.parametrize("x", [[-300, -301], [300, 299]])
def test_the_maximum_is_subtracted(x):
    assert_allclose(hm.softmax(np.float32(x)), [0.7310586, 0.2689414], rtol=4e-7)


def test_the_largest_finite_value():
    largest = np.finfo(np.float32).max
    assert_array_equal(hm.log_softmax(np.float32([largest, 1, 2, 3])), [0, -largest, -largest, -largest])


def test_sums_are_wide():
    assert (hm.softmax(np.zeros(768, "bfloat16")) == stored(1 / 768, "bfloat16")).all()
    assert (hm.softmax(np.zeros(70_000, "float16")) == np.float16(1 / 70_000)).all()
    assert (hm.log_softmax(np.zeros(70_000, "float16")) == np.float16(-np.log(70_000))).all()
    assert hm.logsumexp(np.ones(80_000, "float16")) == np.float16(12.289782)


def test_the_log_softmax_gradient_is_summed_wide():
    y, dy = np.zeros(3000, "float16"), np.ones(3000, "float16")
    assert (hm.log_softmax_backward(y, dy) == np.float16(-2999)).all()


def test_masked_entries_are_exactly_zero():
    assert_array_equal(hm.softmax(np.float32([0, 0, -1e9, -np.inf])), [0.5, 0.5, 0, 0])


def test_a_wholly_masked_row_does_not_poison_gradients():
    x, where = np.float32([[1, 2], [3, 4]]), np.array([[False], [True]])
    dy = np.float32([[np.nan, np.inf], [1, 0]])
    gradient = hm.log_softmax_backward(hm.log_softmax(x, where=where), dy, where=where)
    assert_allclose(gradient, [[0, 0], [0.7310586, -0.7310586]], rtol=1e-6)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(3, 0), (0, 5), (2, 0, 4)])
def test_empty_arrays(op, shape):
    inputs = [np.zeros(shape, "float16")] * (2 if op.endswith("backward") else 1)
    for axis in [*range(len(shape)), None]:
        got = getattr(hm, op)(*inputs, axis=axis)
        expected = np.max(inputs[0], axis, initial=-np.inf) if op == "logsumexp" else inputs[0]
        assert_array_equal(got, expected, strict=True)


@pytest.mark.libraries("numpy")
def test_integers_do_not_wrap():
    assert_allclose(hm.softmax(np.int8([-128, 127])), [np.exp(-255.0), 1], rtol=1e-15)
