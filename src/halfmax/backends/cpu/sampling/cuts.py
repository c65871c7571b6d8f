"""Where top-k or top-p cuts a row, found without sorting it.

Both ask for the shortest prefix, in rank order, whose weight reaches a target: top-k counts, and top-p sums
exponentials. A cheap guess gives a band of logits that should hold the cut. One pass collects the logits in that band,
and bisection finishes among them. A wrong guess only costs another pass.
"""

import math
from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.sampling import layout
from halfmax.backends.cpu.sampling.bisection import (
    Measure,
    Weighted,
    counting,
    fill_weights,
    select,
    split,
    weight_of,
    weights_of,
)
from halfmax.backends.cpu.sampling.config import Config
from halfmax.backends.cpu.sampling.layout import MAX_CANDIDATES
from halfmax.backends.cpu.sampling.rows import (
    Args,
    Block,
    Row,
    block_at,
    block_count,
    block_maxima,
    block_table,
    in_scratch,
    logits,
    pad,
    staging,
)
from halfmax.backends.cpu.simd.arithmetic import splat, where
from halfmax.backends.cpu.simd.grids import sum_of_lanes
from halfmax.backends.cpu.simd.lanes import sum_of_vectors
from halfmax.backends.cpu.simd.memory import store
from halfmax.backends.cpu.simd.selection import any_true, append_flagged, copy_item, next_below, read_item, write_item

MAX_SUBSAMPLE, MIN_SUBSAMPLE_SPACING = 2048, 32
MIN_TARGET = 2.0**-200
"""Targets are kept positive, so that a cut always keeps a class."""


class Cut(NamedTuple):
    """Keeps every logit above `value`, and the first `ties` of those that equal it. `ties` is whole, or infinite."""

    value: float
    ties: float


@subroutine
def weigh(config: Config, args: Args, row: Row, measure: Measure, cut: Cut) -> float:
    """The weight that a cut keeps. For each block, its part of that and the ties still to be kept go to scratch."""
    value, ties_left, tie_weight = cut.value, cut.ties, weight_of(config, measure, cut.value)
    if ties_left == math.inf:  # Then they need not be counted.
        value, ties_left = next_below(splat(config.lanes, value)), 0.0
    masses, ties = block_table(config, args, layout.BLOCK_MASSES_AT), block_table(config, args, layout.BLOCK_TIES_AT)
    total, above = 0.0, Measure(measure.row_max, measure.rate, max(measure.floor, value))
    for number in range(block_count(config, row)):
        mass, largest = 0.0, block_maxima(config, args, number)
        write_item(ties, number, ties_left if value == cut.value else math.inf)
        if any_true(largest > above.floor):
            mass = _block_weight(config, block_at(config, args, row, number), above)
        if ties_left > 0 and any_true(largest >= value):
            kept = min(_count_equal(config, block_at(config, args, row, number), value), ties_left)
            mass, ties_left = mass + kept * tie_weight, ties_left - kept
        write_item(masses, number, mass)
        total += mass
    return total


@kernel
def _block_weight(config: Config, block: Block, measure: Measure) -> float:
    total = splat(config.lanes, 0.0)
    if measure.rate == 0:
        for index in range(0, block.size, config.bundle_width):
            total += sum_of_vectors(where(logits(config, config.bundle, block, index) > measure.floor, 1.0, 0.0))
    else:
        for index in range(0, block.size, config.bundle_width):
            total += sum_of_vectors(weights_of(config, measure, logits(config, config.bundle, block, index)))
    return sum_of_lanes(total)


@kernel
def _count_equal(config: Config, block: Block, value: float) -> float:
    equal = splat(config.bundle, 0.0)
    for index in range(0, block.size, config.bundle_width):
        equal += where(logits(config, config.bundle, block, index) == value, 1.0, 0.0)
    return sum_of_lanes(equal)


@kernel
def _has_ties(config: Config, args: Args, row: Row, cut: Cut) -> bool:
    """Whether the row has as many logits at the cut's value as the cut would keep."""
    found = 0.0
    for number in range(block_count(config, row)):
        if found < cut.ties and any_true(block_maxima(config, args, number) >= cut.value):
            found += _count_equal(config, block_at(config, args, row, number), cut.value)
    return found >= cut.ties


