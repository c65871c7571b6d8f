"""Reduces any shapes and strides to the few axes that a kernel walks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from halfmax.backends.gpu.args import Strides
from halfmax.core.layouts import Axis, innermost_first, is_packed, merged

SHORT_AXIS = 32
"""Tiles across a shorter axis would be mostly empty, so they take their rows from all unreduced axes together."""


class Geometry(NamedTuple):
    """Strides are in elements, by operand. Operand 0 is the input whose layout chooses the loop."""

    across: list[Axis]
    """The unreduced axes that number a tile's rows. The remaining ones are `outer`."""
    along: list[Axis]
    """The reduced axes, innermost first."""
    outer: list[Axis]

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.along)

    @property
    def rows(self) -> int:
        return math.prod(axis.size for axis in self.across)

    @property
    def is_contiguous(self) -> bool:
        return is_packed(self.along, 0, 1)

    def strides(self, operand: int) -> Strides:
        return Strides(*(_strides_on(axes, operand) for axes in self))

    def is_packed(self, operand: int) -> bool:
        """Whether the elements that a tile would load as a vector lie side by side in this operand."""
        across, along, _ = self.strides(operand)
        return is_packed(self.along, operand, 1) if self.is_contiguous else across == (1,) and len(along) == 1

    def other_strides(self, operand: int) -> tuple[int, ...]:
        """A packed operand's strides apart from the 1. They decide whether all of its vectors are aligned."""
        across, along, outer = self.strides(operand)
        return (*across, *outer) if self.is_contiguous else (*along, *outer)


def geometry_of(shape: Sequence[int], strides: Sequence[Sequence[int]], reduced: tuple[int, ...]) -> Geometry:
    axes = [Axis(size, tuple(each[axis] for each in strides)) for axis, size in enumerate(shape)]
    order, operands = innermost_first(strides[0]), len(strides)
    along = merged([axes[each] for each in order if each in reduced], operands)
    others = merged([axes[each] for each in order if each not in reduced], operands)
    # Rows that are neighbours in memory share loads. Otherwise the longest axis fills the tiles best.
    across = max(others, key=lambda axis: (axis.strides[0] == 1, axis.size))
    together = Geometry(others, along, merged([], operands))
    if across.size < SHORT_AXIS and together.rows > 2 * SHORT_AXIS and not together.is_contiguous:
        return together
    others.remove(across)
    return Geometry([across], along, merged(others, operands))


def _strides_on(axes: list[Axis], operand: int) -> tuple[int, ...]:
    strides = tuple(axis.strides[operand] for axis in axes)
    return strides[:1] if is_packed(axes, operand, strides[0]) else strides
