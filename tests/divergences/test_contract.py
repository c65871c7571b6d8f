"""What the manual promises of the two divergences, on the CPU. Each mix of op, formats and loop compiles kernels."""

import tracemalloc

import mpmath
import numpy as np
import pytest
import torch
from divergences.pairs import JS, KL, SIDES, assert_right, assert_within_bounds, hard_pairs, run, upstream
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, logits, stored

import halfmax as hm

OPS = [KL, JS]
NONE, P, Q = (), SIDES[:1], SIDES[1:]


def test_a_class_that_both_sides_mask_adds_nothing():
    assert hm.kl_divergence([0, 1, -np.inf], [1, 0, -np.inf]).round(7) == 0.4621172


def test_the_weight_belongs_to_p():
    assert hm.js_divergence([3, 0], [0, 1], weight=0.25).round(7) == 0.2015249


def test_special_values():
    inf, nan = np.inf, np.nan
    p = [[0, -inf], [0, 0], [0, -inf], [-inf, -inf], [-inf, -inf], [0, 0], [nan, 0], [0, 0]]
    q = [[0, 0], [0, -inf], [-inf, 0], [-inf, -inf], [0, 0], [-inf, -inf], [0, 0], [inf, 0]]
    np.testing.assert_allclose(hm.kl_divergence(p, q), [np.log(2), inf, inf, 0, nan, nan, nan, nan], 1e-12)
    half = 0.75 * np.log(4 / 3)
    np.testing.assert_allclose(hm.js_divergence(p, q), [half, half, np.log(2), 0, nan, nan, nan, nan], 1e-12)


@pytest.mark.parametrize(
    ("op", "dtype", "length", "sides"),
    [(KL, "bfloat16", 301, SIDES), (JS, "bfloat16", 301, SIDES), (KL, "float64", 7, SIDES), (JS, "float64", 7, Q)],
)
@pytest.mark.parametrize(("temperature", "weight"), [(1.0, 0.5), (0.3, 1e-4), (2.5, 1 - 1e-9)])
def test_hard_pairs(op, dtype, length, sides, temperature, weight):
    options = {"weight": weight} if op == JS else {}
    assert_within_bounds(op, *hard_pairs(length, dtype), sides, temperature=temperature, **options)


@pytest.mark.parametrize("temperature", [1e-300, 1e-30, 1e30, 1e300])
def test_extreme_temperatures(temperature):
    p, q = (each[:16] * temperature for each in hard_pairs(7, "float64"))
    assert_within_bounds(KL, p, q, temperature=temperature)


def columns(array):
    return array.T.copy()


def folded(array):
    return array[:39].reshape(13, 3, -1).transpose(0, 2, 1).copy()


@pytest.mark.parametrize(
    ("op", "dtype", "length", "lay_out", "axis", "sides"),
    [
        pytest.param(KL, "float32", 9001, np.array, 1, SIDES, id="long rows"),
        pytest.param(JS, "float32", 9001, np.array, 1, P, id="long rows, JS"),
        pytest.param(KL, "float16", 1031, columns, 0, Q, id="long columns"),
        pytest.param(KL, "float32", 21, folded, 1, P, id="a short inner axis"),
    ],
)
def test_the_other_loops(op, dtype, length, lay_out, axis, sides):
    assert_within_bounds(op, *map(lay_out, hard_pairs(length, dtype)), sides, axis=axis)


@pytest.mark.parametrize("op", OPS)
@given(
    length=st.integers(32, 600),
    spread=st.floats(0, 20),
    log_distance=st.floats(-4, 1),
    temperature=st.floats(0.05, 20),
    seed=st.integers(0, 1000),
)
def test_any_distance_between_the_sides(op, length, spread, log_distance, temperature, seed):
    x = logits((3, length), "float64", spread, seed=seed)
    y = x + logits(x.shape, "float64", 10**log_distance, seed=seed + 1)
    assert_within_bounds(op, stored(x, "bfloat16"), stored(y, "bfloat16"), temperature=temperature)


def test_the_gradient_keeps_its_relative_precision_as_the_sides_converge():
    """Subtracting two float32 softmaxes would be wrong by more than this gradient's whole size."""
    p = logits((4, 9001), "float32", 0.1)
    q = p + logits(p.shape, "float32", 3e-8, seed=1)
    gradient = run(KL, p, q, np.ones(4, "float32"), Q)[1]
    exact = hm.reference.softmax(q) - hm.reference.softmax(p)
    assert np.abs(gradient - exact).max() < 1e-4 * np.abs(exact).max()


def test_a_class_that_wins_on_both_sides_keeps_its_gradient():
    p, q = np.zeros((2, 1, 301), "bfloat16")
    p[0, 5], q[0, 5] = 50, 51
    gradient = run(KL, p, q, np.ones(1, "float32"), Q)[1]
    assert float(gradient[0, 5]) == pytest.approx(300 * (np.exp(-50) - np.exp(-51)), rel=2**-8, abs=0)


@pytest.mark.parametrize("op", OPS)
def test_equal_rows_give_exactly_zero(op):
    x = np.concatenate(hard_pairs(301, "bfloat16"))
    x = x[~np.isnan(hm.reference.kl_divergence(x, x))]
    for result in run(op, x, x.copy(), upstream(x, x)):
        assert not result.any()


