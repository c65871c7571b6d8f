"""A call's arguments, checked and brought to one leading axis. Arrays may be NumPy's or PyTorch's."""

import math
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from halfmax.core.arguments import Shape, as_integer, not_real, real_number, refuse_masked_array
from halfmax.core.formats import FLOAT16, FLOAT32, Array, format_of
from halfmax.gaussians import rules
from halfmax.verify.arrays import as_numpy

OWN_AXES = {"flux": 1, "mean": 2, "cov": 3, "origin": 1, "background": 0, "data": 2, "ierr": 2}
"""How many of an argument's axes follow the leading ones."""
IMAGES = ("data", "ierr")
"""These keep their format. The others are float64."""
MAX_SIDE = 1 << 30


class Chi2(NamedTuple):
    """Chi-square of each image and its derivatives, all in float64."""

    value: Any
    d_flux: Any
    d_mean: Any
    d_cov: Any
    """Symmetric. Chi-square changes by the sum of `d_cov * change` over all four entries."""
    d_background: Any


class Options(NamedTuple):
    pixel: str
    cutoff: float
    compute: str

    @property
    def min_variance(self) -> float:
        """Slightly below the documented limit, so that rounding a covariance to float32 does not cross it."""
        return rules.MIN_SIGMA[self.pixel] ** 2 * (1 - 1e-4)

    @property
    def reach(self) -> float:
        """The kernels' cutoff: a little wider, so that rounding keeps a pixel that is exactly on it."""
        return min(self.cutoff, rules.MAX_CUTOFF) * (1 + 2.0**-19)


class Problem(NamedTuple):
    """The arrays have one leading axis, of images, which stands for the axes in `leading`."""

    options: Options
    leading: Shape
    height: int
    width: int
    flux: Any
    mean: Any
    cov: Any
    origin: Any
    background: Any = None
    data: Any = None
    ierr: Any = None

    @property
    def xp(self) -> Any:
        """The arrays' library."""
        return np if isinstance(self.flux, np.ndarray) else sys.modules["torch"]

    def mapped(self, convert: Callable[[Any], Any]) -> "Problem":
        return self._replace(**{name: convert(each) for name in OWN_AXES if (each := getattr(self, name)) is not None})

    def on_host(self) -> "Problem":
        return self.mapped(lambda each: as_numpy(each, "an argument"))

    def restored(self, result: Any) -> Any:
        """A result with the caller's leading axes."""
        return result.reshape(self.leading + tuple(result.shape[1:]))[()]


def checked_options(pixel: Any, cutoff: Any, compute: Any) -> Options:
    if not isinstance(pixel, str) or pixel not in rules.MIN_SIGMA:
        raise ValueError(f"pixel is {pixel!r}; accepted: {', '.join(map(repr, rules.MIN_SIGMA))}")
    sigmas = real_number(cutoff, "cutoff")
    if not sigmas > 0:
        raise ValueError(f"cutoff is {cutoff!r}; it must be a positive number of sigmas")
    found = format_of(compute)
    if found is None or found not in (FLOAT32, FLOAT16):
        raise ValueError(f"compute is {compute!r}; accepted: 'float32', 'float16'")
    return Options(pixel, sigmas, found.dtype.type.__name__)


def numpy_argument(values: Any, name: str) -> Array:
    refuse_masked_array(values, name, "ierr=0")
    array = as_numpy(values, name)
    if array.dtype.kind not in "biuf" and not format_of(array.dtype):
        raise not_real(name, array.dtype)
    if name == "origin" and array.dtype.kind not in "iu":
        raise not_whole(array.dtype)
    return array if name in IMAGES else array.astype(np.float64, copy=False)


def not_whole(dtype: Any) -> TypeError:
    return TypeError(f"origin holds {dtype} data; accepted: integers, the (x, y) of element [0, 0]")


def numpy_problem(given: Mapping[str, Any], shape: Any, options: Options) -> Problem:
    arrays = {name: numpy_argument(values, name) for name, values in given.items()}
    return as_problem(arrays, shape, options, np.broadcast_to)


