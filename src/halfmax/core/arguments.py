"""Argument checks, shared by every back end and the reference."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.exceptions import AxisError

from halfmax.core.formats import KERNEL_FORMATS, Array, format_of, require_format

Axis: TypeAlias = int | Sequence[int] | None
Shape: TypeAlias = tuple[int, ...]

TEMPERATURE_LIMIT = 1e300
"""Temperatures lie between this and its reciprocal, where float64 can still scale by them."""

FORMAT_NAMES = tuple(each.name for each in KERNEL_FORMATS)


def format_name(dtype: Any, argument: str) -> str:
    """The name of a kernel's format, from a name or any library's dtype."""
    name = str(dtype).removeprefix("torch.")
    return name if name in FORMAT_NAMES else require_format(dtype, argument, KERNEL_FORMATS).name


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
    array = plain_array(values, argument)
    if format_of(array.dtype):
        return array
    if array.dtype.kind not in "biu":
        raise not_real(argument, array.dtype)
    return array.astype(np.float64)


def boolean_array(where: Any) -> Array:
    mask = plain_array(where, "where")
    if mask.dtype.kind != "b":
        raise not_boolean(mask.dtype)
    return mask


def mask_array(where: Any, shape: Shape) -> Array:
    """`where` as a boolean NumPy array, checked to broadcast to `shape`."""
    mask = boolean_array(where)
    check_broadcasts(mask.shape, shape)
    return mask


def not_real(argument: str, dtype: Any) -> TypeError:
    return TypeError(f"{argument} holds {dtype} data; accepted: real floats, integers or booleans")


def not_boolean(dtype: Any) -> TypeError:
    return TypeError(f"where holds {dtype} data; accepted: booleans, with False to leave an element out")


def weighted_shape(shape: Shape, weights: Shape, argument: str = "b") -> Shape:
    """The shape to which the input and another argument both broadcast."""
    rank = max(len(shape), len(weights))
    pairs = list(zip((1,) * (rank - len(shape)) + shape, (1,) * (rank - len(weights)) + weights, strict=True))
    if any([size != other and size != 1 and other != 1 for size, other in pairs]):
        raise ValueError(f"{argument} has shape {weights}; it must broadcast with the input's shape, {shape}")
    return tuple([other if size == 1 else size for size, other in pairs])


def check_own_memory(shape: Shape, byte_strides: Sequence[int], itemsize: int) -> None:
    span = itemsize
    for stride, size in sorted(zip(map(abs, byte_strides), shape, strict=True)) if 0 not in shape else []:
        if size > 1 and stride < span:
            raise ValueError(
                f"out has byte strides {byte_strides}, so its elements may share memory; each needs its own"
            )
        span += stride * (size - 1)


def check_broadcasts(mask_shape: Shape, shape: Shape) -> None:
    pairs = zip(reversed(mask_shape), reversed(shape), strict=False)
    if len(mask_shape) > len(shape) or any([size != full and size != 1 for size, full in pairs]):
        raise ValueError(f"where has shape {mask_shape}; it must broadcast to the input's shape, {shape}")


def check_same_shape(argument: str, found: Shape, expected: Shape) -> None:
    if found != expected:
        raise ValueError(f"{argument} has shape {found}; it must have the input's shape, {expected}")


def real_number(value: Any, argument: str) -> float:
    """`value` as a float, if it is one real number."""
    if isinstance(value, int | float):
        return float(value)
    if "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer):
        raise TypeError(f"{argument} is a traced array; accepted: a Python number (or scale the arrays yourself)")
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        has_tangent = sys.modules["torch"].autograd.forward_ad.unpack_dual(value).tangent is not None
        if value.requires_grad or has_tangent:
            raise TypeError(
                f"{argument} is a tensor that requires a gradient, but options get none; "
                "scale the arrays by it yourself, or detach it if it is not being learned"
            )
    refuse_masked_array(value, argument)
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or np.ndim(value) or np.iscomplexobj(value):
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
        if not -math.inf < value < math.inf:
            raise ValueError(f"{argument} is {value!r}; it must be finite")
    if beta != 0 and not has_destination:
        raise ValueError(f"beta is {beta!r}, but there is nothing to blend with; pass {destination}= or beta=0")


def refuse_masked_array(values: Any, argument: str, remedy: str = "where= (for a loss, -inf logits)") -> None:
    """Raises if `values`, or anything in its nested lists, carries a mask that conversion would silently drop."""
    if isinstance(values, list | tuple):
        for each in values:
            if not isinstance(each, float | int):
                refuse_masked_array(each, argument, remedy)
        return
    # numpy.ma and astropy have a `mask`, and torch.masked has `get_mask`. In pandas, `mask` is only a method.
    mask = getattr(values, "mask", None)
    if (mask is not None and not callable(mask)) or hasattr(values, "get_mask"):
        raise TypeError(
            f"{argument} is or holds a {type(values).__name__} with a mask, which would be ignored; "
            f"pass the plain data, and leave elements out with {remedy}"
        )


def plain_array(values: Any, argument: str) -> Array:
    """`values` as a NumPy array, in its own format."""
    if type(values) is np.ndarray:
        return values
    refuse_masked_array(values, argument)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{argument} is not a rectangular array: {error}") from None


def alias(other_name: str, value: Any, name: str, given: Any, default: Any) -> Any:
    """The `value` passed under an argument's other name, unless it was also `given` under its own."""
    if given is not default:
        raise TypeError(f"{name}={given!r} and {other_name}={value!r} are two names for one argument; pass one")
    return value
