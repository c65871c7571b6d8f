"""Shapes and strides, as every back end reasons about them."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One stride for each operand."""


def innermost_first(strides: Sequence[int]) -> list[int]:
    """An array's axes in memory order. Broadcast axes count as outermost."""
    return sorted(range(len(strides)), key=lambda axis: (abs(strides[axis]) or math.inf, -axis))


def is_packed(axes: list[Axis], operand: int, step: int) -> bool:
    for size, strides in axes:
        if size > 1 and strides[operand] != step:
            return False
        step *= size
    return True


def merged(axes: list[Axis], operands: int) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order, but at least one."""
    fewer: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if fewer and axis.strides == tuple(stride * fewer[-1].size for stride in fewer[-1].strides):
            fewer[-1] = Axis(fewer[-1].size * axis.size, fewer[-1].strides)
        else:
            fewer.append(axis)
    return fewer or [Axis(1, (0,) * operands)]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def dense_strides(shape: Sequence[int], order: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The strides of an array with no gaps, whose axes lie in this order, innermost first."""
    strides = [0] * len(shape)
    for axis in order:
        strides[axis] = itemsize
        itemsize = itemsize * shape[axis]
    return tuple(strides)
