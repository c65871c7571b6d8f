"""The numbers that define the model and its limits, for the reference and every back end."""

import math

import numpy as np

LEVELS = (1, 2, 4, 8)
"""A narrow Gaussian is averaged over this many sub-pixels a side."""
FADED, RESOLVED = 0.75**2, 0.85**2
"""Variances, in squared sub-pixels. Between them a level fades into the next, so the model stays smooth."""

LEAST_SIGMA = {"integrated": 0.1, "point": 0.01}
MAX_SIGMA = 1e9
MAX_ASYMMETRY = 0.05
"""Of a covariance, in units of sigma_x * sigma_y: room for rounding and for a finite difference of one entry."""
MAX_FLUX = 1e32
MAX_IERR = 1e32
"""Beyond it, what float32 flushes to zero would count in chi-square."""

FARTHEST_CUTOFF = 13.0
"""Farther out, a Gaussian of unit height is too small for float32."""
BINARY = math.sqrt(math.log2(math.e) / 2)
"""exp(-z**2 / 2) is 2 ** -(BINARY * z)**2."""


def _samples(level: int) -> list[tuple[float, ...]]:
    offsets = [(each + 0.5) / level - 0.5 for each in range(level)]
    return [(x, y, 1 / (24 * level**2), 1 / level**2) for y in offsets for x in offsets]


SAMPLES = np.array([(0.0, 0.0, 0.0, 1.0), *(each for level in LEVELS for each in _samples(level))])
"""Where a pixel is sampled: first its centre alone, and then each level's sub-pixels in turn.

A row is the offset (x, y), the factor of the Laplacian in a sub-pixel's mean, and its share of the pixel.
"""
