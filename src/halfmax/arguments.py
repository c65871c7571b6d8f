"""Argument checks, shared by every back end and the reference."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.exceptions import AxisError

from halfmax.formats import Array, format_of

Axis: TypeAlias = int | Sequence[int] | None
Shape: TypeAlias = tuple[int, ...]

TEMPERATURE_LIMIT = 1e300
"""Temperatures lie between this and its reciprocal, where float64 can still scale by them."""


def reduced_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """The axes that `axis` names, non-negative and sorted. A 0-d array accepts 0 and -1, as one element."""
    if axis is None:
        return tuple(range(ndim))
    rank = max(ndim, 1)
    axes = []
    for entry in axis if isinstance(axis, tuple | list) else [axis]:
        index = as_integer(entry)
        if index is None:
            raise TypeError(f"axis is {axis!r}; accepted: an int, a tuple of ints or None")
        if not -rank <= index < rank:
            raise AxisError(
                f"axis {index} is out of bounds for an array of dimension {ndim}; accepted: {-rank} to {rank - 1}"
            )
        axes.append(index % rank)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis is {axis!r}, with a repeated axis; each may appear once")
    return tuple(sorted(axes)) if ndim else ()


def as_integer(value: Any) -> int | None:
    """`value` as an int if it is an integer of any library, and not a boolean; otherwise None."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def real_array(values: Any, argument: str) -> Array:
    """`values` as a NumPy array of floats. Lists, integers and booleans become float64."""
    array = _plain_array(values, argument)
    if format_of(array.dtype):
        return array
    if array.dtype.kind not in "biu":
        raise TypeError(f"{argument} holds {array.dtype} data; accepted: real floats, integers or booleans")
    return array.astype(np.float64)


def mask_array(where: Any, shape: Shape) -> Array:
    """`where` as a boolean NumPy array, checked to broadcast to `shape`."""
    mask = _plain_array(where, "where")
    if mask.dtype.kind != "b":
        raise TypeError(f"where holds {mask.dtype} data; accepted: booleans, with False to leave an element out")
    check_broadcasts(mask.shape, shape)
    return mask


def check_broadcasts(mask_shape: Shape, shape: Shape) -> None:
    pairs = zip(reversed(mask_shape), reversed(shape), strict=False)
    if len(mask_shape) > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"where has shape {mask_shape}; it must broadcast to the input's shape, {shape}")


def check_same_shape(argument: str, found: Shape, expected: Shape) -> None:
    if found != expected:
        raise ValueError(f"{argument} has shape {found}; it must have the input's shape, {expected}")


def real_number(value: Any, argument: str) -> float:
    """`value` as a float, if it is one real number."""
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, str | bytes) or np.ndim(value) or np.iscomplexobj(value) or value is None:
        raise TypeError(f"{argument} is {value!r}; accepted: one real number")
    return float(value)


def check_temperature(temperature: float) -> None:
    if not 1 / TEMPERATURE_LIMIT <= temperature <= TEMPERATURE_LIMIT:
        raise ValueError(
            f"temperature is {temperature!r}; it must be positive and finite, "
            f"from {1 / TEMPERATURE_LIMIT:g} to {TEMPERATURE_LIMIT:g}"
        )


def check_blend(alpha: float, beta: float, has_destination: bool, destination: str = "out") -> None:
    for argument, value in (("alpha", alpha), ("beta", beta)):
        if not math.isfinite(value):
            raise ValueError(f"{argument} is {value!r}; it must be finite")
    if beta != 0 and not has_destination:
        raise ValueError(f"beta is {beta!r}, but there is nothing to blend with; pass {destination}= or beta=0")


def refuse_masked_array(values: Any, argument: str) -> None:
    # Looked up, not imported: importing numpy.ma is slow, and without it there are no masked arrays.
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(values, masked.MaskedArray):
        raise TypeError(
            f"{argument} is a numpy.ma array, whose mask would be ignored; "
            "pass its .data, and where=~numpy.ma.getmaskarray(...)"
        )


def _plain_array(values: Any, argument: str) -> Array:
    refuse_masked_array(values, argument)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{argument} is not a rectangular array: {error}") from None
