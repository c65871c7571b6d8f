"""Mixtures to test on, and the checks that hold on every back end."""

import numpy as np

from halfmax import gaussians
from halfmax.gaussians import reference

MODEL_ERROR = {"float32": 1e-5, "float16": 2e-3}
"""Relative to the peak."""
GRADIENT_ERROR = {"float32": 1e-4, "float16": 1e-2}
"""Relative to the largest derivative of the same kind."""
COMPUTES = list(MODEL_ERROR)


def covariances(major, minor, angle):
    major, minor, angle = np.broadcast_arrays(major, minor, angle)
    axes = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], -1).reshape(*angle.shape, 2, 2)
    return (axes * np.stack([major, minor], -1)[..., None, :] ** 2) @ axes.mT


def mixture(counts, shape, sigmas=(0.9, 6), seed=0):
    """(flux, mean, cov), where `counts` is the leading axes and then K. The fluxes have both signs."""
    rng = np.random.default_rng(seed)
    major, minor = np.exp(rng.uniform(*np.log(sigmas), (2, *counts)))
    flux = rng.uniform(20, 60, counts) * major * minor * rng.choice([1, 1, -1], counts)
    mean = rng.uniform(0, 1, (*counts, 2)) * shape[::-1] - 0.5
    return flux, mean, covariances(major, minor, rng.uniform(0, np.pi, counts))


def observed(model, seed=1):
    """(data, ierr) that the model fits badly, so that every derivative is large."""
    rng = np.random.default_rng(seed)
    data = 0.5 * model + rng.normal(1, 2, model.shape)
    return data.astype("float32"), rng.uniform(0.5, 2, model.shape).astype("float32")


def assert_close(found, expected, tolerance, axes=None):
    found = np.asarray(found)
    assert found.shape == np.shape(expected)
    error, scale = (np.abs(each).max(axes, initial=0) for each in (found - expected, expected))
    assert np.all(error <= tolerance * scale), f"{np.max(error / scale):.2g} exceeds {tolerance}"


def assert_chi2_close(found, expected, compute="float32"):
    assert_close(found.value, expected.value, MODEL_ERROR[compute])
    for own, exact in zip(found[1:], expected[1:], strict=True):
        assert_close(own, exact, GRADIENT_ERROR[compute])


def assert_follows_reference(parameters, shape, compute="float32", functions=gaussians, **options):
    model = reference.render(*parameters, shape, **options)
    assert_close(functions.render(*parameters, shape, compute=compute, **options), model, MODEL_ERROR[compute])
    arguments = *parameters, *observed(model)
    found = functions.chi2(*arguments, background=0.25, compute=compute, **options)
    assert_chi2_close(found, reference.chi2(*arguments, background=0.25, **options), compute)


def assert_accurate_at_extremes(compute, count, side, functions=gaussians):
    """Coordinates to 30,000, fluxes from 1e-9 to 1e4 and axis ratios to 30, one Gaussian an image."""
    rng = np.random.default_rng(2)
    origin, minor = rng.integers(0, 30_000, (count, 2)), np.geomspace(0.85, 12, count)[:, None]
    flux = rng.permutation(np.geomspace(1e-9, 1e4, count))[:, None]
    mean = origin[:, None] + rng.uniform(0.2, 0.8, (count, 1, 2)) * side
    cov = covariances(minor * np.resize([30, 1, 30, 4], (count, 1)), minor, rng.uniform(0, np.pi, (count, 1)))
    found = functions.render(flux, mean, cov, (side, side), origin=origin, compute=compute)
    assert_close(found, reference.render(flux, mean, cov, (side, side), origin=origin), MODEL_ERROR[compute], (1, 2))


