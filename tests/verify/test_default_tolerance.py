"""With no tolerance given, sound results pass and impostors do not."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import halfmax as hm
from halfmax.core.formats import format_of

HALVES = [np.float16, bfloat16]
FORMATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float16", "bfloat16", "float32", "float64"]
DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "positive": lambda rng, shape: rng.random(shape),
    "tiny": lambda rng, shape: rng.normal(0, 1e-3, shape),
    "heavy tails": lambda rng, shape: rng.standard_t(2, shape),
    "uneven rows": lambda rng, shape: rng.normal(size=shape) * 2.0 ** rng.integers(-8, 3, (shape[0], 1)),
    "sparse": lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.05),
}


def matmul(dtype, draw="normal", shape=(64, 512, 64), accumulate=np.float32):
    """The serially accumulated product, not yet rounded, and the exact one."""
    rng = np.random.default_rng(shape)
    rows, depth, columns = shape
    a, b = (DRAWS[draw](rng, (n, depth)).astype(dtype).astype(np.float32) for n in (rows, columns))
    total = np.stack([np.cumsum((row * b).astype(accumulate), axis=-1)[:, -1] for row in a])
    return total, np.einsum("ik,jk->ij", a, b, dtype=float)  # BLAS's threads crawl when the cores are taken.


def softmax(length, spread):
    logits = np.random.default_rng(length).normal(0, spread, length)
    return hm.reference.softmax(logits, dtype=np.float64)


@pytest.mark.parametrize("name", FORMATS)
def test_correct_rounding_passes_through_underflow_and_overflow(name):
    rng, format = np.random.default_rng(0), format_of(name)
    exponents = rng.uniform(max(format.min_exponent - 30, -1074), min(np.log2(format.largest) + 3, 1023), 4000)
    exact = rng.choice([-1, 1], 4000) * 2**exponents
    for values in exact, np.abs(exact), exact[:1], 1 + 1e-9 * rng.random(9):
        assert hm.compare(format.round(values), values)


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(FORMATS, 2)))
def test_two_correct_roundings_agree(first, second):
    exact = 2 ** np.random.default_rng(0).uniform(-30, 7, 2000)
    assert hm.compare(format_of(first).round(exact), format_of(second).round(exact))


def test_true_underflow_passes():
    assert hm.compare(np.float16([1, 0]), hm.reference.softmax([0, -20]))
    assert not hm.compare(np.array([1, 0], bfloat16), hm.reference.softmax([0, -20]))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("shape", [(200, 16, 200), (64, 1024, 64), (8, 16384, 16)])
def test_a_matmul_summed_in_float32_passes(dtype, draw, shape):
    total, exact = matmul(dtype, draw, shape)
    for expected in exact, exact.astype(np.float32), exact.astype(dtype):
        hm.testing.assert_close(total.astype(dtype), expected)
        hm.testing.assert_close(np.maximum(total, 0).astype(dtype), np.maximum(expected, 0).astype(expected.dtype))
    hm.testing.assert_close(total, exact)


def test_it_is_the_floor_that_lets_cancellation_pass():
    total, exact = matmul(np.float16, shape=(128, 1024, 128))
    assert not hm.compare(total.astype(np.float16), exact, ulps=1)
    report = hm.compare(total.astype(np.float16), exact)
    assert report.ok and 0 < report.tolerance.atol < exact.std() / 4000


def test_noise_in_place_of_exact_zeros_passes():
    matrix = np.random.default_rng(0).normal(size=(50, 50)) + 20 * np.eye(50)
    assert hm.compare(matrix @ np.linalg.inv(matrix), np.eye(50))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_narrow_accumulator_fails(dtype):
    total, exact = matmul(dtype, shape=(32, 64, 32), accumulate=dtype)
    assert not hm.compare(total, exact)
    assert not hm.compare(exact.astype(dtype).astype(np.float32), exact)


@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
@pytest.mark.parametrize("length", [2048, 131072])
@pytest.mark.parametrize("spread", [0.02, 1, 4, 12])
def test_softmax_impostors_fail(dtype, length, spread):
    exact = softmax(length, spread)
    rounded = exact.astype(dtype)
    assert hm.compare(rounded, exact)
    only_peak = np.where(exact == exact.max(), exact, 0)
    for impostor in np.zeros(length), np.full(length, 1 / length), only_peak, exact * 1.03:
        assert not hm.compare(impostor.astype(dtype), exact)
        assert not hm.compare(impostor.astype(dtype), rounded)


def test_a_tolerance_above_the_values_is_called_out():
    exact = softmax(2048, 0.1)
    report = hm.compare(np.zeros(2048, np.float16), exact, rtol=1e-3, atol=1e-3)
    assert report.ok and "would also pass all zeros" in str(report)
    assert "zeros" not in str(hm.compare(np.float16(exact), exact, rtol=1e-3, atol=1e-6))


@pytest.mark.parametrize("spread", [1, 4, 12])
def test_flushed_float16_subnormals_fail(spread):
    exact = softmax(131072, spread)
    assert not hm.compare(np.float16(np.where(exact < 2**-14, 0, exact)), exact)


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_fail_even_for_the_smallest_subnormal(name):
    format = format_of(name)
    assert not hm.compare(np.zeros(4, name), np.array([0, 1, 1, 0]) * format.ulp(0.0))


def test_a_constant_fails_even_within_one_ulp():
    assert not hm.compare(np.ones(3, bfloat16), 1 + np.array([0, 0.4, 0.9]) * 2**-7)
    assert hm.compare(np.ones(3, np.float32), np.float32([1, 1 - 2**-24, 1]))


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
@pytest.mark.parametrize("small_rows", [1, 32, 63])
def test_large_rows_do_not_hide_zeroed_small_ones(dtype, small_rows):
    exact = np.random.default_rng(0).normal(size=(64, 64))
    exact[:small_rows] *= 1e-7
    actual = exact.astype(dtype)
    actual[:small_rows] = 0
    assert not hm.compare(actual, exact)


@pytest.mark.parametrize("one_sign", [False, True])
@pytest.mark.parametrize(("where", "large"), [(np.s_[:0], 0), (np.s_[:1], 1e9), (np.s_[:2000], -1e9)])
def test_one_wrong_element_fails_beside_an_outlier_or_a_mask(one_sign, where, large):
    exact = np.random.default_rng(0).normal(size=4096)
    exact[where], exact[-1] = large, -1
    exact = -np.abs(exact) if one_sign else exact
    actual = exact.astype(bfloat16)
    actual[-1] = -1.03
    report = hm.compare(actual, exact)
    assert (report.failures, report.worst[0].index) == (1, (4095,))


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
@pytest.mark.parametrize("shape", [np.abs, np.positive])
def test_scaling_by_a_power_of_two_keeps_the_verdict(dtype, shape):
    rng, verdicts = np.random.default_rng(0), set()
    for noise in 2.0 ** np.arange(-22, -8, 0.5):
        exact = shape(rng.normal(size=3000))
        actual = (exact + rng.normal(0, noise, 3000)).astype(dtype)
        scales = 2.0 ** np.array([0, -70, -1, 3, 90])
        reports = [hm.compare((actual.astype(float) * s).astype(dtype), exact * s) for s in scales]
        assert len({(report.failures, report.max_ulp) for report in reports}) == 1
        verdicts.add(reports[0].ok)
    assert verdicts == {True, False}
