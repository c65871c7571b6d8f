"""The first step: in float64, factor each covariance and find the Gaussian's bounding box and sub-pixels."""

import math

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.records import read_float, write_record
from halfmax.backends.cpu.simd.system import write_word
from halfmax.gaussians.cpu.kernels.config import Image
from halfmax.gaussians.cpu.layout import BLOCK_ROWS, RENDER, Args, Blend, Box, Gaussian
from halfmax.gaussians.rules import FADED, LEVELS, MAX_ASYMMETRY, MAX_SIGMA, RESOLVED, is_safe_amplitude

FINEST = LEVELS[-1]

_is_safe_amplitude = kernel(is_safe_amplitude)


@kernel
def prepare(args: Args, image: Image, index: int) -> None:
    """Write a Gaussian's `Box`, `Gaussian` and `Blend`. An invalid one is flagged, and gets an empty box."""
    at = image.number * args.gaussians + index
    flux = read_float(image.operands.flux, at)
    x = read_float(image.operands.mean, 2 * at) - read_float(image.operands.origin, 2 * image.number)
    y = read_float(image.operands.mean, 2 * at + 1) - read_float(image.operands.origin, 2 * image.number + 1)
    xx, upper = read_float(image.operands.cov, 4 * at), read_float(image.operands.cov, 4 * at + 1)
    lower, yy = read_float(image.operands.cov, 4 * at + 2), read_float(image.operands.cov, 4 * at + 3)
    xy, stretch, asymmetry = (upper + lower) / 2, (xx - yy) / 2, upper - lower
    major, determinant = (xx + yy) / 2 + math.sqrt(stretch * stretch + xy * xy), xx * yy - xy * xy
    minor = determinant / major

    is_sized = (xx > 0) & (minor >= args.min_variance) & (major <= MAX_SIGMA * MAX_SIGMA) & (determinant > 0)
    is_symmetric = asymmetry * asymmetry <= MAX_ASYMMETRY * MAX_ASYMMETRY * xx * yy
    if not (is_sized & is_symmetric & (abs(flux) < math.inf) & (abs(x) < math.inf) & (abs(y) < math.inf)):
        write_word(image.operands.flags, 1)
        write_record(image.boxes, index, Box(0, 0, 0, 0))
        return

    blend = _blend(major, minor, stretch, xy) if args.integrates else Blend(0, 1, 1, 1.0, 0.0, 0.0, 0.0)
    sigma_x, inv_area = math.sqrt(xx), 1 / math.sqrt(determinant)
    margin = 0.5 if blend.end - blend.first > 1 else 0.0  # Sub-pixels lie up to half a pixel from the centre.
    half_width, half_height = args.reach * sigma_x + margin, args.reach * math.sqrt(yy) + margin
    left, right = pixels_between(x - half_width, x + half_width, 0, args.width)
    top, bottom = pixels_between(y - half_height, y + half_height, 0, args.height)
    write_record(image.boxes, index, Box(left, right, top, bottom))
    inv_sigma_y = sigma_x * inv_area
    decay = math.expm1(-BLOCK_ROWS * BLOCK_ROWS * inv_sigma_y * inv_sigma_y)
    unit_peak = inv_area * (0.5 / math.pi)
    if (args.mode == RENDER) & (not _is_safe_amplitude(flux * unit_peak)):
        write_word(image.redo_flag, 1)
    write_record(image.gaussians, index, Gaussian(x, y, 1 / sigma_x, xy / xx, inv_sigma_y, unit_peak, flux, decay))
    write_record(image.blends, index, blend)


@kernel
def pixels_between(low: float, high: float, first: int, end: int) -> tuple[int, int]:
    """The start and end of the integers in (low, high], clipped to range(first, end). `first` must be >= 0."""
    return int(_clipped(low + 1, float(first), float(end))), int(_clipped(high + 1, float(first), float(end)))


@kernel
def _clipped(value: float, low: float, high: float) -> float:
    raised = value if value > low else low
    return raised if raised < high else high


@kernel
def _blend(major: float, minor: float, stretch: float, xy: float) -> Blend:
    """Choose how finely to subdivide pixels (1, 4, 16... samples each), from the variances along the principal axes.

    It takes the fewest samples with count * minor > FADED, up to FINEST**2. Below RESOLVED, the next finer level
    is blended in, so that the image varies smoothly with the covariance.
    """
    first, count = 1, 1
    while count < FINEST * FINEST and count * minor <= FADED:
        first, count = first + count, 4 * count
    if count == FINEST * FINEST or count * minor >= RESOLVED:
        return Blend(first, first + count, first + count, 1.0, 0.0, 0.0, 0.0)
    # The weight is a product over both axes, since the minor variance alone has a kink where the Gaussian is round.
    along, d_along = _smooth_step(count, major)
    across, d_across = _smooth_step(count, minor)
    by_major, by_minor = d_along * across, along * d_across
    by_size = (by_major + by_minor) / 2
    by_shape = (by_major - by_minor) / (major - minor) if major > minor else 0.0
    d_xx, d_yy = by_size + by_shape * stretch, by_size - by_shape * stretch
    return Blend(first, first + count, first + 5 * count, along * across, d_xx, by_shape * xy, d_yy)


@kernel
def _smooth_step(count: int, variance: float) -> tuple[float, float]:
    """From 0 at FADED to 1 at RESOLVED, with its derivative by the variance."""
    t = _clipped((count * variance - FADED) / (RESOLVED - FADED), 0.0, 1.0)
    return t * t * (3 - 2 * t), 6 * t * (1 - t) * count / (RESOLVED - FADED)
