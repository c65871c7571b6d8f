"""`render` and `chi2` in float64: slow, dense, and in terms of the inverse covariance, unlike the kernels."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from halfmax.core.formats import Array
from halfmax.core.memory import require_memory
from halfmax.gaussians import rules
from halfmax.gaussians.problem import Chi2, Problem, check_values, checked_options, numpy_problem

__all__ = ["chi2", "render"]

_BYTES_PER_PIXEL = 200


class _Term(NamedTuple):
    """One Gaussian of unit flux in every image, sampled at one place in each pixel. Axes: image, y, x."""

    gaussian: int
    weight: Array
    """The share of the pixel that this sample stands for."""
    d_weight: Array
    """Its derivative by the covariance."""
    inverse: Array
    laplacian: float
    v: Array
    """inverse @ (sample - mean)."""
    density: Array
    h: Array
    """The mean over the sub-pixel, relative to the value at its centre."""


def render(
    flux: Any, mean: Any, cov: Any, shape: Any, *, origin: Any = (0, 0), pixel: str = "integrated", cutoff: float = 6.0
) -> Array:
    """What `gaussians.render` approximates."""
    problem = _checked({"flux": flux, "mean": mean, "cov": cov, "origin": origin}, shape, pixel, cutoff)
    return problem.restored(_model(problem))


def chi2(
    flux: Any,
    mean: Any,
    cov: Any,
    data: Any,
    ierr: Any,
    *,
    background: Any = 0.0,
    origin: Any = (0, 0),
    pixel: str = "integrated",
    cutoff: float = 6.0,
) -> Chi2:
    """What `gaussians.chi2` approximates."""
    given = dict(flux=flux, mean=mean, cov=cov, origin=origin, background=background, data=data, ierr=ierr)
    problem = _checked(given, None, pixel, cutoff)
    weights = problem.ierr.astype(np.float64)
    signal = np.where(weights == 0, 0, problem.data.astype(np.float64)) - problem.background[:, None, None]
    residual = weights * (signal - _model(problem))
    d_model = -2 * weights * residual
    results = (residual**2).sum((1, 2)), *_gradients(problem, d_model), d_model.sum((1, 2))
    return Chi2(*map(problem.restored, results))


def _checked(given: dict[str, Any], shape: Any, pixel: str, cutoff: float) -> Problem:
    problem = numpy_problem(given, shape, checked_options(pixel, cutoff, "float32"))
    require_memory(len(problem.flux) * problem.height * problem.width * _BYTES_PER_PIXEL, "the reference")
    check_values(problem)
    return problem


def _model(problem: Problem) -> Array:
    model = np.zeros((len(problem.flux), problem.height, problem.width))
    for term in _terms(problem):
        model += (problem.flux[:, term.gaussian] * term.weight)[:, None, None] * term.density * term.h
    return model


def _gradients(problem: Problem, d_model: Array) -> tuple[Array, Array, Array]:
    d_flux, d_mean, d_cov = (np.zeros(each.shape) for each in (problem.flux, problem.mean, problem.cov))
    for index, weight, d_weight, inverse, laplacian, v, density, h in _terms(problem):
        flux, u = problem.flux[:, index], d_model * density
        u_h = u * h
        total, plain = u_h.sum((1, 2)), u.sum((1, 2))
        first = np.einsum("nyx,nyxi->ni", u_h, v) - 2 * laplacian * np.einsum("nij,nyx,nyxj->ni", inverse, u, v)
        # A Gaussian's derivative by its covariance is half its second derivative by position.
        cross = inverse @ _outer_sum(u, v)
        second = _outer_sum(u_h, v) - total[:, None, None] * inverse
        second += 2 * laplacian * (plain[:, None, None] * inverse @ inverse - cross - cross.mT)
        d_flux[:, index] += weight * total
        d_mean[:, index] += (flux * weight)[:, None] * first
        d_cov[:, index] += (flux * weight / 2)[:, None, None] * second + (flux * total)[:, None, None] * d_weight
    return d_flux, d_mean, (d_cov + d_cov.mT) / 2


def _outer_sum(u: Array, v: Array) -> Array:
    return np.einsum("nyxi,nyxj->nij", u[..., None] * v, v)


def _terms(problem: Problem) -> Iterator[_Term]:
    pixels = np.stack(np.meshgrid(np.arange(problem.width), np.arange(problem.height)), axis=-1)
    is_point = problem.options.pixel == "point"
    for index in range(problem.flux.shape[1]):
        cov = (problem.cov[:, index] + problem.cov[:, index].mT) / 2
        inverse, area = np.linalg.inv(cov), 2 * np.pi * np.sqrt(np.linalg.det(cov))[:, None, None]
        centre, trace = problem.mean[:, index] - problem.origin, np.einsum("nii->n", inverse)[:, None, None]
        for level, weight, d_weight in _levels(cov, (1,) if is_point else rules.LEVELS):
            laplacian = 0.0 if is_point else 1 / (24 * level**2)
            for offset in product((np.arange(level) + 0.5) / level - 0.5, repeat=2):
                # Clipped so that a mean however distant cannot overflow; it stays beyond every cutoff.
                d = np.clip(pixels + offset - centre[:, None, None], -1e50, 1e50)
                v = d @ inverse[:, None]
                y = np.einsum("...i,...i", d, v)
                density = np.where(y <= problem.options.cutoff * problem.options.cutoff, np.exp(-y / 2), 0) / area
                h = 1 + laplacian * (np.einsum("...i,...i", v, v) - trace)
                yield _Term(index, weight / level**2, d_weight / level**2, inverse, laplacian, v, density, h)


def _levels(cov: Array, levels: tuple[int, ...]) -> Iterator[tuple[int, Array, Array]]:
    """The levels in use, with their weights, which add to 1, and the weights' derivatives."""
    variances, axes = np.linalg.eigh(cov)
    coarser, d_coarser = np.zeros(len(cov)), np.zeros(cov.shape)
    for level in levels:
        rate = level**2 / (rules.RESOLVED - rules.FADED)
        t = np.clip(rate * (variances - rules.FADED / level**2), 0, 1)
        if level == levels[-1]:
            t = np.ones_like(t)
        step, slope = t * t * (3 - 2 * t), 6 * t * (1 - t) * rate
        so_far, d_so_far = step.prod(-1), (axes * (slope * step[:, ::-1])[:, None]) @ axes.mT
        if (so_far != coarser).any():
            yield level, so_far - coarser, d_so_far - d_coarser
        coarser, d_coarser = so_far, d_so_far
