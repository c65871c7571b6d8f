"""The measurements in a report, and tolerances that the user gives."""

import math
import subprocess
import sys
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn

import halfmax as hm
from halfmax.core.formats import format_of
from halfmax.verify.arrays import CHUNK

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (1e-8, 0, 1),
        (0, 0, 0),
        (0.0, -0.0, 0),
        (3, 4, 0.25),
        (3e-320, 0.0, 1),
        (INF, INF, 0),
        (INF, 1, 1),
        (INF, -INF, 2),
        (1e308, -1e308, 2),
        (NAN, 1, NAN),
        (2**62, 2**62 - 1, 2.0**-62),
        (np.int8(-128), np.int8(64), 1.5),
        (np.float16(60000), np.float16(-60000), 2),
    ],
)
def test_relative_error(a, b, error):
    np.testing.assert_equal([hm.relative_error(a, b), hm.relative_error(b, a)], [error, error])


def test_relative_error_broadcasts():
    assert hm.relative_error(torch.tensor([[1.0], [4.0]]), [1, 2]).tolist() == [[0, 0.5], [0.75, 0.5]]
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        hm.relative_error([1, 2], [1, 2, 3])


LAYOUTS = {
    "dense": lambda x: x,
    "permuted": lambda x: x.transpose(1, 2, 0).copy().transpose(2, 0, 1),
    "reversed": lambda x: x[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.longdouble])
def test_figures_match_their_definitions(layout, dtype):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(7, 11, CHUNK // 30)).astype(np.promote_types(dtype, np.float64))
    actual = (expected * rng.normal(1, 30 * np.finfo(dtype).eps, expected.shape) + 1e-15).astype(dtype)
    gap = actual - expected
    ulps = np.abs(gap) / format_of(dtype).ulp(expected)
    report = hm.compare(layout(actual), expected, ulps=40)
    assert report.failures == np.count_nonzero(ulps > 40) > 0
    assert (report.max_ulp, report.max_abs) == (float(ulps.max()), float(np.abs(gap).max()))
    assert report.max_rel == hm.relative_error(actual, expected).max()
    np.testing.assert_allclose([report.rms, report.bias], [np.sqrt(np.mean(gap**2)), gap.mean()], rtol=1e-9)
    assert [each.ulp_error for each in report.worst] == np.sort(ulps, None)[:-6:-1].astype(float).tolist()
    for each in report.worst:
        assert (each.actual, each.ulp_error) == (float(actual[each.index]), float(ulps[each.index]))


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_rms_survives_any_units(unit):
    report = hm.compare([3 * unit, -4 * unit], [0.0, 0.0])
    assert (report.rms / unit, report.bias / unit) == pytest.approx((12.5**0.5, -0.5))


numbers = st.floats(-1e3, 1e3) | st.sampled_from([0.0, 1.0, 1.5, NAN, INF, -INF])
tolerances = st.sampled_from([0, 1e-3, 0.5, 1, 7])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=12), tolerances, tolerances)
def test_rtol_and_atol_are_numpys(pairs, rtol, atol):
    actual, expected = np.array(pairs).T
    close = np.isclose(actual, expected, rtol, atol, equal_nan=True)
    report = hm.compare(actual, expected, rtol=rtol, atol=atol)
    assert report.failures == np.count_nonzero(~close)
    assert all(each.ok == close[each.index] for each in report.worst)
    assert report.passes_zeros == (np.allclose(0, expected, rtol, atol) and expected.any())


def test_parts_left_out_are_zero_and_parts_add():
    assert not hm.compare([0.0], [1e-12], rtol=1e-3)
    assert not hm.compare(np.float16([1 + 2**-10]), [1.0], atol=0)
    three_off = np.float16([1 + 3 * 2**-10])
    assert hm.compare(three_off, [1.0], ulps=1, rtol=2**-10, atol=2**-10)
    assert not hm.compare(three_off, [1.0], ulps=0.9, rtol=2**-10, atol=2**-10)


def test_special_values_match_by_position():
    assert hm.compare([0, -INF], [0, -INF])
    assert hm.compare([NAN, 1], [NAN, 1]).max_ulp == 0
    assert not hm.compare([0, -1e30], [0, -INF])
    assert not hm.compare([INF], [-INF], rtol=1e9)
    assert not hm.compare([0.25], [NAN])
    report = hm.compare([NAN, 0.75], [0.25, 0.75])
    assert (report.failures, report.special_mismatches, report.max_ulp, report.rms) == (1, 1, INF, 0)
    assert "[0]: nan, expected 0.25" in str(report)