def assert_masks_hide_anything(shape, functions=gaussians):
    parameters = mixture((2, 3), shape)
    data, ierr = observed(reference.render(*parameters, shape))
    ierr[0, : shape[0] // 2 + 3] = ierr[1, :, shape[1] // 3 :] = ierr[:, -2:] = ierr[:, ::5, ::3] = 0
    expected = reference.chi2(*parameters, data, ierr)
    data[ierr == 0] = np.resize([np.nan, np.inf, -3e38], (ierr == 0).sum())
    assert_chi2_close(functions.chi2(*parameters, data, ierr), expected)
    assert not any(np.any(each) for each in functions.chi2(*parameters, data, 0 * ierr))


UNITS = [(1, 1), (1e-20, 1), (1e-28, 1e28), (1e-39, 1e31), (1e20, 1e-30), (1e-9, 1e9), (1e25, 1e-25), (1e25, 1)]
UNITS += [(1, 1e-50), (1, 1e50), (1e-140, 1), (1e140, 1), (1e-280, 1e280), (1e280, 1e-280), (1e150, 1e-250)]
"""Of the flux, data and background; and of ierr."""


def assert_any_units(compute, functions=gaussians):
    """One scene as an image in each pair of units, so that some images need rescaling and their neighbours do not."""
    flux, mean, cov = mixture((3,), (12, 14))
    model = reference.render(flux, mean, cov, (12, 14))
    data, ierr = observed(model)
    ierr[3, 4], data[3, 4] = 0, np.nan
    unit, weight = np.array(UNITS).T
    images = unit[:, None, None] * data, weight[:, None, None] * ierr
    found = functions.chi2(unit[:, None] * flux, mean, cov, *images, background=unit / 4, compute=compute)
    plain, both = reference.chi2(flux, mean, cov, data, ierr, background=0.25), unit * weight
    for image, scales in enumerate(zip(both**2, both * weight, both**2, both**2, both * weight, strict=True)):
        expected = plain._make(each * scale for each, scale in zip(plain, scales, strict=True))
        assert_chi2_close(plain._make(each[image] for each in found), expected, compute)

    unit = np.array([1e-39, 1e-37, 1e-20, 1, 1e36])
    found = functions.render(unit[:, None] * flux, mean, cov, (12, 14), compute=compute)
    assert_close(found, unit[:, None, None] * model, MODEL_ERROR[compute], (1, 2))


def assert_a_tiny_ierr_does_not_mask(functions=gaussians):
    """Each image is ordinary but for one pixel, which outweighs the rest although float32 takes its ierr for 0."""
    parameters = mixture((2,), (5, 6))
    data, ierr = (np.stack([each] * 2).astype("float64") for each in observed(reference.render(*parameters, (5, 6))))
    data[:, 0, 5], ierr[:, 0, 5] = [1e45, 1e70], [1e-40, 1e-60]
    for weights in (ierr, ierr[0].astype("float32")):
        found, expected = (each.chi2(*parameters, data, weights).value for each in (functions, reference))
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def assert_accurate_far_along_a_needle(angle, functions=gaussians):
    mean = 20.3 + 9000 * np.array([np.cos(angle), np.sin(angle)])
    assert_follows_reference(([1e6], [mean], [covariances(1e4, 0.9, angle)]), (40, 40), functions=functions)


def with_fault(name, index, value):
    """The arguments of `chi2` for 2 x 2 images of 3 Gaussians, with one entry replaced."""
    arguments = dict(zip(["flux", "mean", "cov"], mixture((2, 2, 3), (5, 6)), strict=True))
    arguments |= {"data": np.ones((2, 2, 5, 6)), "ierr": np.ones((2, 2, 5, 6)), "background": np.zeros((2, 2))}
    arguments[name][index] = value
    return arguments


FAULTS = [
    ("cov", (1, 0, 2), [[1, 2], [2, 1]], r"cov\[1, 0, 2\] is \[\[1.0, 2.0\], \[2.0, 1.0\]\]; .* positive definite"),
    ("cov", (0, 1, 0), -np.eye(2), r"cov\[0, 1, 0\] .* positive definite"),
    ("cov", (0, 1, 0), 0, r"cov\[0, 1, 0\] .* positive definite"),
    ("cov", (0, 1, 1, 0, 1), np.nan, r"cov\[0, 1, 1\] .* finite"),
    ("cov", (0, 0, 1), covariances(3, 0.099, 0.7), r"cov\[0, 0, 1\] .* minor-axis sigma of at least 0.1 "),
    ("cov", (0, 0, 1), 1e200 * np.eye(2), r"cov\[0, 0, 1\] .* major-axis sigma"),
    ("cov", (0, 0, 1), [[2, 0], [1, 2]], r"cov\[0, 0, 1\] .* symmetric"),
    ("flux", (1, 1, 2), np.nan, r"flux\[1, 1, 2\] is nan"),
    ("flux", (1, 1, 2), -np.inf, r"flux\[1, 1, 2\] is -inf"),
    ("mean", (1, 1, 0, 0), np.inf, r"mean\[1, 1, 0\] .* finite"),
    ("mean", (1, 1, 0, 1), np.nan, r"mean\[1, 1, 0\] .* finite"),
    ("data", (0, 1, 4, 5), np.nan, r"data\[0, 1, 4, 5\] is nan; .* ierr = 0"),
    ("data", (0, 1, 4, 5), 1e200, "too large for float64"),
    ("ierr", (1, 0, 0, 0), np.nan, r"ierr\[1, 0, 0, 0\] is nan"),
    ("ierr", (1, 0, 0, 0), np.inf, r"ierr\[1, 0, 0, 0\] is inf"),
    ("ierr", (1, 0, 3, 2), -999, r"ierr\[1, 0, 3, 2\] is -999"),
    ("ierr", (1, 0, 0, 2), -1e-60, r"ierr\[1, 0, 0, 2\] is -1e-60"),
    ("background", (1, 0), np.nan, r"background\[1, 0\] is nan"),
]
"""An argument, an index, a value that does not belong there, and the error."""
