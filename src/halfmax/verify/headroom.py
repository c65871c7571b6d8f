"""`headroom`: whether an array's values would survive a format, reported as data and as text."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from halfmax.core.formats import FLOAT64, Array, Format, require_format, widen
from halfmax.verify.arrays import count_binades, finite_chunks, norm, numeric_array
from halfmax.verify.distances import overflows


@dataclass(frozen=True)
class Fit:
    """What rounding to the format does to the finite, non-zero values."""

    overflow: int
    subnormal: int
    """How many become subnormal, and so keep fewer bits."""
    vanish: int
    """How many become zero."""
    max_rel: float
    """The largest relative rounding error of those that neither overflow nor vanish."""
    rms_rel: float
    """The root mean square of the same errors."""

    @property
    def ok(self) -> bool:
        """Whether every value survives: none overflows or vanishes."""
        return not (self.overflow or self.vanish)


@dataclass(frozen=True, repr=False)
class Headroom(Fit):
    """What `headroom` found. It is true if every value survives, and prints as a report."""

    dtype: str
    size: int
    zeros: int
    nonfinite: int
    smallest: float
    """The smallest non-zero magnitude, or 0 if there is none."""
    largest: float
    scale_exponent: int
    scaled: Fit
    """The fit after multiplying by `scale`."""
    term: float
    """The mean non-zero magnitude: the term that the accumulator's limits are for."""
    stalls_after: int | None
    """The terms after which a serial sum stops growing; None if it overflows first, or there is no term."""
    overflows_after: int | None
    """The most terms whose sum is finite: serially if that overflows, otherwise in a tree. None without a term."""
    binades: dict[int, int]
    """For each k, how many values have 2**k <= |value| < 2**(k + 1)."""

    @property
    def scale(self) -> float:
        """The power of two to multiply by for the best fit."""
        return 2.0**self.scale_exponent

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "scale": self.scale, **asdict(self)}

    def __repr__(self) -> str:
        lost = self.overflow + self.vanish
        rows = {"values": f"{self.size:,}, of which {self.zeros:,} zero and {self.nonfinite:,} not finite"}
        if self.binades:
            rows |= {
                "magnitudes": f"{self.smallest:.3g} to {self.largest:.3g}",
                "overflow": self._share(self.overflow),
                "subnormal": self._share(self.subnormal),
                "vanish": self._share(self.vanish),
                "rounding": f"relative error up to {self.max_rel:.3g}, RMS {self.rms_rel:.3g} in those kept",
                "best scale": self._scale_advice(),
                "accumulator": self._sum_advice(),
            }
        verdict = f"DOES NOT FIT {self.dtype}: {self._share(lost)} lost" if lost else f"FITS {self.dtype}"
        return "\n".join([verdict, *(f"  {label:<11}  {text}" for label, text in rows.items())])

    def _share(self, count: int) -> str:
        return f"{count:,} ({100 * count / self.size:.3g}%)" if count else "0"

    def _scale_advice(self) -> str:
        if not self.scale_exponent:
            return "1, as it is"
        fit = self.scaled
        return (
            f"2**{self.scale_exponent}, which leaves {fit.overflow:,} to overflow, "
            f"{fit.subnormal:,} subnormal and {fit.vanish:,} to vanish"
        )

    def _sum_advice(self) -> str:
        overflow = _count(self.overflows_after or 0)
        if self.stalls_after is None:
            return f"overflows after {overflow} terms of {self.term:.3g}"
        stall = _count(self.stalls_after)
        return f"stalls after {stall} terms of {self.term:.3g}; their sum overflows after {overflow}"


def _count(terms: int) -> str:
    return f"{terms:,}" if terms < 10**12 else f"{Decimal(terms):.2e}"


