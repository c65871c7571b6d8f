"""What the planner and the kernels agree on: the variants, the run-time sizes, and the use of scratch."""

from typing import NamedTuple

from halfmax.backends.cpu.simd.storage import Storage

SLOTS = {
    "x": 0,
    "where": 1,
    "indices": 2,
    "top": 3,
    "temperatures": 4,
    "top_ks": 5,
    "top_ps": 6,
    "min_ps": 7,
    "uniform": 8,
    "uniform_middle": 9,
    "uniform_low": 10,
}
X, WHERE, INDICES, TOP, TEMPERATURES, TOP_KS, TOP_PS, MIN_PS, UNIFORM, UNIFORM_MIDDLE, UNIFORM_LOW = SLOTS.values()


class Variant(NamedTuple):
    kernel: str
    """The module in this package whose `work` is the entry point."""
    x: Storage
    has_mask: bool
    itemsize: int
    """Of the compute format."""


class Sizes(NamedTuple):
    """A table of lines follows this record. A line is one number, and then one for each slot.

    The first line has each operand's item size, or 0 if the call lacks it. The others are axes, as a size and
    strides in bytes: the classes' axis, and then `outer_rank` axes over the rows, innermost first.
    """

    length: int
    rows: int
    outer_rank: int
    k: int
    renormalize: int
    log: int
    keep_ties: int


LINE_BYTES = 8 * (1 + len(SLOTS))

MAX_LENGTH = 1 << 24
MAX_K = 1 << 16
"""Longer rows and larger k would not fit in scratch."""
MAX_COPIED_LENGTH = 3 << 17
MAX_CANDIDATES, MAX_SHORTLIST = 1 << 16, 1 << 15

# Byte offsets in scratch. The arrays that are read side by side start in different cache sets.
_MIB = 1 << 20
STAGED_X_AT, STAGED_WHERE_AT = 0, _MIB // 2
BLOCK_MASSES_AT, BLOCK_TIES_AT, MAXIMA_AT = _MIB, 2 * _MIB + 512, 3 * _MIB + 1024
WEIGHTS_AT, CANDIDATES_AT, RANKED_AT = 7 * _MIB + 2048, 12 * _MIB, 13 * _MIB
COPIED_X_AT, COPIED_WHERE_AT = 8 * _MIB, 11 * _MIB  # WEIGHTS_AT overlaps these only for rows too long to copy.
SHORTLIST_AT, POSITIONS_AT, TRUE_AT = 15 * _MIB + 256, 15 * _MIB + _MIB // 2, 16 * _MIB - 64