def test_only_a_true_overflow_may_be_infinite():
    assert hm.compare(np.float16([INF, -INF]), [65520.0, -1e9])
    assert not hm.compare(np.float16([INF]), [65519.0])
    assert not hm.compare(np.float16([-INF]), [1e9])
    assert not hm.compare(np.float16([NAN]), [1e9])
    assert not hm.compare(np.float16([INF]), [1e9], rtol=0.1)


def test_bfloat16_and_8_bit_roundings_are_measured_in_their_own_ulps():
    for actual, expected, ulps in [
        (bfloat16(-18.75), -18.6931472, 0.45),
        (float8_e4m3fn(0.34375), 1 / 3, 0.33),
    ]:
        for report in hm.compare(actual, expected), hm.compare(expected, actual):
            assert report.ok and round(report.max_ulp, 2) == ulps


def test_integers_are_exact():
    top = np.uint64([2**64 - 1])
    assert hm.compare(top, top.copy())
    assert hm.compare(top, top - 1).max_abs == 1
    assert not hm.compare(top, np.int64([-1]))
    assert not hm.compare([2**53 + 1], [2.0**53])
    assert not hm.compare(np.int32([10_000_001]), np.float32([1e7]))
    assert not hm.compare([True, False], [True, True])
    assert hm.compare(np.int8([-128]), np.int8([127])).max_abs == 255
    assert hm.compare([2**62 + 1], [2**62], atol=1) and not hm.compare([2**62 + 2], [2**62], atol=1)
    assert str(2**64 - 2) in str(hm.compare(top, top - 1))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"])
def test_torch_and_jax_arrays_keep_their_format(name):
    values = [[0.1, 0.7], [-3.3, 20.0]]
    tensor = torch.tensor(values, requires_grad=True).to(getattr(torch, name))
    array = jnp.array(values).astype(name)
    assert hm.compare(tensor.T, array.T).max_abs == 0
    for each in tensor, array:
        report = hm.compare(each, values)
        assert report.ok and report.actual_dtype == name and 0 < report.max_ulp <= 0.5


def test_empty_arrays_and_one_expected_number():
    assert hm.compare(np.zeros((3, 0)), np.zeros((3, 0)), atol=1)
    assert "0 of 0" in str(hm.compare([], []))
    assert hm.compare(np.float16([1, 1, 2]), 1).worst[0].index == (2,)


@pytest.mark.parametrize(
    ("actual", "options", "error", "message"),
    [
        ([[1.0], [2.0]], {}, ValueError, r"shape \(2, 1\) and expected \(2,\)"),
        ([[1.0], [2.0, 3.0]], {}, ValueError, "actual is not a rectangular"),
        ([1j, 2], {}, TypeError, "actual holds complex128"),
        (["1", "2"], {}, TypeError, "actual holds"),
        (None, {}, TypeError, "actual holds object"),
        ([1, 2], {"rtol": -1}, ValueError, "rtol is -1"),
        ([1, 2], {"atol": NAN}, ValueError, "atol is nan"),
        ([1, 2], {"ulps": "1"}, TypeError, "ulps is '1'"),
    ],
)
def test_bad_input(actual, options, error, message):
    with pytest.raises(error, match=message):
        hm.compare(actual, [1.0, 2.0], **options)


def test_assert_close():
    hm.testing.assert_close(np.float16([0.1]), [0.1])
    with pytest.raises(AssertionError, match=r"layer 3\nMISMATCH: 1 of 2(.|\n)*\[1\]: 2.5, expected 2.0"):
        hm.testing.assert_close([1, 2.5], [1, 2.0], msg="layer 3")
    hm.testing.assert_close([1, 2.5], [1, 2.0], rtol=0.25)
    with pytest.warns(UserWarning, match="all zeros"):
        hm.testing.assert_close([1e-4], [2e-4], atol=1e-3)


@pytest.mark.parametrize("measure", [hm.compare, lambda x, _: hm.headroom(x)])
def test_memory_does_not_grow_with_size(measure):
    def peak(rows):
        expected = np.random.default_rng(0).normal(size=(rows, 2000))[:, ::2]
        actual = np.asfortranarray(expected + 1e-4, np.float16)
        tracemalloc.start()
        try:
            measure(actual, expected)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < peak(200) + 300_000


def test_importing_loads_no_heavy_library():
    heavy = "{'torch', 'jax', 'matplotlib', 'rich', 'numba', 'safetensors'}"
    script = f"import sys, halfmax; halfmax.testing.assert_close(1, 1); assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
