"""What half precision does to a fit, found by fitting, and as `half_precision_shift` predicts it."""

import numpy as np
import pytest
import torch
from gaussians.scenes import covariances

from halfmax import gaussians
from halfmax.gaussians import reference

SHAPE, ORIGIN = (40, 40), (29_000, 3_000)

# The parameters are the flux, x, y, the covariance's xx, xy and yy, and the background.
JACOBIAN = (
    np.eye(7)[:, [0]],
    np.eye(7)[:, [[1, 2]]],
    np.eye(7)[:, [[[3, 4], [4, 5]]]],
    np.eye(7)[:, 6],
)


def unpacked(parameters):
    return [np.tensordot(parameters, each, 1) for each in JACOBIAN]


def star(major, minor, signal_to_noise, seed):
    """Its parameters, data with noise 1, and the parameters' covariance."""
    rng = np.random.default_rng(seed)
    cov = covariances(major, minor, rng.uniform(0, np.pi))
    parameters = np.array([1, *(np.add(ORIGIN, 20) + rng.uniform(-0.5, 0.5, 2)), *cov.flat[[0, 1, 3]], 0])

    def model(parameters):
        *own, background = unpacked(parameters)
        return reference.render(*own, SHAPE, origin=ORIGIN) + background[..., None, None]

    parameters[0] = signal_to_noise / np.linalg.norm(model(parameters))
    slopes = (model(parameters + 1e-5 * np.eye(7)) - model(parameters - 1e-5 * np.eye(7))).reshape(7, -1) / 2e-5
    return parameters, model(parameters) + rng.normal(size=SHAPE), np.linalg.inv(slopes @ slopes.T)


def fitted(parameters, data, covariance, functions, **options):
    for _ in range(8):
        *own, background = unpacked(parameters)
        gradients = functions.chi2(*own, data, 1.0, background=background, origin=ORIGIN, **options)[1:]
        gradient = sum(np.tensordot(slope, each, each.ndim) for slope, each in zip(JACOBIAN, gradients, strict=True))
        parameters = parameters - covariance @ gradient / 2
    return parameters


@pytest.mark.parametrize(("major", "minor"), [(0.9, 0.9), (1.5, 1.2), (5, 3), (27, 0.9), (0.7, 0.5)])
def test_at_signal_to_noise_100_no_parameter_moves_by_a_twentieth_of_a_sigma(major, minor):
    for seed in range(3):
        truth, data, covariance = star(major, minor, 100, seed)
        exact = fitted(truth, data, covariance, reference)
        for compute, limit in [("float32", 1e-3), ("float16", 0.05)]:
            moved = fitted(truth, data, covariance, gaussians, compute=compute) - exact
            assert np.abs(moved / np.sqrt(np.diag(covariance))).max() < limit


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_the_prediction_is_the_step_that_a_fit_takes(convert):
    truth, data, covariance = star(2, 1.3, 5000, 0)
    own = [convert(each) for each in unpacked(truth)[:3]]
    shift = gaussians.half_precision_shift(*own, data, 1.0, jacobian=JACOBIAN, origin=ORIGIN)
    single, half = (
        gaussians.chi2(*unpacked(truth)[:3], data, 1.0, origin=ORIGIN, compute=each)[1:]
        for each in ("float32", "float16")
    )
    change = sum(np.tensordot(slope, b - a, a.ndim) for slope, a, b in zip(JACOBIAN, single, half, strict=True))
    np.testing.assert_allclose(shift.parameters, -covariance @ change / 2 / np.diag(covariance) ** 0.5, atol=1e-3)
    assert 0.05 < np.abs(shift.parameters).max() < shift.bound < 5


def test_the_bound_is_for_each_image_and_grows_with_the_signal():
    truth, data, _ = star(2, 1.3, 100, 0)
    flux, mean, cov, _ = unpacked(truth)
    ierr = np.array([1, 8, 0])[:, None, None]
    bound, parameters = gaussians.half_precision_shift(flux, mean, cov, [data] * 3, ierr, origin=ORIGIN)
    assert parameters is None and 0.005 < bound[0] < 0.05
    np.testing.assert_allclose(bound, bound[0] * ierr.ravel())


def test_four_equal_exposures_double_the_shift_in_sigmas():
    truth, data, _ = star(2, 1.3, 100, 0)
    shifts = [
        gaussians.half_precision_shift(*unpacked(truth)[:3], images, 1.0, jacobian=jacobian, origin=ORIGIN).parameters
        for images, jacobian in [(data, JACOBIAN), ([data] * 4, [np.stack([j] * 4, 1) for j in JACOBIAN])]
    ]
    np.testing.assert_allclose(shifts[1], 2 * shifts[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("jacobian", "message"),
    [
        (JACOBIAN[:2], "jacobian has 2 members"),
        (JACOBIAN[:3], "parameter 6 of the jacobian changes no pixel"),
        ([each[[0, 1, 2, 1]] for each in JACOBIAN], r"cannot tell parameters \[1, 3\]"),
        ([JACOBIAN[0], JACOBIAN[0], JACOBIAN[2]], r"jacobian of mean has shape \(7, 1\); it must be \(7, 1, 2\)"),
        ([each * np.nan for each in JACOBIAN], "jacobian of flux is not finite"),
    ],
)
def test_a_bad_jacobian(jacobian, message):
    truth, data, _ = star(2, 1.3, 100, 0)
    with pytest.raises(ValueError, match=message):
        gaussians.half_precision_shift(*unpacked(truth)[:3], data, 1.0, jacobian=jacobian, origin=ORIGIN)


@pytest.mark.parametrize("unit", [2.0**-200, 2.0**200])
def test_the_shift_does_not_depend_on_the_units(unit):
    parameters, data, _ = star(1.5, 1.2, 1000, 0)
    flux, mean, cov, _ = unpacked(parameters)
    plain, scaled = (
        gaussians.half_precision_shift(flux * each, mean, cov, data * each, 1 / each, origin=ORIGIN, jacobian=JACOBIAN)
        for each in (1.0, unit)
    )
    assert scaled.bound == pytest.approx(plain.bound, rel=1e-6)
    np.testing.assert_allclose(scaled.parameters, plain.parameters, atol=0.01 * plain.bound)
