"""The table of launch settings: how rows of a length are cut into tiles and parts.

A row's bits depend on its `Cut`, so that follows from nothing but its length, the formats and whether it is
contiguous. The number of rows and their alignment only decide the `Crew`, which changes no result.
"""

import math
from typing import NamedTuple

from halfmax.core.layouts import ceil_div

VECTOR_BYTES = 16
WIDEST_WARP = 64
MAX_THREADS = 512
"""It leaves each thread 128 registers on NVIDIA cards."""
MAX_ABREAST = 4
"""A thread keeps a summary for each row that it loads, so wider loads across rows would cost more than they save."""


class Limits(NamedTuple):
    """The first three count elements of the lightest op, and shrink for heavier ones."""

    per_thread: int = 32
    on_chip: int = 32768
    """The longest row that stays in registers."""
    columns_on_chip: int = 512
    odd_on_chip: int = 512
    """Longer rows of odd length are streamed, which loads whole vectors at any alignment."""
    least_threads: int = 128
    least_columns: int = 64
    column_lanes: int = 16
    part: int = 16384
    """The shortest. Parts grow so that there are no more than `few_parts`, or `many_parts`."""
    column_part: int = 256
    few_parts: int = 16
    many_parts: int = 512
    many_parts_from: int = 1 << 20
    units_to_fill_a_card: int = 512
    """With fewer, the parts of a row go to different programs."""


LIMITS = Limits()


class Cut(NamedTuple):
    repeats: int
    lanes: int
    slots: int
    most_parts: int
    """0 if the row is one tile."""

    @property
    def block(self) -> int:
        return self.repeats * self.lanes * self.slots


class Crew(NamedTuple):
    rows: int
    """In a tile."""
    abreast: int
    """The neighbouring rows that a thread loads at once, where rows are not contiguous."""
    threads: int


class Demand(NamedTuple):
    """What an op asks of the registers for each element, where the lightest op asks 1."""

    held: int
    """Between the sums and the finisher. 0 if it lacks either."""
    working: int
    finishes: bool


def cut_of(length: int, is_contiguous: bool, itemsize: int, demand: Demand) -> Cut:
    per_thread, padded = _per_thread(demand), _power_of_two_from(length)
    most_parts = LIMITS.few_parts if length < LIMITS.many_parts_from else LIMITS.many_parts
    if is_contiguous:
        slots, streamed = VECTOR_BYTES // itemsize, LIMITS.least_threads * per_thread
        longest = LIMITS.on_chip // demand.held if demand.held else 2 * streamed
        is_whole = padded <= (LIMITS.odd_on_chip if length % 2 else longest)
        block, slots = (padded, math.gcd(length, slots)) if is_whole else (min(padded, streamed), slots)
        # Every lane repeats its row's conclusion, but stores by fewer than four would fill sectors of memory piecemeal.
        # With one lane of one slot, the repeats would be neighbours, and Triton would spread threads over them.
        fewest = 4 if demand.finishes else 2 if slots == 1 else 1
        lanes = min(max(block // per_thread, fewest), MAX_THREADS, block // slots)
    else:
        is_whole, slots = padded <= LIMITS.columns_on_chip * per_thread // LIMITS.per_thread, 1
        # The threads that stream a tile also merge its parts, so many parts need many lanes.
        streamed = max(LIMITS.column_lanes, most_parts // 2) * per_thread // MAX_ABREAST
        block = padded if is_whole else streamed
        fits_one_lane = is_whole and block <= min(LIMITS.per_thread, 2 * per_thread)
        lanes = 1 if fits_one_lane else block * MAX_ABREAST // per_thread
    return Cut(block // (lanes * slots), lanes, slots, 0 if is_whole else most_parts)


def part_length(cut: Cut, length: int, is_contiguous: bool) -> int:
    if not cut.most_parts:
        return length
    shortest = max(LIMITS.part if is_contiguous else LIMITS.column_part, ceil_div(length, cut.most_parts))
    return ceil_div(shortest, cut.block) * cut.block


def crew_of(cut: Cut, is_contiguous: bool, rows: int, grain: int, demand: Demand) -> Crew:
    """`rows` lie side by side, and `grain` divides their number and every distance between their groups."""
    per_thread = _per_thread(demand)
    filling = LIMITS.least_threads * per_thread // (2 * cut.block)
    if is_contiguous:
        threads = max(cut.lanes, WIDEST_WARP if cut.most_parts else LIMITS.least_threads)
        return Crew(max(threads // cut.lanes, 0 if cut.most_parts else filling), 1, threads)
    abreast = math.gcd(grain, MAX_ABREAST, 2 * per_thread // cut.repeats)
    wanted = max(LIMITS.least_columns, LIMITS.least_threads * abreast // cut.lanes, filling)
    room = MAX_THREADS * per_thread // cut.block
    enough = max(_power_of_two_from(rows), MAX_ABREAST, WIDEST_WARP // cut.lanes)
    tile_rows = min(wanted, room, enough)
    abreast = min(abreast, tile_rows, tile_rows * cut.lanes // WIDEST_WARP or 1)
    threads = tile_rows * cut.block // max(cut.repeats * abreast, per_thread)
    return Crew(tile_rows, abreast, max(threads, WIDEST_WARP))


def is_streamed(cut: Cut, parts: int, units: int, reads_twice: bool) -> bool:
    """Whether one program should take all the parts of its rows, which saves a launch or lets the cache help."""
    is_worthwhile = parts == 1 or (reads_twice and units >= LIMITS.units_to_fill_a_card)
    return is_worthwhile and cut.most_parts == LIMITS.few_parts


def _per_thread(demand: Demand) -> int:
    return max(LIMITS.per_thread // demand.working, 4)


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()