def as_problem(arrays: Mapping[str, Any], shape: Any, options: Options, broadcast: Callable[..., Any]) -> Problem:
    """`shape` is that of one image, and is ignored if there is data."""
    shapes = tuple([(name, tuple(array.shape)) for name, array in arrays.items()])
    leading, own = _checked_shapes(shapes, None if "data" in arrays else _image_shape(shape))
    images, flat = math.prod(leading), {}
    for name, found in shapes:
        whole = leading + own[name]
        flat[name] = (arrays[name] if found == whole else broadcast(arrays[name], whole)).reshape(images, *own[name])
    height, width = own["data"]
    return Problem(options, leading, height, width, **flat)


@lru_cache(maxsize=256)
def _checked_shapes(shapes: tuple[tuple[str, Shape], ...], image: Shape | None) -> tuple[Shape, dict[str, Shape]]:
    """The broadcast batch shape, and each argument's shape for one image. Cached, since a fit repeats its shapes."""
    own = _own_shapes(dict(shapes), image)
    return _leading_shape(dict(shapes)), own


def _own_shapes(shapes: Mapping[str, Shape], image: Shape | None) -> dict[str, Shape]:
    if not shapes["flux"]:
        raise ValueError("flux has shape (); it must be (..., K), with K = 1 for one Gaussian")
    if "data" in shapes and len(shapes["data"]) < 2:
        raise ValueError(f"data has shape {shapes['data']}; it must be (..., H, W)")
    count, image = shapes["flux"][-1], image or _image_shape(shapes["data"][-2:])
    own = {"flux": (count,), "mean": (count, 2), "cov": (count, 2, 2), "origin": (2,), "data": image, "ierr": image}
    for name, expected in own.items():
        found = shapes.get(name, expected)
        if name == "ierr" and all(size in (1, full) for size, full in zip(found[::-1], image[::-1], strict=False)):
            continue
        if found[-len(expected) :] != expected:
            like = {"mean": "flux", "cov": "flux", "ierr": "data"}.get(name)
            reason = f", as {like} has shape {shapes[like]}" if like else ""
            raise ValueError(f"{name} has shape {found}; it must be (..., {', '.join(map(str, expected))}){reason}")
    return own | {"background": ()}


def _image_shape(shape: Any) -> Shape:
    sides = [as_integer(side) for side in shape] if np.iterable(shape) else []
    valid = tuple(side for side in sides if side is not None and 0 <= side <= MAX_SIDE)
    if len(sides) != 2 or len(valid) != 2:
        raise ValueError(f"the image's shape is {shape!r}; accepted: (H, W), two integers from 0 to {MAX_SIDE}")
    return valid


def _leading_shape(shapes: Mapping[str, Shape]) -> Shape:
    leading = {name: shape[: max(0, len(shape) - OWN_AXES[name])] for name, shape in shapes.items()}
    try:
        whole = np.broadcast_shapes(*leading.values())
    except ValueError:
        whole = None
    # `background` and `ierr` may not add axes: a background image would otherwise broadcast to H * W images.
    rank = max(len(axes) for name, axes in leading.items() if name not in ("background", "ierr"))
    if whole is None or len(whole) > rank:
        listed = ", ".join(f"{name} {axes}" for name, axes in leading.items() if axes)
        raise ValueError(f"the shapes of the leading axes, which count images, do not agree: {listed}")
    return whole


def raise_bad_value(problem: Problem) -> NoReturn:
    """Raise the error that names a bad value. The kernels only set a flag when they meet one, which is much cheaper."""
    check_values(problem.on_host())
    raise ValueError("chi-square or its gradient is too large for float64; check the units of flux and ierr")


@np.errstate(all="ignore")
def check_values(problem: Problem) -> None:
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
    least = f"have a minor-axis sigma of at least {rules.MIN_SIGMA[problem.options.pixel]} pixels"
    _require(problem, "cov", determinant / major >= problem.options.min_variance, least)
    if problem.data is None:
        return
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
