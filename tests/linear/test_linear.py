"""`linear` on NumPy arrays. Each mix of method and formats compiles a kernel, so the mixes are chosen."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_judged_right, assert_same_bits, beside_a_guard_page, logits, stored

import halfmax as hm
from halfmax.backends.cpu.linear.layout import MAX_FEW_ROWS

FEW, MANY = 5, 53
# The rows of x, and whether the weight is stored transposed.
METHODS = {"inner products": (FEW, False), "row combinations": (FEW, True), "packed": (MANY, False)}


def operands(method, columns, depth, dtype="bfloat16"):
    rows, is_transposed = METHODS[method]
    weight = logits((columns, depth), dtype, seed=1)
    return logits((rows, depth), dtype), np.asfortranarray(weight) if is_transposed else weight, logits(columns, dtype)


def assert_right(*inputs, **options):
    y = hm.linear(*inputs, **options)
    assert_judged_right(y, "linear", *inputs)
    return y


@pytest.mark.parametrize(
    ("method", "dtype"),
    [
        *[(method, "bfloat16") for method in METHODS],
        ("inner products", "float16"),
        ("inner products", "float32"),
        ("packed", "float32"),
        ("packed", "float64"),
    ],
)
def test_results_are_within_the_bound(method, dtype):
    for columns, depth in [(2, 2), (37, 101), (421, 600), (19, 17_000)]:
        x, weight, bias = operands(method, columns, depth, dtype)
        assert assert_right(x, weight, bias).dtype == dtype
        assert_right(x, weight)


def test_every_target_is_within_the_bound(target):
    assert_right(*operands("packed", 37, 301))


LAYOUTS = {
    "dense": lambda array: array,
    "transposed": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "stepped": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "padded": lambda array: np.pad(array, 1, constant_values=np.nan)[(slice(1, -1),) * array.ndim],
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
}


@given(
    leading=st.lists(st.integers(1, 9), max_size=3) | st.lists(st.integers(1, 120), min_size=1, max_size=1),
    columns=st.integers(1, 250),
    depth=st.integers(1, 300),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
)
def test_any_shape_and_layout(leading, columns, depth, layouts):
    shapes = [(*leading, depth), (columns, depth), (columns,)]
    assert_right(
        *[LAYOUTS[name](logits(each, "bfloat16", seed=len(each))) for name, each in zip(layouts, shapes, strict=True)]
    )


@pytest.mark.parametrize("method", ["inner products", "packed"])
@pytest.mark.parametrize("depth", [700, 1_000_003])
def test_a_long_sum_of_equal_terms_does_not_drift(method, depth):
    """Every rounding here errs the same way. One running sum would miss the bound, and by far for the longer one."""
    x = np.broadcast_to(np.float32(1), (METHODS[method][0], depth))
    assert_judged_right(
        hm.linear(x, np.full((1, depth), 0.1, "float32"))[:1], "linear", x[:1], np.full((1, depth), 0.1, "float32")
    )


def test_the_sum_and_the_bias_are_rounded_together():
    assert hm.linear(stored([[256, 1]], "bfloat16"), stored([[1, 1]], "bfloat16"), stored([1], "bfloat16")) == 258
    assert hm.linear(np.float16([[60000, -60000, 1]]), np.float16([[8, 8, 3]])) == 3


def test_formats_may_differ():
    x, weight, _ = operands("packed", 37, 101)
    assert assert_right(x.astype("float32"), weight).dtype == "float32"
    assert assert_right(x, weight, dtype="float32").dtype == "float32"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("depth", [13, 9000])
def test_a_special_value_reaches_only_its_row_or_column(method, depth):
    x, weight, bias = operands(method, 21, depth)
    x[1, -1], x[2, 0], weight[3, 0], weight[-1, -1], bias[5] = np.nan, np.inf, -np.inf, np.nan, np.inf
    y = assert_right(x, weight, bias)
    assert np.isfinite(np.delete(np.delete(y, [1, 2], 0), [3, 5, 20], 1)).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_is_read_beyond_an_operand(method, side):
    x, weight, bias = operands(method, 21, 13)
    guarded = beside_a_guard_page(weight.T, side).T if METHODS[method][1] else beside_a_guard_page(weight, side)
    y = hm.linear(beside_a_guard_page(x, side), guarded, beside_a_guard_page(bias, side))
    assert_same_bits(y, hm.linear(x, weight, bias))


def test_bits_depend_on_neither_the_threads_nor_the_other_rows(threads):
    x, weight = logits((300, 2500), "float32"), logits((203, 2500), "float32", seed=1)
    threads(1)
    few, many = hm.linear(x[:MAX_FEW_ROWS], weight), hm.linear(x, weight)
    threads(3)
    assert_same_bits(hm.linear(x, weight), many)
    assert_same_bits(hm.linear(x[100 : 101 + MAX_FEW_ROWS], weight), many[100 : 101 + MAX_FEW_ROWS])
    for count in range(1, MAX_FEW_ROWS + 1):
        assert_same_bits(hm.linear(x[MAX_FEW_ROWS - count : MAX_FEW_ROWS], weight), few[-count:])


def test_empty_operands():
    assert hm.linear(np.zeros((0, 3)), np.zeros((4, 3))).shape == (0, 4)
    assert hm.linear(np.zeros((2, 3)), np.zeros((0, 3))).shape == (2, 0)
    assert hm.linear(np.zeros((2, 0)), np.zeros((2, 0)), [1, 2]).tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("x", "weight", "bias", "message"),
    [
        ((), (4, 3), None, "x is 0-d"),
        ((2, 3), (3, 4), None, r"weight has shape \(3, 4\).*\(outputs, 3\)"),
        ((2, 3), (3,), None, r"weight has shape \(3,\)"),
        ((2, 3), (1, 4, 3), None, r"weight has shape \(1, 4, 3\)"),
        ((2, 3), (4, 3), (1,), r"bias has shape \(1,\).*\(4,\)"),
        ((2, 3), (4, 3), (2, 4), r"bias has shape \(2, 4\)"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(x, weight, bias, message):
    with pytest.raises(ValueError, match=message):
        hm.linear(np.zeros(x), np.zeros(weight), None if bias is None else np.zeros(bias))


def test_the_bound_rejects_a_product_that_is_rounded_on_the_way():
    x, weight, bias = operands("packed", 37, 101)
    once = hm.reference.linear(x, weight, bias, dtype="bfloat16")
    twice = hm.reference.linear(x, weight, dtype="bfloat16") + bias
    assert not hm.reference.violations(once, "linear", x, weight, bias).any()
    assert hm.reference.violations(twice, "linear", x, weight, bias).any()
