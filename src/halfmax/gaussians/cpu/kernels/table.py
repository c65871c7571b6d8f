"""What is done once for each Gaussian, in float64, before any pixel."""

import math

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.records import read_float, write_record
from halfmax.gaussians.cpu.job import BAD_GAUSSIAN, BLOCK_ROWS, ENTRY_BYTES, GAUSSIAN_BYTES, Blend, Box, Gaussian, Job
from halfmax.gaussians.cpu.kernels.records import Image, note_fault
from halfmax.gaussians.rules import FADED, LEVELS, MAX_ASYMMETRY, MAX_FLUX, MAX_SIGMA, RESOLVED

FINEST = LEVELS[-1]


@kernel
def prepare(job: Job, image: Image, index: int) -> None:
    """Write a Gaussian's box and entry. One that `faults` would refuse gets an empty box."""
    at = image.number * job.gaussians + index
    flux = read_float(job.flux, at)
    x = read_float(job.mean, 2 * at) - read_float(job.origin, 2 * image.number)
    y = read_float(job.mean, 2 * at + 1) - read_float(job.origin, 2 * image.number + 1)
    xx, upper = read_float(job.cov, 4 * at), read_float(job.cov, 4 * at + 1)
    lower, yy = read_float(job.cov, 4 * at + 2), read_float(job.cov, 4 * at + 3)
    xy, stretch, asymmetry = (upper + lower) / 2, (xx - yy) / 2, upper - lower
    major, determinant = (xx + yy) / 2 + math.sqrt(stretch * stretch + xy * xy), xx * yy - xy * xy
    minor = determinant / major

    is_sized = (xx > 0) & (minor >= job.least_variance) & (major <= MAX_SIGMA * MAX_SIGMA) & (determinant > 0)
    is_symmetric = asymmetry * asymmetry <= MAX_ASYMMETRY * MAX_ASYMMETRY * xx * yy
    if not (is_sized & is_symmetric & (abs(flux) <= MAX_FLUX) & (abs(x) < math.inf) & (abs(y) < math.inf)):
        note_fault(job, BAD_GAUSSIAN)
        write_record(image.workspace, index, Box(0, 0, 0, 0))
        return

    blend = _blend(major, minor, stretch, xy) if job.integrates else Blend(0, 1, 1, 1.0, 0.0, 0.0, 0.0)
    sigma_x, per_area = math.sqrt(xx), 1 / math.sqrt(determinant)
    margin = 0.5 if blend.end - blend.first > 1 else 0.0  # For the sub-pixels.
    half_width, half_height = job.reach * sigma_x + margin, job.reach * math.sqrt(yy) + margin
    left, right = pixels_between(x - half_width, x + half_width, 0, job.width)
    top, bottom = pixels_between(y - half_height, y + half_height, 0, job.height)
    write_record(image.workspace, index, Box(left, right, top, bottom))
    entry, per_y = entry_address(job, image, index), sigma_x * per_area
    decay = math.expm1(-BLOCK_ROWS * BLOCK_ROWS * per_y * per_y)
    write_record(entry, 0, Gaussian(x, y, 1 / sigma_x, xy / xx, per_y, per_area * (0.5 / math.pi), flux, decay))
    write_record(entry + GAUSSIAN_BYTES, 0, blend)


@kernel
def entry_address(job: Job, image: Image, index: int) -> int:
    return image.workspace + job.table_at + index * ENTRY_BYTES


@kernel
def pixels_between(low: float, high: float, first: int, end: int) -> tuple[int, int]:
    """The part of range(first, end) that lies above `low` and up to `high`, for a `first` that is not negative."""
    return int(_clipped(low + 1, float(first), float(end))), int(_clipped(high + 1, float(first), float(end)))


@kernel
def _clipped(value: float, low: float, high: float) -> float:
    raised = value if value > low else low
    return raised if raised < high else high


@kernel
def _blend(major: float, minor: float, stretch: float, xy: float) -> Blend:
    first, count = 1, 1
    while count < FINEST * FINEST and count * minor <= FADED:
        first, count = first + count, 4 * count
    if count == FINEST * FINEST or count * minor >= RESOLVED:
        return Blend(first, first + count, first + count, 1.0, 0.0, 0.0, 0.0)
    # A product over both axes has a derivative even where the Gaussian is round, which the minor axis alone has not.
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
