import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import FORMATS, OPS, inputs_for, logits, stored

from halfmax import reference
from halfmax.core.formats import BFLOAT16, FLOAT16, FLOAT64, LONG_DOUBLE
from halfmax.reference.sums import ordered_sum


def by_mpmath(op, first, second=()):
    a, b = ([mp.mpf(float(each)) for each in row] for row in (first, second))
    total = mp.fsum(map(mp.exp, a))
    return {
        "softmax": lambda: [mp.exp(x) / total for x in a],
        "log_softmax": lambda: [x - mp.log(total) for x in a],
        "logsumexp": lambda: [mp.log(total)],
        "softmax_backward": lambda: [y * (dy - mp.fdot(a, b)) for y, dy in zip(a, b, strict=True)],
        "log_softmax_backward": lambda: [dy - mp.exp(y) * mp.fsum(b) for y, dy in zip(a, b, strict=True)],
    }[op]()


@pytest.mark.skipif(LONG_DOUBLE.precision <= FLOAT64.precision, reason="long double is float64 here")
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("offset", "spread"), [(0, 3), (-100, 0.01), (0, 100), (1e6, 30)])
def test_the_default_errs_by_a_twentieth_of_the_float64_bound(op, offset, spread):
    inputs = inputs_for(op, logits(60, "float64", spread, offset))
    got, allowed = np.atleast_1d(reference.OPS[op](*inputs), reference.bound(op, *inputs))
    with mp.workprec(1500):
        for value, exact, limit in zip(got, by_mpmath(op, *inputs), allowed, strict=True):
            assert abs(mp.fdiv(*value.as_integer_ratio()) - exact) <= float(limit) / 20


def gradient_by_mpmath(op, x, dy, temperature, b):
    z, dy, b = ([mp.mpf(float(each)) for each in np.atleast_1d(row)] for row in (x, dy, b))
    exps = [mp.exp(each / temperature) for each in z]
    p = [each / mp.fsum(exps) for each in exps]
    by_z = {
        "softmax_gradient": lambda: [y * (g - mp.fdot(p, dy)) for y, g in zip(p, dy, strict=True)],
        "log_softmax_gradient": lambda: [g - y * mp.fsum(dy) for y, g in zip(p, dy, strict=True)],
        "cross_entropy_grad": lambda: [y * mp.fsum(dy) - g for y, g in zip(p, dy, strict=True)],
        "logsumexp_gradient": lambda: [dy[0] * w * e / mp.fdot(b, exps) for w, e in zip(b, exps, strict=True)],
    }[op]()
    return [each / temperature for each in by_z]


@pytest.mark.skipif(LONG_DOUBLE.precision <= FLOAT64.precision, reason="long double is float64 here")
@pytest.mark.parametrize("op", ["softmax_gradient", "log_softmax_gradient", "logsumexp_gradient", "cross_entropy_grad"])
@pytest.mark.parametrize("lead", [0, 18, 90])
@pytest.mark.parametrize("dy", [[1, 0, 0, 0], [0, 1, 0, 0], [3, 1e-20, -2e-20, 0], [0.5, -1, 2, 0.25]])
def test_the_gradients_do_not_cancel_at_the_winning_class(op, lead, dy):
    x, b = np.array([lead, 0.5, -1, -np.inf]), [2, 0, -0.5, 1]
    options = {"logsumexp_gradient": {"b": b, "temperature": 0.7}, "cross_entropy_grad": {}}.get(
        op, {"temperature": 0.7}
    )
    dy = np.float64(1 + dy[0] if "b" in options else dy)
    got, allowed = reference.exact_and_bound(op, x, dy, **options)
    with mp.workprec(1500):
        expected = gradient_by_mpmath(op, x, dy, options.get("temperature", 1), b)
        for value, exact, limit in zip(got, expected, allowed, strict=True):
            assert abs(mp.fdiv(*value.as_integer_ratio()) - exact) <= float(limit) / 20
            assert float(limit) <= 1e-12 * abs(exact) + 1e-300


def test_the_gradient_of_logsumexp_by_a_zero_weight_and_of_an_impossible_row():
    by_b, _ = reference.exact_and_bound("logsumexp_gradient", [0.0, 90.0], 1.0, b=[3, 0], by="b")
    assert_allclose(by_b.astype(float), [1 / 3, np.exp(90) / 3], rtol=1e-15)
    assert not reference.exact_and_bound("logsumexp_gradient", [-np.inf] * 2, 1.0)[0].any()


def test_a_uniform_rows_entropy_has_no_gradient():
    assert not reference.log_prob_and_entropy_backward(np.zeros(6), None, 0, 1).any()


