"""Makes the float32 kernels right in any units.

A back end flags each image whose numbers came near either end of float32's range. Those images are computed again
here. Both `render` and its derivative are linear, so their inputs can be scaled by a power of two into the middle
of the range, and the rest is done in float64.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from halfmax.gaussians import rules
from halfmax.gaussians.problem import Problem, raise_bad_value

FLUX_BOOST = 2.0**90
"""The total flux of a rescaled image. It is large to leave room below it for faint and very wide Gaussians."""


class Backend(Protocol):
    """`render` and `chi2` return one more array than their results: for each image, whether to compute it again."""

    def render(self, problem: Problem) -> Sequence[Any]: ...
    def chi2(self, problem: Problem) -> Sequence[Any]: ...
    def pull_back(self, problem: Problem, d_model: Any) -> Sequence[Any]: ...


def render(backend: Backend, problem: Problem) -> Sequence[Any]:
    *results, redo = backend.render(problem)
    return _redone(results, redo, problem, lambda images, _: [_wide_model(backend, images)])


def chi2(backend: Backend, problem: Problem) -> Sequence[Any]:
    def compute(images: Problem, _: Any) -> Sequence[Any]:
        xp = problem.xp
        ierr, data = (xp.asarray(each, dtype=xp.float64) for each in (images.ierr, images.data))
        signal = xp.where(ierr == 0, 0, data) - images.background[:, None, None]
        residual = ierr * (signal - _wide_model(backend, images))
        unit = _unit(xp, residual)
        d_model = -2 * ierr * (residual / unit[:, None, None])
        gradients = _wide_gradients(backend, images, d_model, unit)
        results = (residual * residual).sum((1, 2)), *gradients, d_model.sum((1, 2)) * unit
        if (ierr < 0).any() or not all(xp.isfinite(each).all() for each in (*results, images.background)):
            raise_bad_value(problem)
        return results

    *results, redo = backend.chi2(problem)
    return _redone(results, redo, problem, compute)


def pull_back(backend: Backend, problem: Problem, d_model: Any) -> Sequence[Any]:
    def compute(images: Problem, chosen: Any) -> Sequence[Any]:
        weights = problem.xp.asarray(d_model[chosen], dtype=problem.xp.float64)
        return _wide_gradients(backend, images, weights, problem.xp.ones_like(images.origin[:, 0]))

    d_flux, d_mean, d_cov = results = backend.pull_back(problem, d_model)
    size = abs(d_flux).sum(1)
    is_safe = (size > rules.SAFE_SMALL) & (size + abs(d_mean).sum((1, 2)) + abs(d_cov).sum((1, 2, 3)) < math.inf)
    return _redone(results, ~is_safe, problem, compute)


def _redone(results: Sequence[Any], redo: Any, problem: Problem, compute: Callable[..., Any]) -> Sequence[Any]:
    """The results, with those of the flagged images replaced by `compute(those images, their mask)`."""
    if redo.any():
        chosen = redo != 0
        with np.errstate(all="ignore"):
            for result, better in zip(results, compute(problem.mapped(lambda each: each[chosen]), chosen), strict=True):
                result[chosen] = better if isinstance(better, np.ndarray) else better.to(result.dtype)
    return results


def _wide_model(backend: Backend, problem: Problem) -> Any:
    """The model in float64, drawn with its fluxes scaled into float32's range."""
    unit = _unit(problem.xp, problem.flux[:, None])
    model, _ = backend.render(problem._replace(flux=problem.flux / unit[:, None] * FLUX_BOOST))
    return problem.xp.asarray(model, dtype=problem.xp.float64) / FLUX_BOOST * unit[:, None, None]


def _wide_gradients(backend: Backend, problem: Problem, d_model: Any, factor: Any) -> Sequence[Any]:
    """The derivatives by flux, mean and cov, where that by the model is `d_model` times each image's `factor`."""
    unit, at_unit_flux = _unit(problem.xp, d_model), problem._replace(flux=problem.xp.ones_like(problem.flux))
    d_flux, d_mean, d_cov = backend.pull_back(at_unit_flux, d_model / unit[:, None, None])
    scale = problem.flux * unit[:, None] * factor[:, None]
    return d_flux * unit[:, None] * factor[:, None], d_mean * scale[..., None], d_cov * scale[..., None, None]


def _unit(xp: Any, images: Any) -> Any:
    """For each image, a power of two near the sum of its magnitudes."""
    return 2.0 ** xp.floor(xp.log2(abs(images).sum((1, 2)))).clip(-1022, 1022)
