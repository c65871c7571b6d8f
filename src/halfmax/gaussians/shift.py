"""How far half precision would move a fit, in sigmas of the fitted parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from halfmax.core.formats import Array
from halfmax.core.memory import require_memory
from halfmax.gaussians.api import chi2, render
from halfmax.gaussians.problem import Problem, checked_options, numpy_argument, numpy_problem
from halfmax.verify.arrays import as_numpy

STEP = 0.01
"""A finite difference changes no mean or covariance by more than this fraction of its Gaussian's size."""
MIN_EIGENVALUE = 1e-8
"""Smaller eigenvalues of the normalised Fisher matrix are lost in float32's rounding, and count as 0."""

_COMPUTES = ("float32", "float16")
_NAMES = ("flux", "mean", "cov", "background")


class Shift(NamedTuple):
    bound: Any
    """For each image, the most sigmas by which rounding the model to float16 can move any parameter of any fit."""
    parameters: Array | None
    """For each parameter in `jacobian`: its signed shift in sigmas, in a fit to all the images at once."""


def half_precision_shift(
    flux: Any,
    mean: Any,
    cov: Any,
    data: Any,
    ierr: Any,
    *,
    jacobian: Sequence[Any] | None = None,
    background: Any = 0.0,
    origin: Any = (0, 0),
    pixel: str = "integrated",
    cutoff: float = 6.0,
) -> Shift:
    """How many sigmas a fit near these Gaussians would move if `compute` were "float16", to first order.

    The arguments are those of `chi2`. Tensors are computed on their own device, and the results are NumPy's.

    Args:
        jacobian: the derivatives of (flux, mean, cov), and optionally of background, by your P parameters. Each
            has the shape of `chi2`'s derivative by the same argument, after a first axis of length P.

    >>> float(hm.gaussians.half_precision_shift([100], [[4, 4]], [np.eye(2)], np.zeros((9, 9)), 1.0).bound) < 0.05
    True
    """
    given = dict(flux=flux, mean=mean, cov=cov, origin=origin, background=background, data=data, ierr=ierr)
    problem = numpy_problem(given, None, checked_options(pixel, cutoff, "float32"))
    shape, settings = (problem.height, problem.width), dict(origin=origin, pixel=pixel, cutoff=cutoff)
    arguments = flux, mean, cov, data, ierr
    results = (chi2(*arguments, background=background, compute=each, **settings) for each in _COMPUTES)
    single, half = ([as_numpy(gradient, "a result") for gradient in each[1:]] for each in results)
    fluxes = problem.restored(problem.flux)
    exact, rounded = (_wide_render(fluxes, mean, cov, shape, compute=each, **settings) for each in _COMPUTES)
    # In sigmas, a parameter's shift is the weighted error's dot product with a unit vector, so at most its norm.
    error = problem.ierr.reshape(*problem.leading, *shape).astype(np.float64) * (rounded - exact)
    bound = np.sqrt((error**2).sum((-2, -1)))
    if jacobian is None:
        return Shift(bound, None)

    slopes = _checked_jacobian(list(jacobian), single)
    pull = sum(np.tensordot(slope, (b - a) / 2, a.ndim) for slope, a, b in zip(slopes, single, half, strict=True))
    covariance = _inverse(_information(problem, slopes))
    return Shift(bound, -(covariance @ pull) / np.sqrt(np.diag(covariance)))


def _wide_render(flux: Array, *others: Any, **options: Any) -> Array:
    """`render` with a float64 result. The total flux is scaled to about 1 meanwhile, so that any units fit float32."""
    unit = np.ldexp(0.5, np.frexp(abs(flux).sum(-1, keepdims=True))[1])
    return as_numpy(render(flux / unit, *others, **options), "a result") * unit[..., None]


def _checked_jacobian(jacobian: list[Any], gradients: list[Array]) -> list[Array]:
    if len(jacobian) not in (3, 4):
        raise ValueError(f"jacobian has {len(jacobian)} members; accepted: (flux, mean, cov), or with background too")
    slopes = [numpy_argument(each, "jacobian") for each in jacobian]
    count = slopes[0].shape[:1] or (1,)
    slopes = [*slopes, np.zeros(count + gradients[3].shape)][:4]
    for name, slope, gradient in zip(_NAMES, slopes, gradients, strict=True):
        if slope.shape != count + gradient.shape:
            raise ValueError(f"the jacobian of {name} has shape {slope.shape}; it must be {count + gradient.shape}")
        if not np.isfinite(slope).all():
            raise ValueError(f"the jacobian of {name} is not finite")
    return slopes


def _information(problem: Problem, slopes: list[Array]) -> Array:
    """Fisher's matrix, from the derivative of each image by each parameter."""
    count, images = len(slopes[0]), len(problem.flux)
    flat = [each.reshape(count, images, *each.shape[1 + len(problem.leading) :]) for each in slopes]
    require_memory(16 * count * problem.height * problem.width, f"a jacobian of {count} parameters")
    information = np.zeros((count, count))
    for image in range(images):
        rows = np.empty((count, problem.height * problem.width))
        for parameter, row in enumerate(rows):
            d_model = _d_model(problem, image, *(each[parameter, image] for each in flat))
            row[:] = (problem.ierr[image] * d_model).ravel()
        information += rows @ rows.T
    return information


def _d_model(problem: Problem, image: int, d_flux: Array, d_mean: Array, d_cov: Array, d_background: Array) -> Array:
    flux, mean, cov = problem.flux[image], problem.mean[image] - problem.origin[image], problem.cov[image]

    def drawn(chosen: Array, flux: Array, mean: Array, cov: Array) -> Array:
        shape, settings = (problem.height, problem.width), problem.options._asdict()
        return _wide_render(flux[chosen], mean[chosen], cov[chosen], shape, **settings)

    result = drawn(d_flux != 0, d_flux, mean, cov) + d_background
    inverse = np.linalg.inv(cov)
    rates = np.sqrt(np.einsum("ki,kij,kj->k", d_mean, inverse, d_mean)) + abs(inverse @ d_cov).sum((1, 2))
    if rates.any():
        step = STEP / rates.max()
        ahead, behind = (drawn(rates > 0, flux, mean + each * d_mean, cov + each * d_cov) for each in (step, -step))
        result += (ahead - behind) / (2 * step)
    return result


def _inverse(information: Array) -> Array:
    scales = np.sqrt(np.diag(information))
    if not scales.all():
        raise ValueError(f"parameter {np.argmin(scales)} of the jacobian changes no pixel that counts; leave it out")
    values, vectors = np.linalg.eigh(information / np.outer(scales, scales))
    if (values < MIN_EIGENVALUE).any():
        culprits = np.flatnonzero(abs(vectors[:, 0]) > 0.1 * abs(vectors[:, 0]).max()).tolist()
        raise ValueError(f"the data cannot tell parameters {culprits} of the jacobian apart; leave one of them out")
    return (vectors / values) @ vectors.T / np.outer(scales, scales)
