"""The four axes of every tensor in a kernel: repeats, rows, lanes and slots.

A lane is the share of a row that one thread holds: a few repeats of a vector, whose slots are neighbours in memory.
A value for each row, or for each lane, has size 1 on the other axes.
"""

import triton
import triton.language as tl

# Threads should spread over lanes, then rows, and never over repeats. After the contiguous axis, Triton spreads them
# from the last axis to the first, but before 3.7 from the first to the last. Only speed depends on this.
_SPREADS_FROM_LAST = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7)
REPEATS, ROWS, LANES, SLOTS = map(tl.constexpr, (0, 1, 2, 3) if _SPREADS_FROM_LAST else (2, 1, 0, 3))


@triton.jit
def numbered(axis: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    """0, 1, 2 and so on along one axis."""
    numbers = tl.arange(0, size)
    for other in tl.static_range(4):
        if other != axis:
            numbers = tl.expand_dims(numbers, other)
    return numbers


@triton.jit
def filled(rows: tl.constexpr, lanes: tl.constexpr, value: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.full((numbered(ROWS, rows) + numbered(LANES, lanes)).shape, value, dtype)
