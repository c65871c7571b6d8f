"""Nothing overflows, underflows or is rounded narrow on the way to a result that its format can hold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import assert_judged_right, assert_loss_within_bounds, stored

import halfmax as hm


@pytest.mark.parametrize("b", [1e-8, 1e5, 0.1, 1e-60, 1e60])
def test_a_number_as_the_weight_is_not_rounded_to_the_inputs_format(b):
    got = hm.logsumexp(np.zeros(1000, "float16"), b=b, dtype="float32")
    assert_allclose(got, np.float32(np.log(1000 * b)), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("dtype", "x", "b"),
    [
        ("float32", [1e9, 1e9], [2.0**100, -1.5 * 2.0**70]),
        ("float32", [1e9, 1e9], [-1.5 * 2.0**70, 2.0**100]),
        ("float32", [-1e9, -1e9], [2.0**-100, -1.5 * 2.0**-70]),
        ("float32", [3e38, 3e38], [-3e38, 1e-30]),
        ("float32", [2e7, 2e7 - 110], [-1e-30, 1e30]),
        ("float32", [1e9, 1e9 - 128], [-1e-30, 1e30]),
        ("float64", [1e19, 1e19], [2.0**900, -1.5 * 2.0**870]),
    ],
)
def test_huge_logits_with_extreme_signed_weights(dtype, x, b):
    x, b = stored(x, dtype), stored(b, dtype)
    value, sign = hm.logsumexp(x, b=b, return_sign=True)
    assert sign == hm.reference.logsumexp(x, b=b, return_sign=True)[1]
    assert_judged_right(value, "logsumexp", x, b=b, return_sign=True)


FAR_APART = np.float32([[3e38, -3e38], [0, 0], [0, 0], [0, 0]])


@pytest.mark.parametrize(
    ("x", "target", "options"),
    [
        (FAR_APART, np.array([1, 0, 0, 0]), {}),
        (FAR_APART, np.array([1, 0, 0, 0]), {"label_smoothing": 0.1}),
        (FAR_APART, np.float32([[0, 1]] * 4), {}),
        (FAR_APART, np.array([1, 0, 0, 0]), {"weight": np.float32([1, 0.25]), "reduction": "none"}),
        (np.float32([[1e38, -1e38]] * 4), np.array([1] * 4), {}),
        (np.float32([[10, 0]] * 4), np.array([1] * 4), {"weight": np.float32([1, 2e38])}),
        (np.float32([[1e20, 0]] * 4), np.array([0] * 4), {"z_loss": 1e-4}),
        (np.float32([[3e19, 0], [0, 0], [0, 0], [0, 0]]), np.array([0] * 4), {"z_loss": 1.0}),
        (np.float64([[1.7e308, -1.7e308], [0, 0], [0, 0], [0, 0]]), np.array([1, 0, 0, 0]), {}),
    ],
)
def test_a_finite_loss_from_terms_beyond_the_range(x, target, options):
    loss, gradient = assert_loss_within_bounds(x, target, **options)
    assert np.isfinite(loss).all() and np.isfinite(gradient).all()
    assert_judged_right(hm.cross_entropy(x, target, **options), "cross_entropy", x, target, **options)


@pytest.mark.parametrize(("x", "z_loss", "grad_scale"), [([3e38] * 4, 1.0, 1.0), ([1e10, 0, 0, 0], 1e30, 2**-40)])
def test_a_finite_gradient_of_an_infinite_z_loss(x, z_loss, grad_scale):
    loss, gradient = assert_loss_within_bounds(np.float32([x]), np.array([1]), z_loss=z_loss, grad_scale=grad_scale)
    assert loss == np.inf and np.isfinite(gradient).all()