def test_any_axes_and_strides():
    x = logits((4, 5, 6), "float64").transpose(2, 0, 1)[::-1]
    exps = np.exp(x)
    for axis in (0, -1, (0, 2), None, ()):
        assert_allclose(reference.softmax(x, axis, dtype="float64"), exps / exps.sum(axis, keepdims=True), 1e-14)
        assert_allclose(reference.logsumexp(x, axis, dtype="float64"), np.log(exps.sum(axis)), 1e-13)


def test_formats_are_chosen_separately():
    x = logits(50, "float16")
    assert reference.softmax(x).dtype == np.longdouble
    assert reference.softmax(x, compute="bfloat16").dtype == "bfloat16"
    coarse = reference.softmax(x, compute="bfloat16", dtype="float64")
    assert coarse.dtype == "float64"
    assert_array_equal(coarse, stored(coarse, "bfloat16").astype(float))
    assert 1e-3 < np.abs(coarse / reference.softmax(x) - 1).max() < 0.1


@pytest.mark.parametrize(
    ("accumulate", "order", "total"),
    [("float16", "serial", 2048), ("bfloat16", "serial", 256), ("float16", 4, 8192), ("bfloat16", 3, 768)]
    + [("float16", order, np.inf) for order in ("pairwise", 256)]
    + [("float32", "serial", 70_000)],
)
def test_a_narrow_accumulator_stalls_or_overflows(accumulate, order, total):
    got = reference.softmax(np.zeros(70_000, "float16"), compute="float32", accumulate=accumulate, order=order)
    assert_array_equal(got, np.float32(1) / np.float32(total))


def test_each_order_adds_as_it_says():
    terms = np.float16([2048, 1, 1, 0, 0, 1, 0, 1])
    sums = {order: ordered_sum(terms, FLOAT16, order)[0] for order in ("serial", "pairwise", 2, 8)}
    assert sums == {"serial": 2048, "pairwise": 2050, 2: 2052, 8: 2052}
    with pytest.raises(ValueError, match="order is 'tree'"):
        reference.softmax(terms, order="tree")


def test_rounding_happens_once():
    assert BFLOAT16.round(1 + 2**-8 + 2**-40) == 1 + 2**-7
    assert FLOAT16.round([65519.9, 65520, 2**-25, 2**-25 * 1.001]).tolist() == [65504, np.inf, 0, 2**-24]
    assert FLOAT16.ulp([0, 1e-7, 1, 1.999, -2]).tolist() == [2**-24, 2**-24, 2**-10, 2**-10, 2**-9]


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("op", OPS)
def test_the_bound_passes_correct_rounding_and_fails_wrong_kernels(op, dtype):
    inputs = inputs_for(op, logits((8, 1500), dtype))

    def fails(got):
        return reference.violations(got, op, *inputs, axis=1).any()

    right = reference.OPS[op](*inputs, axis=1, dtype=dtype)
    assert not fails(right)
    assert fails(np.zeros_like(right))
    assert fails(np.full_like(right, np.nan))
    assert fails(np.full_like(right, np.inf))
    assert fails(reference.OPS[op](*inputs, axis=1, dtype=dtype, accumulate="bfloat16", order="serial"))


def test_the_bound_is_the_documented_formula():
    assert reference.bound("softmax", np.float16([0, 0]))[0] == 0.52 * 2**-11
    assert_allclose(float(reference.bound("logsumexp", np.float32([4, 4]))), 6 * 2**-21 + 2**-21 * (4 + np.log(2)))
    y, dy = np.float16([0.5, 0.5]), np.float16([1, -3])
    assert reference.bound("softmax_backward", y, dy)[0] == 0.52 * 2**-10 + 2**-17 * 0.5 * (1 + 2)


@pytest.mark.parametrize("op", ["cross_entropy", "cross_entropy_grad", "log_prob", "entropy"])
def test_the_bounds_of_the_losses_reject_zeros_and_a_float16_sum(op):
    x, target = logits((19, 301), "float16"), np.arange(19)
    inputs, options = (x,) if op == "entropy" else (x, target), {"reduction": "none"} if "cross" in op else {}

    def result(**formats):
        if op == "cross_entropy_grad":
            return reference.cross_entropy_and_grad(*inputs, dtype="float16", **options, **formats)[1]
        return getattr(reference, op)(*inputs, dtype="float32", **options, **formats)

    sound, narrow = result(), result(compute="float32", accumulate="float16")
    verdicts = [reference.violations(got, op, *inputs, **options).any() for got in (sound, 0 * sound, narrow)]
    assert verdicts == [False, True, True]
