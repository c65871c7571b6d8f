"""The losses against their bounds, on known faults, special values and bad input."""

import numpy as np
import pytest
from numpy.exceptions import AxisError
from support import (
    FORMATS,
    LOOPS,
    assert_judged_right,
    assert_loss_within_bounds,
    assert_same_bits,
    assert_scores_within_bounds,
    labels,
    logits,
    stored,
)

import halfmax as hm

INF, NAN = np.inf, np.nan
ALL_LOOPS = {**LOOPS, "thin": ((700, 3), 0), "short inner axis": ((40, 9, 3), 1)}
DATA = [(0, 3), (0, 40), (-100, 0.1), (222, 20), (1800, 300)]
MIXES = [(loop, FORMATS[(i + j) % 4]) for i, loop in enumerate(ALL_LOOPS) for j in (0, 2)]


def hard_case(shape, axis, dtype, offset, spread):
    """Logits with a few masked classes, and targets of which every other one is its row's winner."""
    x, target = logits(shape, dtype, spread, offset), labels(shape, axis)
    x.flat[[1, x.size // 2]] = -INF
    target.flat[::2] = x.astype("float64").argmax(axis).flat[::2]
    return x, target


def probabilities(shape, axis, dtype):
    soft = np.maximum(logits(shape, "float64", seed=3), 0) + (np.indices(shape)[axis] == 0)
    return stored(soft / soft.sum(axis, keepdims=True), dtype)


@pytest.mark.parametrize(("loop", "dtype"), MIXES)
def test_index_targets_keep_the_bounds(loop, dtype):
    shape, axis = ALL_LOOPS[loop]
    for offset, spread in DATA:
        x, target = hard_case(shape, axis, dtype, offset, spread)
        loss, gradient = assert_loss_within_bounds(x, target, axis=axis, reduction="none", grad_scale=1024.0)
        assert (loss.dtype, gradient.dtype) == ("float64" if dtype == "float64" else "float32", x.dtype)
    x, target = logits(shape, dtype), labels(shape, axis)
    assert_same_bits(hm.cross_entropy(x, target, axis), assert_loss_within_bounds(x, target, axis=axis)[0])


@pytest.mark.parametrize(("loop", "dtype"), MIXES[::2])
def test_log_prob_and_entropy_keep_the_bounds(loop, dtype):
    shape, axis = ALL_LOOPS[loop]
    for (offset, spread), temperature in zip(DATA * 2, [1.0] * 5 + [0.37, 7.0, 1e-3, 2.0, 1e4], strict=True):
        x, index = hard_case(shape, axis, dtype, offset, spread)
        assert_scores_within_bounds(x, index, axis=axis, temperature=temperature)
    rising = stored(np.sort(logits(shape, "float64", 20), axis), dtype)
    assert_scores_within_bounds(rising, index, axis=axis)


@pytest.mark.parametrize(("loop", "dtype"), MIXES[1::2])
def test_all_options_together_keep_the_bounds(loop, dtype):
    shape, axis = ALL_LOOPS[loop]
    weight = np.abs(logits(shape[axis], "float32", seed=4))
    options = {"axis": axis, "weight": weight, "label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 30.0}
    for (offset, spread), reduction in zip(DATA, ["mean", "none", "sum", "none", "none"], strict=True):
        assert_loss_within_bounds(*hard_case(shape, axis, dtype, offset, spread), reduction=reduction, **options)


@pytest.mark.parametrize(("loop", "dtype"), MIXES[::2])
def test_soft_targets_keep_the_bounds(loop, dtype):
    shape, axis = ALL_LOOPS[loop]
    soft = probabilities(shape, axis, dtype)
    for offset, spread in DATA:
        x = logits(shape, dtype, spread, offset)
        assert_loss_within_bounds(x, soft, axis=axis, label_smoothing=0.2)
        assert_loss_within_bounds(np.where(soft == 0, stored(-INF, dtype), x), soft, axis=axis, reduction="none")


def test_a_cap_keeps_the_bounds_from_tiny_to_saturated_logits():
    x, index = logits((9, 301), "float32") * np.float32(10) ** np.arange(-5, 4, dtype="float32")[:, None], np.arange(9)
    for softcap, temperature in [(30.0, 1.0), (0.5, 0.7), (1e6, 2.0)]:
        assert_scores_within_bounds(x, index, softcap=softcap, temperature=temperature)


def test_the_single_functions_agree_with_the_joint_one():
    x, index = logits((19, 301), "float16"), labels((19, 301), 1, ignored=0)
    log_prob, entropy = hm.log_prob_and_entropy(x, index, temperature=0.7)
    assert_same_bits(hm.log_prob(x, index, temperature=0.7), log_prob)
    assert_same_bits(hm.entropy(x, temperature=0.7), entropy)
    assert_same_bits(hm.cross_entropy(x, index, reduction="none"), -hm.log_prob(x, index, dim=1))


def test_an_offset_does_not_swallow_the_normaliser():
    loss, gradient = hm.cross_entropy_and_grad(np.full(3, 2.0**25, "float32"), 1)
    np.testing.assert_allclose(loss, 1.0986123, rtol=2e-7)
    np.testing.assert_allclose(gradient, [1 / 3, -2 / 3, 1 / 3], rtol=3e-7)


def test_the_winner_keeps_its_loss_and_gradient():
    loss, gradient = hm.cross_entropy_and_grad(np.array([25, 0, 0], "float32"), 0)
    np.testing.assert_allclose([loss, gradient[0]], [2.7775888e-11, -2.7775888e-11], rtol=5e-7)
    gradient = hm.cross_entropy_and_grad(stored([8, 0], "bfloat16"), 0)[1]
    assert_same_bits(gradient, stored([-3.3535e-4, 3.3535e-4], "bfloat16"))


def test_a_mean_does_not_overflow():
    loss = hm.cross_entropy(np.zeros((50, 8, 1000), "float16"), np.zeros((50, 1000), "int64"), 1)
    np.testing.assert_allclose(loss, 2.0794415, rtol=2e-7)
    x = np.tile(np.array([0, -3e38], "float32"), (40, 1))
    np.testing.assert_allclose(hm.cross_entropy(x, np.ones(40, "int64")), 3e38, rtol=1e-6)


def test_nothing_overflows_between_the_largest_logits():
    x = np.array([[3e38, -3e38, 0]], "float32")
    assert np.isfinite(assert_loss_within_bounds(x, np.array([[0.5, 0.25, 0.25]], "float32"))[0])
    assert np.isfinite(assert_scores_within_bounds(x, np.array([1]), temperature=4.0)).all()


def test_no_weight_times_a_masked_class_is_zero():
    x = np.array([0, -INF, 1], "float32")
    loss, gradient = hm.cross_entropy_and_grad(x, np.array([0.5, 0, 0.5], "float32"))
    np.testing.assert_allclose([loss, *gradient], [0.8132617, -0.2310586, 0, 0.2310586], rtol=5e-7)
    assert hm.cross_entropy(x, 1, weight=np.array([1, 0, 1], "float32"), reduction="sum") == 0
    assert hm.cross_entropy(x, 1) == INF


def test_a_masked_class_adds_no_entropy():
    got = hm.log_prob_and_entropy(np.array([0, 2, -INF], "float32"), 1, temperature=2)
    np.testing.assert_allclose(got, [-0.3132617, 0.5822031], rtol=3e-7)


@pytest.mark.parametrize(("loop", "dtype"), MIXES[::2])
def test_special_rows_stay_apart_and_ignored_ones_vanish(loop, dtype):
    shape, axis = ALL_LOOPS[loop]
    for special in (NAN, INF, -INF):
        x, target = logits(shape, dtype), labels(shape, axis, ignored=0)
        rows = np.moveaxis(x, axis, -1)
        first, second = (np.unravel_index(each, target.shape) for each in (0, 1))
        for row in (first, second):
            rows[row][... if special == -INF else -1] = special
        target[second] = -100
        loss, gradient = assert_loss_within_bounds(x, target, axis=axis, reduction="none")
        assert np.isnan(loss).sum() == np.isnan(loss[first]) == 1
        assert loss[second] == 0 and not np.moveaxis(gradient, axis, -1)[second].any()
        assert [each[second] for each in assert_scores_within_bounds(x, target, axis=axis)] == [0, 0]


def test_a_long_masked_stretch_adds_nothing():
    x = logits((3, 9001), "bfloat16")
    x[0, :8500] = x[1, 100:] = x[2, 4000:8500] = -INF
    assert_scores_within_bounds(x, np.array([9000, 3, 5000]))
    assert_loss_within_bounds(x, stored(np.isfinite(x) / 1000, "bfloat16"), reduction="none")


def test_the_mean_over_no_rows_is_nan_with_no_gradient():
    loss, gradient = hm.cross_entropy_and_grad(logits((3, 11), "float32"), np.full(3, 5), ignore_index=5)
    assert np.isnan(loss) and not gradient.any()


@pytest.mark.parametrize(("shape", "axis"), [((0, 5), 1), ((2, 0, 4), 2), ((2, 0, 4), 0), ((3, 0), 1)])
def test_empty_logits(shape, axis):
    x, target = np.zeros(shape, "float16"), np.full(np.delete(shape, axis), -100)
    loss, gradient = hm.cross_entropy_and_grad(x, target, axis, label_smoothing=0.1)
    assert np.isnan(loss) and (gradient.shape, gradient.dtype) == (shape, x.dtype)
    assert hm.cross_entropy(x, target, axis, reduction="sum") == 0
    for each in (*hm.log_prob_and_entropy(x, target, axis), hm.entropy(x, axis)):
        assert_same_bits(each, np.zeros(target.shape, "float32"))


def test_a_sliced_view_and_strided_labels_give_the_bits_of_packed_ones():
    x, target = logits((3, 8, 301), "float16"), labels((3, 8, 301), 2)
    scales = logits((7, 3), "float32").T
    got = assert_loss_within_bounds(x[:, :-1], target[:, 1:], reduction="none", grad_scale=scales)
    packed = hm.cross_entropy_and_grad(
        x[:, :-1].copy(), target[:, 1:].copy(), reduction="none", grad_scale=scales.copy()
    )
    for each, expected in zip(got, packed, strict=True):
        assert_same_bits(each, expected)
    assert_loss_within_bounds(x[::-1, :, ::2], target[::-1] // 2, ignore_index=-50)
    assert_loss_within_bounds(x.transpose(2, 1, 0), target.T.copy(), axis=0)


def test_a_rows_bits_do_not_depend_on_threads_or_other_rows(threads):
    x, target = logits((3, 200_003), "bfloat16"), np.array([7, 100_000, 200_002])
    results = []
    for count, rows in [(1, slice(None)), (2, slice(None)), (3, slice(2, None))]:
        threads(count)
        both = hm.cross_entropy_and_grad(x[rows], target[rows], reduction="none")
        results.append([each[-1] for each in (*both, *hm.log_prob_and_entropy(x[rows], target[rows]))])
    for first, *others in zip(*results, strict=True):
        assert all(first.tobytes() == other.tobytes() for other in others)
    assert_judged_right(both[1], "cross_entropy_grad", x[2:], target[2:], reduction="none")


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint64"])
def test_any_integer_type_holds_targets(dtype):
    x, target = logits((75, 11), "float32"), labels((75, 11), 1)
    got = hm.cross_entropy(x, np.where(target < 0, 255, target).astype(dtype), ignore_index=255)
    assert_same_bits(got, hm.cross_entropy(x, target))


def test_the_gradient_is_scaled_before_it_is_rounded():
    x, target = logits((19, 301), "float16", 6), labels((19, 301), 1)
    assert_loss_within_bounds(x, target, grad_scale=65536.0)
    for dtype in ("float32", "float64"):
        loss, gradient = assert_loss_within_bounds(x, target, grad_dtype=dtype)
        assert (loss.dtype, gradient.dtype) == ("float32", dtype)


@pytest.mark.libraries("numpy")
def test_lists_and_one_hot_booleans():
    expected = np.log(1 + np.e)
    assert hm.cross_entropy([[1, 2]], [0]) == pytest.approx(expected, 1e-15)
    assert hm.cross_entropy([[1, 2]], [[True, False]]) == pytest.approx(expected, 1e-15)
    swapped = np.array([[1, 2]], ">f8")
    assert hm.cross_entropy_and_grad(swapped, np.array([0], ">i4"))[0] == pytest.approx(expected, 1e-15)


@pytest.mark.parametrize("convert", [list, np.int64, np.int32, np.int8])
@pytest.mark.parametrize("target", [[[0], [5], [-100]], [[1, 0], [0, 1]]])
def test_integers_in_the_logits_shape_are_not_read_as_probabilities(target, convert):
    x = np.zeros(np.shape(target), "float32")
    for function in (hm.cross_entropy, hm.cross_entropy_and_grad, hm.reference.cross_entropy):
        with pytest.raises(ValueError, match="target holds integers"):
            function(x, convert(target))


@pytest.mark.parametrize("bad", [4, -3, 2**32 + 1])
def test_a_class_out_of_range_is_refused(bad):
    for function in (hm.cross_entropy, hm.log_prob):
        with pytest.raises(IndexError, match=rf"at \(1,\) is {bad}, but there are 4 classes"):
            function(np.zeros((2, 4), "float32"), np.array([1, bad]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": 2}, AxisError, "axis 2"),
        ({"axis": (0, 1)}, TypeError, "one int"),
        ({"axis": None}, TypeError, "one int"),
        ({"target": np.array([0, 1, 2])}, ValueError, r"target has shape \(3,\).*must have shape \(2,\)"),
        ({"target": np.array([[0], [1]])}, ValueError, r"class indices of shape \(2,\), or probabilities"),
        ({"target": np.array([0.0, 1.0])}, TypeError, "target holds .*float64 data"),
        ({"target": np.array([True, False])}, TypeError, "target holds .*bool"),
        ({"target": np.ones((2, 4)), "ignore_index": 1}, ValueError, "ignore_index is 1, but target holds prob"),
        ({"weight": np.ones(3)}, ValueError, r"weight has shape \(3,\)"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index is 1.5"),
        ({"reduction": "average"}, ValueError, "reduction is 'average'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"z_loss": NAN}, ValueError, "z_loss is nan"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"grad_scale": INF}, ValueError, "grad_scale is inf"),
        ({"grad_scale": np.ones(2)}, ValueError, r"grad_scale has shape \(2,\)"),
        ({"grad_dtype": "int8"}, TypeError, "grad_dtype is 'int8'"),
        ({"logits": np.zeros((2, 4), complex)}, TypeError, "logits holds .*complex"),
        ({"logits": np.zeros(())}, AxisError, "0-d logits"),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        hm.cross_entropy_and_grad(**{"logits": np.zeros((2, 4)), "target": np.array([0, 1]), **options})