@np.errstate(all="ignore")
def headroom(x: Any, dtype: Any = "float16") -> Headroom:
    """How much of `x` would overflow, go subnormal or vanish in `dtype`, and which scale would fit best.

    `x` is a NumPy, PyTorch or JAX array, or a list, and is read in blocks. The report also gives the rounding
    error, and how many terms of the mean magnitude an accumulator of that format can add.

    >>> hm.headroom([1.0, 70000.0], "float16").overflow
    1
    """
    format = target_format(dtype)
    values = numeric_array(x, "x")
    binades: Counter[int] = Counter()
    finite, smallest, largest, mean = 0, math.inf, 0.0, 0.0
    for chunk in finite_chunks(values):
        magnitude = np.abs(chunk[chunk != 0])
        finite += chunk.size
        if not magnitude.size:
            continue
        binades.update(count_binades(magnitude))
        chunk_max = magnitude.max()
        smallest, largest = min(smallest, magnitude.min()), max(largest, chunk_max)
        # A running mean of means, because a plain sum of large float64 values could overflow.
        mean += float((magnitude / chunk_max).mean() * chunk_max - mean) * (magnitude.size / binades.total())

    fit = _fit(values, format, 0)
    exponent = _best_exponent(smallest, largest, format) if fit.subnormal or not fit.ok else 0
    stalls_after, overflows_after = _sum_limits(mean, format) if mean else (None, None)
    return Headroom(
        **vars(fit),
        dtype=format.name,
        size=values.size,
        zeros=finite - binades.total(),
        nonfinite=values.size - finite,
        smallest=float(min(smallest, largest)),
        largest=float(largest),
        scale_exponent=exponent,
        scaled=_fit(values, format, exponent) if exponent else fit,
        term=mean,
        stalls_after=stalls_after,
        overflows_after=overflows_after,
        binades=dict(sorted(binades.items())),
    )


def target_format(dtype: Any) -> Format:
    format = require_format(dtype, "dtype")
    if dtype is None or format.precision > FLOAT64.precision or float(format.round(-1.0)) != -1:
        raise TypeError(f"dtype is {dtype!r}; accepted: a signed floating-point format, up to float64")
    return format


def _fit(values: Array, format: Format, exponent: int) -> Fit:
    overflow = subnormal = vanish = kept = 0
    max_rel = error_norm = 0.0
    for chunk in finite_chunks(values):
        magnitude = np.abs(chunk[chunk != 0]) * 2.0**exponent
        in_range = magnitude[~overflows(format, magnitude)]
        rounded = widen(format.round(in_range))
        survives = rounded != 0
        error = (np.abs(rounded - in_range) / in_range)[survives]
        overflow += magnitude.size - in_range.size
        vanish += in_range.size - error.size
        subnormal += int(np.count_nonzero(survives & (rounded < 2.0**format.min_exponent)))
        kept += error.size
        max_rel, error_norm = max(max_rel, float(error.max(initial=0))), math.hypot(error_norm, norm(error))
    return Fit(overflow, subnormal, vanish, max_rel, error_norm / math.sqrt(max(kept, 1)))


def _best_exponent(smallest: float, largest: float, format: Format) -> int:
    """Centre the values in the normal range. If they do not fit, let the smallest vanish: an overflow is worse."""
    highest = math.frexp(format.largest)[1] - int(np.frexp(largest)[1])
    if overflows(format, np.ldexp(largest, highest)):
        highest -= 1
    lowest = format.min_exponent + 1 - int(np.frexp(smallest)[1])
    best = min(highest, (lowest + highest) // 2)
    return max(-1074, min(best, 1023))  # The scale itself must be a float64.


def _sum_limits(term: float, format: Format) -> tuple[int | None, int]:
    """`stalls_after` and `overflows_after` for a positive term. The serial sum is simulated a binade at a time."""
    if overflows(format, term):
        return None, 0
    stored = float(format.round(term))
    total, step, count = 0.0, 0.0, 0
    while not overflows(format, total + stored):
        after = float(format.round(total + stored))
        if after == total:
            return count, Fraction(format.largest) // Fraction(term)
        # Once a step repeats within a binade, every step to the binade's end is the same.
        ulp = float(format.ulp(after))
        steady = after - total == step and format.ulp(total - step) == ulp
        total, step, count = after, after - total, count + 1
        if steady:
            end = min(ulp * 2.0**format.precision, format.largest)
            skipped = max(int((end - total) // step) - 2, 0)
            total, count = total + skipped * step, count + skipped
    return None, count
