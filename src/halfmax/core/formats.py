"""Floating-point formats as data, with the one rounding routine and the ULP."""

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Format:
    """A binary floating-point format."""

    name: str
    dtype: np.dtype[Any]
    precision: int
    """Significant bits, the leading one included."""
    min_exponent: int
    """The smallest normal number is 2 ** min_exponent."""
    largest: float

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def ulp(self, values: ArrayLike) -> Array:
        """The spacing of this format at each value, in float64 or wider. It keeps growing past `largest`."""
        wide = widen(values)
        exponent = np.where(wide == 0, self.min_exponent, np.frexp(wide)[1] - 1)
        return np.ldexp(wide.dtype.type(1), np.maximum(exponent, self.min_exponent) - self.precision + 1)

    def round(self, values: ArrayLike) -> Array:
        """The values in this format, rounded once, to nearest with ties to even."""
        array = np.asarray(values)
        with np.errstate(all="ignore"):
            if self.precision >= FLOAT32.precision or array.dtype == self.dtype:
                return array.astype(self.dtype)
            # Casts to the narrow formats may pass through float32, which would round twice.
            wide, spacing = widen(array), self.ulp(array)
            return np.asarray(np.rint(wide / spacing) * spacing).astype(np.float64).astype(self.dtype)


def widen(values: ArrayLike) -> Array:
    """The values in float64, or in long double if they already are."""
    array = np.asarray(values)
    with np.errstate(invalid="ignore"):  # Signalling NaNs are data too.
        return array.astype(np.longdouble if array.dtype.type is np.longdouble else np.float64, copy=False)


def format_of(spec: Any) -> Format | None:
    """The float format that a name, a Format or any library's dtype stands for; None if there is none."""
    if isinstance(spec, Format):
        return spec
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    try:
        return None if spec is None else _describe(np.dtype(spec).type)
    except (TypeError, ValueError):
        return None


def require_format(spec: Any, argument: str, accepted: tuple[Format, ...] | None = None) -> Format:
    """Like `format_of`, but a TypeError names `argument` unless the format is `accepted` (default: any)."""
    found = format_of(spec)
    if found is None or (accepted and found not in accepted):
        names = ", ".join(each.name for each in accepted) if accepted else "a floating-point format"
        raise TypeError(f"{argument} is {found.name if found else spec!r}; accepted: {names}")
    return found


def common_name(first: str, second: str) -> str:
    """The narrowest of the kernels' formats that holds both of these."""
    return first if first == second else "float64" if "float64" in (first, second) else "float32"


@cache
def _describe(scalar_type: type[np.generic]) -> Format:
    dtype = np.dtype(scalar_type)
    info = ml_dtypes.finfo(dtype)
    if info.dtype != dtype:
        raise TypeError("a complex type")
    return Format(dtype.name, dtype, int(info.nmant) + 1, int(info.minexp), float(info.max))


FLOAT16 = _describe(np.float16)
BFLOAT16 = _describe(ml_dtypes.bfloat16)
FLOAT32 = _describe(np.float32)
FLOAT64 = _describe(np.float64)
LONG_DOUBLE = _describe(np.longdouble)

KERNEL_FORMATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
"""The formats that the fast kernels read and write."""