def test_mixed_formats_and_layouts_under_a_mask():
    p, q = hard_pairs(301, "bfloat16")
    where = logits(p.shape, "float32", seed=5) > -2
    where[3], p[~where], q[~where] = False, np.nan, np.inf
    value, gradient = assert_within_bounds(KL, p, columns(q).T.astype("float32", "F"), Q, where=where)
    assert value[3] == 0 and not gradient[~where].any()
    # The two normalisers now round differently, and equal rows must still give 0.
    assert not hm.kl_divergence(p[:16], p.astype("float32", "F")[:16], where=where[:16]).any()


def test_several_axes_and_the_name_dim():
    p, q = logits((3, 4, 50), "bfloat16"), logits((3, 4, 50), "bfloat16", seed=1)
    assert_right(hm.kl_divergence(p, q, dim=(1, 2)), KL, p.reshape(3, -1), q.reshape(3, -1))
    assert_right(hm.js_divergence(p, q, None), JS, p.ravel(), q.ravel())


@pytest.mark.parametrize("op", OPS)
def test_empty_inputs(op):
    for shape, expected in [((0, 5), []), ((2, 0), [0, 0])]:
        x = np.zeros(shape, "float16")
        value, gradient = run(op, x, x, upstream(x, x), Q)
        assert value.tolist() == getattr(hm, op)(x, x).tolist() == expected and gradient.shape == shape


def test_threads_and_other_rows_change_no_bit(threads):
    p, q = (np.tile(each[:5], 12) for each in hard_pairs(9001, "float32"))
    dy = upstream(p, q)
    threads(1)
    expected = run(KL, p, q, dy)
    threads(3)
    for rows in (slice(None), slice(2, 3)):
        for got, whole in zip(run(KL, p[rows], q[rows], dy[rows]), expected, strict=True):
            assert_same_bits(got, whole[rows])


def test_there_is_no_temporary_and_only_the_wanted_gradient():
    p, q = logits((2, 200, 2000), "bfloat16")
    run(KL, p, q, upstream(p, q), Q)
    hm.kl_divergence(p, q)
    tracemalloc.start()
    try:
        hm.kl_divergence(p, q)
        assert tracemalloc.get_traced_memory()[1] < p.nbytes / 20
    finally:
        tracemalloc.stop()
    with torch.profiler.profile(profile_memory=True) as profile:
        run(KL, p, q, upstream(p, q), Q)
    assert p.nbytes <= sum(max(each.self_cpu_memory_usage, 0) for each in profile.events()) < 1.05 * p.nbytes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"q_logits": np.zeros((1, 3))}, ValueError, r"q_logits has shape \(1, 3\)"),
        ({"q_logits": np.zeros((2, 3), complex)}, TypeError, "q_logits"),
        ({"where": np.ones(2, bool)}, ValueError, "where has shape"),
        ({"temperature": 0}, ValueError, "temperature is 0"),
        ({"weight": 0}, ValueError, "weight is 0.0; accepted"),
        ({"weight": 1}, ValueError, "weight is 1.0; accepted"),
        ({"weight": np.nan}, ValueError, "weight is nan; accepted"),
        ({"weight": "half"}, TypeError, "weight is 'half'"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        hm.js_divergence(**{"p_logits": np.zeros((2, 3)), "q_logits": np.zeros((2, 3))} | options)


@mpmath.workdps(80)
def test_the_reference_against_the_textbook_formulas_in_high_precision():
    def softmax(x):
        exps = np.array([mpmath.exp(each / mpmath.mpf(0.7)) for each in x])
        return exps / exps.sum()

    def kl(p, q):
        return sum(a * mpmath.log(a / b) for a, b in zip(p, q, strict=True))

    def textbook(op, x, y):
        p, q = softmax(x), softmax(y)
        return kl(p, q) if op == KL else kl(p, (p + 3 * q) / 4) / 4 + 3 * kl(q, (p + 3 * q) / 4) / 4

    def assert_close(expected, op, *inputs, **options):
        exact, allowed = hm.reference.exact_and_bound(op, *inputs, temperature=0.7, **options)
        assert abs(mpmath.mpf(np.format_float_scientific(exact.flat[0], 25)) - expected) <= float(allowed.flat[0]) / 50

    step = np.array([mpmath.mpf(10) ** -30, 0, 0, 0])
    for x, y in np.stack(hard_pairs(4, "float64"), 1)[[*range(19), 23, 24]]:
        for op, options in [(KL, {}), (JS, {"weight": 0.25})]:
            value = textbook(op, x + 0 * step, y + 0 * step)
            assert_close(value, op, x, y, **options)
            for by, moved in zip(SIDES, [(x + step, y + 0 * step), (x + 0 * step, y + step)], strict=True):
                slope = (textbook(op, *moved) - value) / step[0]
                if (x != y).any():  # At equal rows the step itself would show.
                    assert_close(slope, f"{op}_gradient", x, y, 1.0, by=by, **options)


def test_the_bounds_reject_the_textbook_formulas_in_float32():
    p = logits((4, 301), "float32")
    q = p + logits(p.shape, "float32", 1e-3, seed=1)
    log_p, log_q = (hm.reference.log_softmax(each, dtype="float32") for each in (p, q))
    assert hm.reference.violations((np.exp(log_p) * (log_p - log_q)).sum(-1), KL, p, q).all()
    gradient = np.exp(log_q) - np.exp(log_p)
    assert hm.reference.violations(gradient, f"{KL}_gradient", p, q, np.ones(4), by="q_logits").any(-1).all()
