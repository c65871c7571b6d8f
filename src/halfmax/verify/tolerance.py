"""What a comparison allows: the user's tolerance, or one derived from the format and the data."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfmax.core.arguments import real_number
from halfmax.core.formats import FLOAT32, Array, Format
from halfmax.verify.arrays import count_binades, finite_chunks, float_chunks, norm


@dataclass(frozen=True)
class Tolerance:
    """An element passes if |actual - expected| <= atol + rtol * |expected| + ulps * ulp(expected)."""

    rtol: float = 0.0
    atol: float = 0.0
    ulps: float = 0.0

    def allowed(self, magnitude: Array, ulp: Array | float, out: Array | None = None) -> Array:
        allowed = np.multiply(magnitude, self.rtol, out=out)
        allowed += self.atol
        if self.ulps:
            allowed += self.ulps * ulp
        return allowed

    def __str__(self) -> str:
        parts = [f"{name}={value:.3g}" for name, value in vars(self).items() if value]
        return ", ".join(parts) or "exact"


CORRECT_ROUNDING = Tolerance(ulps=0.52)


def given_tolerance(rtol: Any, atol: Any, ulps: Any) -> Tolerance | None:
    """The user's tolerance, checked, with 0 for each part left out; None if they gave no part."""
    given = {"rtol": rtol, "atol": atol, "ulps": ulps}
    parts = {name: real_number(value, name) for name, value in given.items() if value is not None}
    for name, value in parts.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} is {value!r}; accepted: a finite number, 0 or more")
    return Tolerance(**parts) if parts else None


def default_tolerance(format: Format) -> Tolerance:
    """1 ULP for formats below float32, which are rounded once; 128 for wider ones, which round at every step."""
    return Tolerance(ulps=1.0 if _is_narrow(format) else 128.0)


def passes_zeros(tolerance: Tolerance, expected: Array, format: Format | None) -> bool:
    """Whether all zeros would pass, although the expected values are not all zero."""
    any_nonzero = False
    for chunk in float_chunks(expected):
        magnitude = np.abs(chunk)
        ulp = format.ulp(chunk) if format and tolerance.ulps else 1.0
        if not (np.isfinite(magnitude.max()) and (magnitude <= tolerance.allowed(magnitude, ulp)).all()):
            return False
        any_nonzero = any_nonzero or bool(chunk.any())
    return any_nonzero


def is_suspect_constant(actual: Array, expected: Array, format: Format) -> bool:
    """Whether `actual` is constant while `expected` varies, which a tolerance of 1 ULP could hide.

    In a wide format only zeros are suspect: there, a few ULPs of variation are the reference's own noise.
    """
    if actual.size < 2 or not (_is_narrow(format) or actual.flat[0] == 0):
        return False
    return _is_constant(actual) and not _is_constant(expected)


@dataclass(frozen=True)
class Cancellation:
    """What the default tolerance adds for sums that cancel.

    Such a sum is small but keeps the rounding noise of its large terms, so it needs an absolute floor. A
    floor alone would hide every small value, but cancellation is an accident that spoils only a few.
    So the relative errors of the elements that need the floor must also add up to no more than a budget.
    """

    floor: float
    budget: float


def cancellation_in(expected: Array, format: Format) -> Cancellation:
    """The floor and the budget for these values. Scaling them by a power of two scales only the floor."""
    # Relative to the data's scale, the worst noise of a serial float32 sum of 100,000 terms is near 2**-15.
    # A narrow format can spare more than that; a wide one gets 256 of its own roundings.
    noise = 2.0**-13 if _is_narrow(format) else 2.0 ** (8 - format.precision)
    underflow = float(format.ulp(0.0)) / 2
    lowest = highest = length = 0.0
    nonzero = 0
    for chunk in finite_chunks(expected, np.float32):
        lowest, highest = min(lowest, float(chunk.min())), max(highest, float(chunk.max()))
        length = math.hypot(length, norm(chunk))
        nonzero += int(np.count_nonzero(chunk > underflow) + np.count_nonzero(chunk < -underflow))
    if lowest < 0 < highest:
        # Terms that cancel give results of both signs. An outlier or a mask's fill value has only one.
        scale = min(length / math.sqrt(max(nonzero, 1)), 16 * min(-lowest, highest))
    else:
        # One sign only. A ReLU's outputs still need a floor, but it must not hide small probabilities.
        scale = _lower_quartile(expected)
    # The budget's first term allows for a sum that cancels completely, which even a small array may hold.
    return Cancellation(floor=noise * scale, budget=min(nonzero / 32, 2) + noise * nonzero)


def _lower_quartile(values: Array) -> float:
    """The lower quartile of the non-zero magnitudes, rounded up to a power of two."""
    binades: Counter[int] = Counter()
    for chunk in finite_chunks(values, np.float32):
        binades.update(count_binades(chunk))
    remaining = binades.total() / 4
    for binade in sorted(binades):
        remaining -= binades[binade]
        if remaining <= 0:
            return float(np.ldexp(1.0, min(binade + 1, 1023)))
    return 0.0


def _is_narrow(format: Format) -> bool:
    return format.precision < FLOAT32.precision


def _is_constant(array: Array) -> bool:
    first = array.flat[0]
    return bool(first == array.flat[-1]) and all((chunk == first).all() for chunk in float_chunks(array))
