"""`headroom`: whether an array's values would survive a format."""

import math
from collections import Counter
from typing import Any

import numpy as np

from halfmax.core.formats import FLOAT64, Array, Format, require_format, widen
from halfmax.verify.chunks import count_binades, finite_chunks, norm, numeric_array
from halfmax.verify.distances import overflows
from halfmax.verify.headroom_report import Fit, Headroom
from halfmax.verify.sum_limits import sum_limits


@np.errstate(all="ignore")
def headroom(x: Any, dtype: Any = "float16") -> Headroom:
    """How much of `x` would overflow, go subnormal or vanish in `dtype`, and which scale would fit best.

    `x` is a NumPy, PyTorch or JAX array, or a list, and is read in blocks. The report also gives the rounding
    error, and how many terms of the mean magnitude an accumulator of that format can add.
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
        peak = magnitude.max()
        smallest, largest = min(smallest, magnitude.min()), max(largest, peak)
        # A running mean of means, because a plain sum of large float64 values could overflow.
        mean += float((magnitude / peak).mean() * peak - mean) * (magnitude.size / binades.total())

    fit = _fit(values, format, 0)
    exponent = _best_exponent(smallest, largest, format) if fit.subnormal or not fit.ok else 0
    stalls_after, overflows_after = sum_limits(mean, format) if mean else (None, None)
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
