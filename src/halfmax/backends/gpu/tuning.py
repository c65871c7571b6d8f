"""How rows are cut into tiles and parts, and how many threads take a tile.

A row's bits depend on its `TileShape`, so that follows only from its length, the formats and whether it is
contiguous. The number of rows and their alignment decide only the `LaunchShape`, which changes no result.
"""

import math
from typing import NamedTuple

from halfmax.core.layouts import ceil_div

VECTOR_BYTES = 16
WIDEST_WARP = 64
MAX_THREADS = 512
"""It leaves each thread 128 registers on NVIDIA GPUs."""
MAX_ROWS_PER_THREAD = 4
"""A thread keeps a summary for each row that it loads, so wider loads across rows would cost more than they save."""


class Limits(NamedTuple):
    """In elements. The first three are for 16-bit softmax, and shrink for ops that need more registers."""

    per_thread: int = 32
    on_chip: int = 32768
    """The longest row that stays in registers."""
    columns_on_chip: int = 512
    odd_on_chip: int = 512
    """Longer rows of odd length are streamed, which loads whole vectors at any alignment."""
    min_threads: int = 128
    min_columns: int = 64
    column_lanes: int = 16
    part: int = 16384
    """The shortest part. Parts grow so that a row has at most `few_parts`, or if very long, `many_parts`."""
    column_part: int = 256
    few_parts: int = 16
    many_parts: int = 512
    many_parts_from: int = 1 << 20
    groups_to_fill_a_gpu: int = 512
    """With fewer groups of rows, the parts of a row go to different programs."""


LIMITS = Limits()


class TileShape(NamedTuple):
    """A tile's sizes along a row, on the axes that `loops.axes` describes."""

    repeats: int
    lanes: int
    slots: int
    max_parts: int
    """0 if the row is one tile."""

    @property
    def block(self) -> int:
        return self.repeats * self.lanes * self.slots


class LaunchShape(NamedTuple):
    rows: int
    """The rows in a tile."""
    rows_per_thread: int
    """The neighbouring rows that a thread loads as one vector, where rows are not contiguous."""
    threads: int


class RegisterCost(NamedTuple):
    """The registers that an op needs for each element, where 16-bit softmax needs 1."""

    held: int
    """Held for an element until its row's sums are known, doubled if there are many sums. 0 if nothing is held."""
    working: int
    """While it is being computed on."""
    has_finish: bool


def tile_shape(length: int, is_contiguous: bool, itemsize: int, cost: RegisterCost) -> TileShape:
    per_thread, padded = _per_thread(cost), _next_power_of_two(length)
    max_parts = LIMITS.few_parts if length < LIMITS.many_parts_from else LIMITS.many_parts
    if is_contiguous:
        slots, streamed = VECTOR_BYTES // itemsize, LIMITS.min_threads * per_thread
        longest = LIMITS.on_chip // cost.held if cost.held else 2 * streamed
        is_whole = padded <= (LIMITS.odd_on_chip if length % 2 else longest)
        block, slots = (padded, math.gcd(length, slots)) if is_whole else (min(padded, streamed), slots)
        # Few lanes are best, as each repeats the per-row work. But stores need four to fill whole memory sectors, and
        # with one lane of one slot the repeats would be contiguous, so Triton would spread threads over them.
        fewest = 4 if cost.has_finish else 2 if slots == 1 else 1
        lanes = min(max(block // per_thread, fewest), MAX_THREADS, block // slots)
    else:
        is_whole, slots = padded <= LIMITS.columns_on_chip * per_thread // LIMITS.per_thread, 1
        # The threads that stream a tile also merge its parts, so many parts need many lanes.
        streamed = max(LIMITS.column_lanes, max_parts // 2) * per_thread // MAX_ROWS_PER_THREAD
        block = padded if is_whole else streamed
        fits_one_lane = is_whole and block <= min(LIMITS.per_thread, 2 * per_thread)
        lanes = 1 if fits_one_lane else block * MAX_ROWS_PER_THREAD // per_thread
    return TileShape(block // (lanes * slots), lanes, slots, 0 if is_whole else max_parts)


def part_length(tile: TileShape, length: int, is_contiguous: bool) -> int:
    if not tile.max_parts:
        return length
    shortest = max(LIMITS.part if is_contiguous else LIMITS.column_part, ceil_div(length, tile.max_parts))
    return ceil_div(shortest, tile.block) * tile.block


def launch_shape(tile: TileShape, is_contiguous: bool, rows: int, alignment: int, cost: RegisterCost) -> LaunchShape:
    """`alignment` divides the number of rows and the strides, so that many neighbouring rows form an aligned vector."""
    per_thread = _per_thread(cost)
    rows_to_fill = LIMITS.min_threads * per_thread // (2 * tile.block)
    if is_contiguous:
        threads = max(tile.lanes, WIDEST_WARP if tile.max_parts else LIMITS.min_threads)
        return LaunchShape(max(threads // tile.lanes, 0 if tile.max_parts else rows_to_fill), 1, threads)
    rows_per_thread = math.gcd(alignment, MAX_ROWS_PER_THREAD, 2 * per_thread // tile.repeats)
    wanted = max(LIMITS.min_columns, LIMITS.min_threads * rows_per_thread // tile.lanes, rows_to_fill)
    enough = max(_next_power_of_two(rows), MAX_ROWS_PER_THREAD, WIDEST_WARP // tile.lanes)
    max_threads = MAX_THREADS // 2 if cost.held > cost.working else MAX_THREADS  # Fewer threads get more registers.
    tile_rows = min(wanted, max_threads * per_thread // tile.block, enough)
    rows_per_thread = min(rows_per_thread, tile_rows, tile_rows * tile.lanes // WIDEST_WARP or 1)
    threads = tile_rows * tile.block // max(tile.repeats * rows_per_thread, per_thread)
    return LaunchShape(tile_rows, rows_per_thread, max(threads, WIDEST_WARP))


def is_streamed(tile: TileShape, parts: int, groups: int, reads_twice: bool) -> bool:
    """Whether one program should take all the parts of its rows, which saves a launch or lets the cache help."""
    is_worthwhile = parts == 1 or (reads_twice and groups >= LIMITS.groups_to_fill_a_gpu)
    return is_worthwhile and tile.max_parts == LIMITS.few_parts


def _per_thread(cost: RegisterCost) -> int:
    return max(LIMITS.per_thread // cost.working, 4)


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
