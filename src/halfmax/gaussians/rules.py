"""The numbers that define the model and its limits, for the reference and every back end."""

import math
from typing import Any

import numpy as np

LEVELS = (1, 2, 4, 8)
"""A narrow Gaussian is averaged over this many sub-pixels a side."""
FADED, RESOLVED = 0.75**2, 0.85**2
"""Variances, in squared sub-pixels. A level serves from RESOLVED up, and the next finer one from FADED down. In
between the two are blended, so that the model is smooth."""

MIN_SIGMA = {"integrated": 0.1, "point": 0.01}
MAX_SIGMA = 1e9
MAX_ASYMMETRY = 0.05
"""The limit on |cov[0, 1] - cov[1, 0]| / (sigma_x * sigma_y). It allows for rounding and for finite differences."""

SAFE_SMALL, SAFE_LARGE = 2.0**-90, 2.0**100
"""Between these, float32 sums over an image neither overflow nor lose much to the flush at 2**-126."""
MIN_NORMAL = 2.0**-126
"""The kernels would take a smaller `ierr` for 0, which masks, so an image that has one is computed again."""

MAX_CUTOFF = 13.0
"""Farther out, a Gaussian of unit height is too small for float32."""
BASE_2 = math.sqrt(math.log2(math.e) / 2)
"""exp(-z**2 / 2) is 2 ** -(BASE_2 * z)**2."""


def is_safe_amplitude(peak: Any) -> Any:
    """Whether float32 can draw a Gaussian with this central value. It takes arrays or numbers."""
    return (peak == 0) | ((abs(peak) > 1 / SAFE_LARGE) & (abs(peak) < SAFE_LARGE))


def is_safe_chi2(chi2: Any, max_ierr: Any) -> Any:
    """Whether an image's float32 results can be trusted. False for NaN.

    Three things must be in range: the squared residuals; data - model, whose size is at least sqrt(chi2) / max_ierr;
    and the derivative by the model, whose size is about sqrt(chi2) * max_ierr.
    """
    square = max_ierr * max_ierr
    is_weight_safe = (chi2 * square > SAFE_SMALL * SAFE_SMALL) & (chi2 * square < SAFE_LARGE * SAFE_LARGE)
    return (chi2 > SAFE_SMALL) & (chi2 * SAFE_LARGE * SAFE_LARGE > square) & is_weight_safe


def _samples(level: int) -> list[tuple[float, ...]]:
    offsets = [(each + 0.5) / level - 0.5 for each in range(level)]
    return [(x, y, 1 / (24 * level**2), 1 / level**2) for y in offsets for x in offsets]


SAMPLES = np.array([(0.0, 0.0, 0.0, 1.0), *(each for level in LEVELS for each in _samples(level))])
"""Where a pixel is sampled: first its centre alone, and then each level's sub-pixels in turn.

A row is the offset (x, y), the factor of the Laplacian in a sub-pixel's mean, and its share of the pixel.
"""
