"""The kernel of `topk_softmax` for long rows: find the cut, sort only the k classes above it, and sum the row."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.args import Rates
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.jit.statics import as_config
from halfmax.backends.cpu.kernels.elementary import ExpShift, shift_for
from halfmax.backends.cpu.sampling import layout
from halfmax.backends.cpu.sampling.bisection import counting
from halfmax.backends.cpu.sampling.config import Config
from halfmax.backends.cpu.sampling.cuts import Cut, find_cut
from halfmax.backends.cpu.sampling.rows import (
    Args,
    Row,
    args_of,
    block_at,
    block_count,
    block_maxima,
    find_maxima,
    in_scratch,
    logits,
    packed,
    pad,
    row_at,
    staged,
    task_at,
)
from halfmax.backends.cpu.sampling.shortlist import position_of, shortlisted
from halfmax.backends.cpu.sampling.top_values import (
    normaliser,
    probability,
    rates_of,
    results_at,
    term,
    write_invalid_row,
    write_place,
)
from halfmax.backends.cpu.simd.arithmetic import splat
from halfmax.backends.cpu.simd.compensated import Compensated, add, plus
from halfmax.backends.cpu.simd.lanes import all_true, spread_lane, sum_of_vectors
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.records import record_reader, write_record
from halfmax.backends.cpu.simd.selection import any_true, first_lane, read_item, write_item


class Ranked(NamedTuple):
    logit: float
    number: int


RANKED_BYTES = 16

_ranked_at = record_reader(Ranked)


@kernel
def work(constants: Config, task_address: int) -> None:
    config, task = as_config(constants), task_at(task_address, 0)
    args = args_of(task)
    for number in range(task.first_unit, task.end_unit):
        row, results = packed(config, args, row_at(config, args, number)), results_at(args, number)
        row_max = find_maxima(config, args, row)
        if abs(row_max) < math.inf:
            _top(config, args, rates_of(config, task), row, row_max, results)
        else:
            write_invalid_row(config, args, row, results)


@kernel
def _top(config: Config, args: Args, rates: Rates, row: Row, row_max: float, results: tuple[int, int]) -> None:
    k, ranked = args.sizes.k, _ranked_top(config, args, row, row_max)
    top = in_scratch(config, args, layout.CANDIDATES_AT)
    for place in range(k):
        write_item(top, place, _ranked_at(ranked, place).logit)
    pad(config, top, k)

    shift, zero = shift_for(config, rates, splat(config.lanes, row_max)), splat(config.lanes, 0.0)
    by_lane = others = Compensated(zero, zero)
    if args.sizes.renormalize:
        for place in range(1, k, config.width):
            x = load(config.lanes, top, place, config.width)
            by_lane = add(by_lane, Compensated(term(config, rates, shift, x), zero))
    else:
        by_lane = _sum_without(config, args, rates, row, shift, _ranked_at(ranked, 0).number)
    for lane in range(config.width):
        others = add(others, spread_lane(by_lane, lane))
    total = normaliser(config, args, rates, splat(config.lanes, row_max), shift, others)

    for place in range(0, k, config.width):
        x = load(config.lanes, top, place, config.width)
        store(top, place, config.width, probability(config, args, rates, total, x))
    for place in range(k):
        write_place(config, args, results, place, read_item(top, place), _ranked_at(ranked, place).number)


@kernel
def _ranked_top(config: Config, args: Args, row: Row, row_max: float) -> int:
    """The address of the first k classes, as `Ranked` records in rank order."""
    k, ranked = args.sizes.k, args.scratch + layout.RANKED_AT
    listed, is_shortlist = shortlisted(config, args, row, row_max, k)
    cut = find_cut(config, args, listed, counting(row_max), float(k), float(listed.length), -math.inf)
    _list_kept(config, args, listed, cut, ranked)
    if is_shortlist:
        for place in range(k):
            kept = _ranked_at(ranked, place)
            write_record(ranked, place, Ranked(kept.logit, position_of(config, args, kept.number)))
    return _sorted(ranked, ranked + k * RANKED_BYTES, k)


@kernel
def _list_kept(config: Config, args: Args, row: Row, cut: Cut, ranked: int) -> None:
    """Write the k classes that the cut keeps, in index order."""
    count, ties_left = 0, cut.ties
    for number in range(block_count(config, row)):
        if all_true(block_maxima(config, args, number) < cut.value):
            continue
        block = block_at(config, args, row, number)
        for index in range(0, block.size, config.width):
            x = logits(config, config.lanes, block, index)
            if not (any_true(x >= cut.value) if ties_left > 0 else any_true(x > cut.value)):
                continue
            for lane in range(config.width):
                logit = first_lane(spread_lane(x, lane))
                if logit > cut.value or (logit == cut.value and ties_left > 0):
                    write_record(ranked, count, Ranked(logit, number * config.block_length + index + lane))
                    count, ties_left = count + 1, ties_left - (logit == cut.value)
            if count == args.sizes.k:
                return


@kernel
def _sorted(source: int, spare: int, count: int) -> int:
    """A bottom-up merge sort by falling logit, which keeps ties in order. Returns whichever array has the result."""
    run = 1
    while run < count:
        for start in range(0, count, 2 * run):
            left, middle, end = start, min(start + run, count), min(start + 2 * run, count)
            right = middle
            for place in range(start, end):
                is_higher = _ranked_at(source, right).logit > _ranked_at(source, left).logit
                takes_right = (left == middle) | ((right < end) & is_higher)
                taken = _ranked_at(source, right if takes_right else left)
                write_record(spare, place, Ranked(taken.logit, taken.number))
                left, right = left + 1 - takes_right, right + takes_right
        source, spare, run = spare, source, 2 * run
    return source


@kernel
def _sum_without(config: Config, args: Args, rates: Rates, row: Row, shift: ExpShift, omitted: int) -> Compensated:
    """Lane by lane, the sum of the row's terms but one. That one is replaced by -inf in a copy of its block."""
    zero = splat(config.lanes, 0.0)
    total = Compensated(zero, zero)
    for number in range(block_count(config, row)):
        first, partial = number * config.block_length, Compensated(zero, zero)
        if first <= omitted < first + config.block_length:
            block = staged(config, args, row, first, min(config.block_length, row.length - first), 0)
            store(stream(config.x, block.x), omitted - first, 1, splat(config.lanes, -math.inf))
        else:
            block = block_at(config, args, row, number)
        for index in range(0, block.size, config.bundle_width):
            x = logits(config, config.bundle, block, index)
            partial = plus(partial, sum_of_vectors(term(config, rates, shift, x)))
        total = add(total, partial)
    return total