@subroutine
def find_cut(config: Config, args: Args, row: Row, measure: Measure, target: float, total: float, low: float) -> Cut:
    """The cut that keeps the fewest classes whose weight reaches `target`. `find_maxima` must have run.

    `total` is the row's weight, and `low` is a value that the cut is known not to be below, or -inf.
    """
    target, high = max(target, MIN_TARGET), math.inf
    if low == -math.inf:
        low = _bound_from_maxima(config, args, row, measure, target)
    bottom, top = low, high
    if low == -math.inf:
        bottom, top = _band_from_subsample(config, args, row, measure, total - target)
    while True:  # The cut's value is in [low, high), and is guessed to be in [bottom, top).
        above = weigh(config, args, row, measure, Cut(top, math.inf)) if top < math.inf else 0.0
        if above >= target and top < high:
            low, bottom, top = top, top, high
            continue
        count, random_member = _collect(config, args, row, bottom, top)
        if count > MAX_CANDIDATES:
            bottom = random_member
            continue
        band, wanted = _list_at(config, args, layout.CANDIDATES_AT, count), max(target - above, MIN_TARGET)
        fill_weights(config, measure, band)
        value, in_band = select(config, band, wanted, bottom, min(top, measure.row_max))
        cut = Cut(value, _rounded_up((wanted - in_band) / weight_of(config, measure, value)))
        # If the band falls short, the classes that equal its bottom may still make up the rest.
        if value > bottom or bottom == low or _has_ties(config, args, row, cut):
            return cut
        high, bottom, top = bottom, low, bottom


@kernel
def _rounded_up(ties: float) -> float:
    return float(math.ceil(ties)) if ties < layout.MAX_LENGTH else math.inf


@kernel
def _list_at(config: Config, args: Args, offset: int, count: int) -> Weighted:
    return Weighted(in_scratch(config, args, offset), in_scratch(config, args, layout.WEIGHTS_AT), count)


@kernel
def _bound_from_maxima(config: Config, args: Args, row: Row, measure: Measure, target: float) -> float:
    """The blocks' maxima are some of the row's logits, so their own cut is a lower bound. -inf if they fall short."""
    maxima = _list_at(config, args, layout.MAXIMA_AT, block_count(config, row) * config.width)
    fill_weights(config, measure, maxima)
    return select(config, maxima, target, -math.inf, measure.row_max)[0]


@kernel
def _band_from_subsample(config: Config, args: Args, row: Row, measure: Measure, dropped: float) -> tuple[float, float]:
    """A band that very likely holds the cut, estimated from the weight that the cut drops.

    That weight is a sum of many small terms, so a subsample estimates it well. The weight kept may be one large term.
    """
    count = min(MAX_SUBSAMPLE, row.length // MIN_SUBSAMPLE_SPACING) & -config.bundle_width
    if count == 0:
        return -math.inf, math.inf
    block, spacing = staging(args, count), row.length / count
    for index in range(count):
        place = int((index + _scattered(index)) * spacing)
        copy_item(config.x, block.x + index * config.x.itemsize, row.x + place * row.x_stride)
        if config.has_mask:
            copy_item(config.mask, block.where + index, row.where + place * row.where_stride)
    some, row_max = _list_at(config, args, layout.CANDIDATES_AT, count), measure.row_max
    for index in range(0, count, config.bundle_width):
        store(some.values, index, config.bundle_width, logits(config, config.bundle, block, index))

    fill_weights(config, measure, some)
    # With rate 0, a logit of -inf also counts as 1, but `split` sums only those above -inf.
    whole = count if measure.rate == 0 else split(config, some, -math.inf).weight_above
    estimate = select(config, some, max(whole - dropped / spacing, MIN_TARGET), -math.inf, row_max)[0]
    fill_weights(config, counting(row_max), some)
    rank = split(config, some, estimate).weight_above
    margin = 4 + 3 * math.sqrt(rank * (1 - rank / count))  # Over three standard deviations of a binomial count.
    bottom = select(config, some, rank + margin, -math.inf, row_max)[0]
    if rank <= margin:
        return bottom, math.inf
    return bottom, split(config, some, select(config, some, rank - margin, -math.inf, row_max)[0]).next_above


@kernel
def _collect(config: Config, args: Args, row: Row, bottom: float, top: float) -> tuple[int, float]:
    """List the logits strictly between two values. Returns their number, and one of them at random.

    If they are too many, the list is useless, and that one (by reservoir sampling) serves to narrow the band.
    """
    candidates, count, random_member = in_scratch(config, args, layout.CANDIDATES_AT), 0, bottom
    for number in range(block_count(config, row)):
        if any_true(block_maxima(config, args, number) > bottom):
            block = block_at(config, args, row, number)
            start = end = min(count, MAX_CANDIDATES)
            for index in range(0, block.size, config.bundle_width):
                x = logits(config, config.bundle, block, index)
                end = append_flagged(candidates, end, (x > bottom) & (x < top), x)
            count += end - start
            choice = int(_scattered(number) * count)
            if choice < end - start:
                random_member = read_item(candidates, start + choice)
    pad(config, candidates, min(count, MAX_CANDIDATES))
    return count, random_member


@kernel
def _scattered(number: int) -> float:
    """The fractional part of number * the golden ratio: a fixed sequence that is spread evenly over [0, 1)."""
    return (number * 0x9E3779B9 & 0xFFFFFFFF) / 2.0**32
