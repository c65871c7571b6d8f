"""Names what is wrong with a call's values. The kernels only set a flag, which is much cheaper."""

from typing import NoReturn

import numpy as np

from halfmax.core.formats import Array
from halfmax.gaussians import rules
from halfmax.gaussians.problem import Problem


def explain(problem: Problem) -> NoReturn:
    """Raise the error for a problem, of NumPy arrays, in which a kernel found a fault."""
    check_values(problem)
    raise ValueError("chi-square or its gradient is too large for float64; check the units of flux and ierr")


def check_values(problem: Problem) -> None:
    with np.errstate(all="ignore"):
        _check_gaussians(problem)
        if problem.data is not None:
            _check_pixels(problem)


def _check_gaussians(problem: Problem) -> None:
    flux, mean, cov = problem.flux, problem.mean, problem.cov
    _require(problem, "flux", np.isfinite(flux), "be finite")
    _require(problem, "mean", np.isfinite(mean).all(-1), "be finite")
    _require(problem, "cov", np.isfinite(cov).all((-2, -1)), "be finite and positive definite")
    xx, xy, yy = cov[..., 0, 0], (cov[..., 0, 1] + cov[..., 1, 0]) / 2, cov[..., 1, 1]
    major, determinant = (xx + yy) / 2 + np.sqrt(((xx - yy) / 2) ** 2 + xy * xy), xx * yy - xy * xy
    _require(problem, "cov", (xx > 0) & ~(determinant <= 0), "be positive definite")
    _require(problem, "cov", major <= rules.MAX_SIGMA**2, f"have a major-axis sigma of at most {rules.MAX_SIGMA:g}")
    asymmetry = cov[..., 0, 1] - cov[..., 1, 0]
    _require(problem, "cov", asymmetry**2 <= rules.MAX_ASYMMETRY**2 * xx * yy, "be symmetric")
    least = f"have a minor-axis sigma of at least {rules.LEAST_SIGMA[problem.options.pixel]} pixels"
    _require(problem, "cov", determinant / major >= problem.options.least_variance, least)


def _check_pixels(problem: Problem) -> None:
    ierr, data = problem.ierr.astype(np.float64), problem.data.astype(np.float64)
    _require(problem, "ierr", (ierr >= 0) & (ierr < np.inf), "be finite and not negative; 0 masks")
    _require(problem, "background", np.isfinite(problem.background), "be finite")
    _require(problem, "data", np.isfinite(data) | (ierr == 0), "be finite, or masked by ierr = 0")


def _require(problem: Problem, name: str, holds: Array, demand: str) -> None:
    if not holds.all():
        image, *within = np.unravel_index(np.argmin(holds), holds.shape)
        index = ", ".join(map(str, [*np.unravel_index(image, problem.leading), *within]))
        value = getattr(problem, name)[image, *within].tolist()
        raise ValueError(f"{name}{f'[{index}]' if index else ''} is {value}; it must {demand}")
