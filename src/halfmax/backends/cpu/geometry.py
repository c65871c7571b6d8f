"""Reduces any shapes and strides to the few axes that a kernel walks, and chooses its tiling."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.runtime.interface import MAX_OPERANDS
from halfmax.backends.cpu.scratch import MAX_LANEWISE_PARTS, MAX_PARTS
from halfmax.backends.cpu.variant import OUT, PER_ROW, Tiling
from halfmax.core.layouts import Axis, ceil_div, innermost_first, is_packed, merged

# These set the order of additions, so changing them changes results.
VECTORS_IN_A_BLOCK = 256
"""Bounds the serial additions in one lane, and with them the error of a sum."""
MAX_WHOLE_COLUMN = 1024
"""Where each lane is a row, a row up to this length is one block, so that its terms can be kept."""

MAX_FOLDED_BLOCK = 15 * MAX_WHOLE_COLUMN
"""In elements. A vector's worth of such rows just fits in the scratch for a transposed tile."""

NO_AXIS = Axis(1, (0,) * MAX_OPERANDS)


class Geometry(NamedTuple):
    """Strides are in bytes, by slot."""

    tiling: Tiling
    block: int
    """The positions in one tile, at most."""
    along: list[Axis]
    """The reduced axes, innermost first."""
    across: Axis
    """The axis along which a tile's rows follow each other."""
    outer: list[Axis]
    fold: Axis = NO_AXIS
    """An inner axis too short to fill a vector, such as the 3 of (n, length, 3). It is transposed together with the
    reduced axis, so each step `across` stands for this many interleaved rows."""
    is_split: bool = False
    """Whether a unit is one long row, several blocks of which take the place of a tile's rows."""

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.along)

    @property
    def part_length(self) -> int:
        most_parts = MAX_PARTS if self.tiling == "rows" else MAX_LANEWISE_PARTS
        return self.block * ceil_div(self.length, self.block * most_parts)

    @property
    def has_transposed_input(self) -> bool:
        """Whether an input's rows lie closer together than the elements of one, as in a transposed gradient."""
        steps = zip(self.across.strides[:OUT], self.along[0].strides, strict=False)
        return any(0 < abs(across) < abs(along) for across, along in steps)

    def is_packed(self, slot: int, itemsize: int) -> bool:
        """Whether vectors can be loaded from this operand where it lies."""
        if self.tiling == "columns":
            step = self.along[0].strides[slot]
            return is_packed([self.across], slot, itemsize) and is_packed(self.along, slot, step)
        return is_packed([self.fold, *self.along], slot, itemsize)

    def is_broadcast(self, slot: int) -> bool:
        """Whether an input has one value for all the lanes of a vector."""
        return slot < OUT and self.tiling != "transposed" and self.is_packed(slot, 0)

    def gathered(self, itemsizes: list[int]) -> tuple[bool, ...]:
        """See `Variant.gathered`. An operand that the call lacks has itemsize 0."""
        return tuple(not (self.is_packed(slot, itemsizes[slot]) or self.is_broadcast(slot)) for slot in range(PER_ROW))


def geometry_of(
    axes: list[Axis], reduced: tuple[int, ...], lead: int, itemsize: int, width: int, shortest: int
) -> Geometry:
    """The loops follow the operand in slot `lead`, whose `itemsize` is given. Axes under `shortest` are transposed.

    The order of a sum may depend only on the row's length and on whether its innermost axis is contiguous.
    "rows" adds in one order and the other two tilings in another, so only the choice between those two is free.
    """
    order = innermost_first([axis.strides[lead] for axis in axes])
    along = merged([axes[each] for each in order if each in reduced], MAX_OPERANDS)
    others = merged([axes[each] for each in order if each not in reduced], MAX_OPERANDS)
    length, step = math.prod(axis.size for axis in along), along[0].strides[lead]
    if step == itemsize and length >= shortest:
        rows = Geometry("rows", VECTORS_IN_A_BLOCK * width, along, *_across_and_outer(others, width))
        if length > rows.block and not rows.has_transposed_input:
            return rows._replace(across=NO_AXIS, outer=others, is_split=True)
        return rows

    block = length if length <= MAX_WHOLE_COLUMN else VECTORS_IN_A_BLOCK
    fold, inner = NO_AXIS, others[0]
    if inner.size > 1 and not 0 < abs(step) < abs(inner.strides[lead]):
        wastes_lanes = inner.size < 2 * width and inner.size % width != 0
        lacks_bundles = inner.size < shortest and any(each.size >= 4 * width for each in others[1:])
        if not (wastes_lanes or lacks_bundles) or inner.size * block > MAX_FOLDED_BLOCK:
            return Geometry("columns", block, along, inner, others[1:])
        fold, others = inner, others[1:] or [Axis(1, inner.strides)]
    across, outer = _across_and_outer(others, width)
    fills_bundles_alone = fold.size == 1 and length >= 4 * width * block
    if length > block and (fills_bundles_alone or 2 * across.size <= width):
        return Geometry("transposed", block, along, NO_AXIS, others, fold, is_split=True)
    if fold.size > across.size:
        return Geometry("columns", block, along, fold, others)
    return Geometry("transposed", block, along, across, outer, fold)


def _across_and_outer(others: list[Axis], width: int) -> tuple[Axis, list[Axis]]:
    """Tiles span the innermost axis that can fill a vector, or else the longest."""
    outer = list(others)
    return outer.pop(max(range(len(outer)), key=lambda each: min(outer[each].size, width))), outer
