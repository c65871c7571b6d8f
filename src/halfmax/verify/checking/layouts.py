"""The ways in which a 2-D input can lie in memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from halfmax.core.formats import Array

SPARE = 4096
"""Spare elements after each input, so that a kernel that reads past the end does not crash."""


class Placement(NamedTuple):
    """Strides and offset, in elements."""

    row_stride: int
    column_stride: int
    offset: int = 0


LAYOUTS: dict[str, Callable[[int, int], Placement]] = {
    "packed": lambda rows, width: Placement(width, 1),
    "sliced": lambda rows, width: Placement(width + 16, 1),
    "strided": lambda rows, width: Placement(2 * width, 2),
    "transposed": lambda rows, width: Placement(1, rows),
    "reversed": lambda rows, width: Placement(width, -1, width - 1),
    "broadcast": lambda rows, width: Placement(0, 1),
}


def view(memory: Array, shape: tuple[int, ...], placement: Placement) -> Array:
    size = memory.itemsize
    strides = (placement.row_stride * size, placement.column_stride * size)
    return np.ndarray(shape, memory.dtype, memory, placement.offset * size, strides)


def lay_out(values: Array, placement: Placement) -> Array:
    """Flat memory that holds `values` at `placement`, and is long enough to be misread as packed."""
    rows, width = values.shape
    memory = np.zeros(rows * max(placement.row_stride, width) + width + SPARE, values.dtype)
    view(memory, values.shape, placement)[...] = values
    return memory
