"""The losses' argument checks, shared by every front end and the reference."""

from typing import Any, NamedTuple

import numpy as np
from numpy.exceptions import AxisError

from halfmax.core.arguments import Shape, as_integer, plain_array, real_number, reduced_axes
from halfmax.core.formats import Array

REDUCTION_NAMES = ("mean", "sum", "none")

DIVISOR_LIMIT = 1e18
"""Temperatures and softcaps lie between this and its reciprocal, where float32 can still scale by them."""
LARGEST_SCALE = 1e30
INDEX_LIMIT = 2**31
LARGEST_INDEX = 2**63 - 1


class LossOptions(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float | None

    def checked(self) -> "LossOptions":
        if not isinstance(self.reduction, str) or self.reduction not in REDUCTION_NAMES:
            raise ValueError(f"reduction is {self.reduction!r}; accepted: 'mean', 'sum' or 'none'")
        return LossOptions(
            ignored_index(self.ignore_index),
            self.reduction,
            bounded(self.label_smoothing, "label_smoothing", 0.0, 1.0),
            bounded(self.z_loss, "z_loss", 0.0, LARGEST_SCALE),
            None if self.softcap is None else divisor(self.softcap, "softcap"),
        )


def bounded(value: Any, argument: str, least: float, most: float) -> float:
    number = real_number(value, argument)
    if not least <= number <= most:
        raise ValueError(f"{argument} is {number!r}; accepted: from {least:g} to {most:g}")
    return number


def divisor(value: Any, argument: str) -> float:
    return bounded(value, argument, 1 / DIVISOR_LIMIT, DIVISOR_LIMIT)


def class_axis(axis: Any, ndim: int) -> int:
    if as_integer(axis) is None:
        raise TypeError(f"axis is {axis!r}; accepted: one int, for the axis of the classes")
    if ndim == 0:
        raise AxisError(f"axis {axis} is out of bounds for 0-d logits; they need an axis of classes")
    return reduced_axes(axis, ndim)[0]


def ignored_index(value: Any) -> int:
    index = as_integer(value)
    if index is None or not -INDEX_LIMIT <= index < INDEX_LIMIT:
        raise (TypeError if index is None else ValueError)(f"ignore_index is {value!r}; accepted: an int of 32 bits")
    return index


def rank_of(values: Any, argument: str) -> int:
    return values.ndim if hasattr(values, "ndim") else plain_array(values, argument).ndim


def holds_probabilities(target: Any, logits: Shape, axis: int, ignore_index: int) -> bool:
    """Whether `target` has the logits' rank. If so, it is checked as probabilities."""
    array = target if hasattr(target, "dtype") else plain_array(target, "target")
    if array.ndim != len(logits):
        return False
    if "int" in str(array.dtype):
        raise ValueError(
            f"target holds integers of shape {tuple(array.shape)}; accepted: class indices of shape "
            f"{logits[:axis] + logits[axis + 1 :]}, or probabilities as floats in the logits' shape, {logits}"
        )
    check_soft_target(tuple(array.shape), logits, axis, ignore_index)
    return True


def index_array(values: Any, argument: str) -> Array:
    """`values` as a NumPy array of native int32 or int64."""
    array = plain_array(values, argument)
    if array.dtype.kind not in "iu" and array.size:
        raise not_indices(argument, array.dtype)
    if array.dtype.kind == "u" and array.itemsize == 8:
        array = np.minimum(array, LARGEST_INDEX)  # As int64, a larger one could wrap round to ignore_index.
    return array if array.dtype in (np.int32, np.int64) else np.asarray(array, np.int64)


def not_indices(argument: str, dtype: Any) -> TypeError:
    also = ", or probabilities in the logits' shape" if argument == "target" else ""
    return TypeError(f"{argument} holds {dtype} data; accepted: integer class indices{also}")


def check_index_range(index: Array, classes: int, ignore_index: int) -> None:
    unsigned = index.view(f"u{index.itemsize}")  # Negative indices are then too large.
    if index.size == 0 or unsigned.max() < classes:
        return
    is_stray = (unsigned >= classes) & (index != ignore_index)
    if is_stray.any():
        row = tuple(np.argwhere(is_stray)[0].tolist())
        raise IndexError(
            f"the target or index at {row} is {index[row]}, but there are {classes} classes; "
            f"accepted: at least 0 and below {classes}, or ignore_index ({ignore_index})"
        )


def check_index_shape(argument: str, found: Shape, logits: Shape, axis: int) -> None:
    rows = logits[:axis] + logits[axis + 1 :]
    if found != rows:
        raise ValueError(
            f"{argument} has shape {found}; for logits of shape {logits} with the classes on axis {axis}, "
            f"class indices must have shape {rows}"
        )


def check_soft_target(found: Shape, logits: Shape, axis: int, ignore_index: int) -> None:
    if found != logits:
        raise ValueError(
            f"target has shape {found}; accepted: class indices of shape {logits[:axis] + logits[axis + 1 :]}, "
            f"or probabilities of the logits' shape, {logits}"
        )
    if ignore_index >= 0:
        raise ValueError(f"ignore_index is {ignore_index}, but target holds probabilities; it needs class indices")


def check_weight_shape(found: Shape, classes: int) -> None:
    if found != (classes,):
        raise ValueError(f"weight has shape {found}; it must have one number for each class, so shape ({classes},)")


def check_grad_scale_shape(found: Shape, loss: Shape) -> None:
    if found not in ((), loss):
        raise ValueError(f"grad_scale has shape {found}; accepted: one number, or the loss's shape, {loss}")
