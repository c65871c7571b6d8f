"""The public functions."""

import sys
from typing import Any

from halfmax.gaussians import units
from halfmax.gaussians.cpu.launch import Cpu
from halfmax.gaussians.problem import Chi2, checked_options, numpy_problem


def render(
    flux: Any,
    mean: Any,
    cov: Any,
    shape: Any,
    *,
    origin: Any = (0, 0),
    pixel: str = "integrated",
    cutoff: float = 6.0,
    compute: Any = "float32",
) -> Any:
    """Sums of Gaussians as float32 images of shape (..., H, W).

    If any argument is a PyTorch tensor so is the result, and it is differentiable by `flux`, `mean` and `cov`.

    Args:
        flux: (..., K), the integral of each Gaussian. The leading axes count exposures or stamps, and broadcast.
        mean: (..., K, 2), as (x, y). Pixel centres are at integers.
        cov: (..., K, 2, 2), in square pixels.
        shape: (H, W).
        origin: (..., 2) integers, the (x, y) of element [0, 0].
        pixel: "integrated" for the mean over each pixel, or "point" for the value at its centre.
        cutoff: a Gaussian is 0 beyond this many sigmas.
        compute: the format of the unit-height shape, "float32" or "float16". Sums are never narrower than float32.

    Raises:
        ValueError: for a value that is not finite, or a covariance that is not positive definite or is too narrow.

    >>> hm.gaussians.render([100], [[1, 0]], [np.eye(2)], (1, 3)).round(1)
    array([[ 9.3, 14.6,  9.3]], dtype=float32)
    """
    given = dict(flux=flux, mean=mean, cov=cov, origin=origin)
    if any(map(_is_tensor, given.values())):
        from halfmax.gaussians import tensors

        return tensors.render(given, shape, pixel, cutoff, compute)
    problem = numpy_problem(given, shape, checked_options(pixel, cutoff, compute))
    return problem.restored(*units.render(Cpu(), problem))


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
    compute: Any = "float32",
) -> Chi2:
    """Each image's sum of (ierr * (data - model - background))**2, with its derivatives, in float64.

    With PyTorch tensors, `value` is differentiable by `flux`, `mean`, `cov` and `background`. The arguments not
    listed here are those of `render`.

    Args:
        data: (..., H, W), floats or integers of any width and byte order.
        ierr: one over each pixel's standard deviation; it broadcasts to `data`. 0 masks a pixel, even a NaN.
        background: (...), a constant for each image.

    >>> hm.gaussians.chi2([100], [[1, 0]], [np.eye(2)], data=[[9, 15, 9]], ierr=1.0).d_flux.round(3)
    array([-0.027])
    """
    given = dict(flux=flux, mean=mean, cov=cov, origin=origin, background=background, data=data, ierr=ierr)
    if any(map(_is_tensor, given.values())):
        from halfmax.gaussians import tensors

        return tensors.chi2(given, pixel, cutoff, compute)
    problem = numpy_problem(given, None, checked_options(pixel, cutoff, compute))
    return Chi2(*map(problem.restored, units.chi2(Cpu(), problem)))


def _is_tensor(values: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(values, torch.Tensor)
