"""Shrinks a long row to a few classes that are sure to include its top k. Later steps treat those as the row."""

import math

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.sampling import layout
from halfmax.backends.cpu.sampling.bisection import Weighted, counting, fill_weights, select
from halfmax.backends.cpu.sampling.config import Config
from halfmax.backends.cpu.sampling.rows import (
    Args,
    Row,
    block_at,
    block_count,
    block_maxima,
    find_maxima,
    in_scratch,
    logits,
    pad,
)
from halfmax.backends.cpu.simd.arithmetic import maximum, splat
from halfmax.backends.cpu.simd.grids import lane_numbers
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.selection import any_true, append_flagged, next_below, read_item
from halfmax.backends.cpu.simd.system import write_flag

GROUPS_PER_CLASS = 4
"""With 4k groups, a row in random order gives a list of about 1.15k."""
MAX_K = 1 << 12


@kernel
def shortlisted(config: Config, args: Args, row: Row, row_max: float, k: int) -> tuple[Row, bool]:
    """The shortlist and True; or the row and False, if a list would not be much shorter.

    `find_maxima` must have run on the row, and afterwards has run on the result.
    """
    if not 0 < k <= min(MAX_K, (block_count(config, row) - 1) * config.width * 3 // 4):
        return row, False
    bound = row_max if k == 1 else _lower_bound(config, args, row, row_max, k)
    count = _list_from(config, args, row, bound, k) if bound > -math.inf else 0
    if count == 0:
        return row, False
    values, address = in_scratch(config, args, layout.CANDIDATES_AT), args.scratch + layout.SHORTLIST_AT
    pad(config, values, count)
    length = (count + config.bundle_width - 1) & -config.bundle_width
    for index in range(0, length, config.width):
        store(stream(config.x, address), index, config.width, load(config.lanes, values, index, config.width))
    write_flag(args.scratch + layout.TRUE_AT, True)
    shortlist = Row(address, args.scratch + layout.TRUE_AT, config.x.itemsize, 0, length)
    find_maxima(config, args, shortlist)
    return shortlist, True


@kernel
def position_of(config: Config, args: Args, index: int) -> int:
    """Where a class of the shortlist is in the whole row."""
    return int(read_item(in_scratch(config, args, layout.POSITIONS_AT), index))


@kernel
def _lower_bound(config: Config, args: Args, row: Row, row_max: float, k: int) -> float:
    """Deal the row's classes into groups. The k-th largest of the groups' maxima is at most the row's k-th largest."""
    maxima, count = in_scratch(config, args, layout.MAXIMA_AT), block_count(config, row) * config.width
    groups = (min(GROUPS_PER_CLASS * k, count) + config.bundle_width - 1) & -config.bundle_width
    folded = Weighted(
        in_scratch(config, args, layout.CANDIDATES_AT), in_scratch(config, args, layout.WEIGHTS_AT), groups
    )
    for first in range(0, groups, config.bundle_width):
        largest = splat(config.bundle, -math.inf)
        for index in range(first, count, groups + 1):  # The odd step spreads one lane's classes over all groups.
            largest = maximum(load(config.bundle, maxima, index, config.bundle_width), largest)
        store(folded.values, first, config.bundle_width, largest)
    fill_weights(config, counting(row_max), folded)
    return select(config, folded, float(k), -math.inf, row_max)[0]


@kernel
def _list_from(config: Config, args: Args, row: Row, bound: float, k: int) -> int:
    """List the logits from `bound` up, and their positions. Returns their number, or 0 if they are too many."""
    values, positions = in_scratch(config, args, layout.CANDIDATES_AT), in_scratch(config, args, layout.POSITIONS_AT)
    count, floor, most = 0, next_below(splat(config.lanes, bound)), min(layout.MAX_SHORTLIST, row.length // 4)
    for number in range(block_count(config, row)):
        if not any_true(block_maxima(config, args, number) > floor):
            continue
        block = block_at(config, args, row, number)
        for first in range(0, block.size, config.bundle_width):
            if any_true(logits(config, config.bundle, block, first) > floor):
                for index in range(first, first + config.bundle_width, config.width):
                    x = logits(config, config.lanes, block, index)
                    places = lane_numbers(config.lanes) + (number * config.block_length + index)
                    append_flagged(positions, count, x > floor, places)
                    count = append_flagged(values, count, x > floor, x)
        if count > most:
            return 0
        if count >= k and not args.sizes.keep_ties:  # Later classes that only equal the bound rank below these.
            floor = bound
    return count
