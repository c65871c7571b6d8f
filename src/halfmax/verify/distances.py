"""How far one number is from another: absolutely, relatively and in ULPs."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from halfmax.core.formats import Array, Format, widen
from halfmax.verify.arrays import exact_type, numeric_array

_EXPONENT_BITS = np.uint64(0x7FF << 52)


@np.errstate(all="ignore")
def relative_error(a: Any, b: Any) -> Any:
    """|a - b| / max(|a|, |b|) for each element, as NumPy float64. The arguments broadcast.

    It is 0 where they are equal (0 and 0, like infinities), 1 against a zero or an infinity, at most 2,
    and NaN where either is NaN. No epsilon is added, so it does not depend on the units.

    >>> hm.relative_error([0, 1, 4], [0, 0, 5])
    array([0. , 1. , 0.2])
    """
    first, second = numeric_array(a, "a"), numeric_array(b, "b")
    try:
        np.broadcast_shapes(first.shape, second.shape)
    except ValueError:
        raise ValueError(f"a has shape {first.shape} and b {second.shape}; they must broadcast") from None
    gap = np.abs(difference(first.astype(exact_type(first.dtype)), second.astype(exact_type(second.dtype))))
    first, second = widen(first), widen(second)
    larger = np.maximum(np.abs(first), np.abs(second))

    def normalised(values: Array) -> Array:
        return np.where(np.isinf(values), np.sign(values), values / larger)

    # Dividing first is less accurate, but is the only way past an infinity or a gap that overflows.
    error = np.where(np.isfinite(gap), gap / larger, np.abs(normalised(first) - normalised(second)))
    return np.where(gap == 0, 0, error).astype(np.float64)[()]


def difference(a: Array, b: Array, out: Array | None = None) -> Array:
    """a - b as floats, for arrays of their `exact_type`. It is 0 only where they are equal."""
    if a.dtype.kind == b.dtype.kind == "f":
        return np.subtract(a, b, out=out)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return np.add(a_high - b_high, a_low - b_low, out=out)


@cache
def coarser(first: Format, second: Format) -> Format:
    """The format whose spacing is the wider of the two everywhere."""
    fewer_bits = min(first, second, key=lambda each: each.precision)
    # bfloat16 has fewer bits than float16, but float16's subnormals are further apart.
    lowest_bit = max(each.min_exponent - each.precision for each in (first, second))
    return replace(fewer_bits, min_exponent=lowest_bit + fewer_bits.precision)


def spacing(format: Format, values: Array, out: Array) -> Array:
    """`format.ulp` for a block of finite floats, several times faster because it only masks bits."""
    if values.dtype == np.float64:
        np.bitwise_and(values.view(np.uint64), _EXPONENT_BITS, out=out.view(np.uint64))
        out.clip(2.0**format.min_exponent, np.inf, out=out)
        out *= 2.0 ** (1 - format.precision)
    else:
        out[:] = format.ulp(values)
    return out


@np.errstate(all="ignore")
def overflows(format: Format, values: Any) -> Array:
    """True where rounding carries a value past the format's largest, whatever the format then stores."""
    top_spacing = format.ulp(format.largest)
    return np.rint(np.abs(values) / top_spacing) > format.largest / top_spacing


def _halves(values: Array) -> tuple[Array, Array | float]:
    """Two floats that add up to each value exactly, as one float64 cannot for a 64-bit integer."""
    if values.dtype.kind == "f":
        return values, 0.0
    low = values & 0xFFFFFFFF
    return widen(values - low), widen(low)
