"""The kernel of `sample`: cut the row, find the block in which u falls, and scan that block in float64."""

import math

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.jit.statics import as_config
from halfmax.backends.cpu.sampling import layout
from halfmax.backends.cpu.sampling.bisection import Measure, counting, exponential, representable, weights_of
from halfmax.backends.cpu.sampling.config import Config
from halfmax.backends.cpu.sampling.cuts import Cut, find_cut, weigh
from halfmax.backends.cpu.sampling.rows import (
    Args,
    Row,
    address_of,
    args_of,
    block_at,
    block_count,
    block_table,
    find_maxima,
    in_scratch,
    logits,
    packed,
    read_setting,
    row_at,
    task_at,
    write_index,
)
from halfmax.backends.cpu.sampling.shortlist import position_of, shortlisted
from halfmax.backends.cpu.simd.arithmetic import where
from halfmax.backends.cpu.simd.memory import store
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.simd.selection import read_item, write_item
from halfmax.backends.cpu.simd.types import Stream
from halfmax.core.arguments import TEMPERATURE_LIMIT
from halfmax.core.scalars import ROW_TEMPERATURE_LIMIT, Scalars

_scalars_at = record_reader(Scalars, is_constant=True)


@kernel
def work(constants: Config, task_address: int) -> None:
    config, task = as_config(constants), task_at(task_address, 0)
    args = args_of(task)
    for number in range(task.first_unit, task.end_unit):
        index = _sample(config, args, _scalars_at(task.scalars, 0), number)
        write_index(config, args, address_of(args, layout.INDICES, number), index)


@kernel
def _sample(config: Config, args: Args, scalars: Scalars, number: int) -> int:
    """The drawn class, or the number of classes if the row or one of its settings is invalid."""
    temperature = read_setting(config, args, layout.TEMPERATURES, number, scalars.temperature)
    top_k = read_setting(config, args, layout.TOP_KS, number, scalars.top_k)
    top_p = read_setting(config, args, layout.TOP_PS, number, scalars.top_p)
    min_p = read_setting(config, args, layout.MIN_PS, number, scalars.min_p)
    u, length = _uniform(config, args, number), args.sizes.length
    row = packed(config, args, row_at(config, args, number))
    row_max = find_maxima(config, args, row)
    has_valid_filters = (top_k >= 0) & (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    if not (abs(row_max) < math.inf and 0 <= temperature <= TEMPERATURE_LIMIT and has_valid_filters and 0 <= u < 1):
        return length

    limit = TEMPERATURE_LIMIT if config.compute.itemsize == 8 else ROW_TEMPERATURE_LIMIT
    measure, cut = exponential(config, row_max, min(max(temperature, 1 / limit), limit)), Cut(-math.inf, 0.0)
    row, is_shortlist = shortlisted(config, args, row, row_max, int(min(top_k, length)) if temperature else 1)
    if temperature == 0:
        cut = Cut(row_max, 1.0)
    elif 0 < top_k < row.length:
        cut = find_cut(config, args, row, counting(row_max), top_k, float(row.length), -math.inf)
        if args.sizes.keep_ties:
            cut = Cut(cut.value, math.inf)
    if top_p < 1:
        total = weigh(config, args, row, measure, cut)
        cut = _stricter(cut, find_cut(config, args, row, measure, top_p * total, total, cut.value))
    if min_p > 0:
        gap = temperature * math.log(min_p)
        value = representable(config, row_max + gap)
        cut = _stricter(cut, Cut(value, math.inf if value - row_max >= gap else 0.0))
    index = _draw(config, args, row, measure, cut, u)
    return position_of(config, args, index) if is_shortlist else index


@kernel
def _uniform(config: Config, args: Args, number: int) -> float:
    u = 0.0
    for slot in range(layout.UNIFORM, layout.UNIFORM_LOW + 1):
        u += read_setting(config, args, slot, number, 0.0)
    return u


@kernel
def _stricter(a: Cut, b: Cut) -> Cut:
    return a if a.value > b.value or (a.value == b.value and a.ties < b.ties) else b


@kernel
def _draw(config: Config, args: Args, row: Row, measure: Measure, cut: Cut, u: float) -> int:
    """u is rescaled to the block's own sum, so the rounding of a block's mass cannot swallow a small class."""
    total, masses = weigh(config, args, row, measure, cut), block_table(config, args, layout.BLOCK_MASSES_AT)
    number, fraction = _invert(masses, block_count(config, row), u * total)
    ties_left = read_item(block_table(config, args, layout.BLOCK_TIES_AT), number)
    block = block_at(config, args, row, number)
    values, weights = in_scratch(config, args, layout.CANDIDATES_AT), in_scratch(config, args, layout.WEIGHTS_AT)
    for index in range(0, block.size, config.width):
        x = logits(config, config.lanes, block, index)
        store(values, index, config.width, x)
        store(weights, index, config.width, where(x < cut.value, 0.0, weights_of(config, measure, x)))
    mass, count = 0.0, min(block.size, row.length - number * config.block_length)
    for index in range(count):
        if read_item(values, index) == cut.value:
            ties_left -= 1
            if ties_left < 0:
                write_item(weights, index, 0.0)
        mass += read_item(weights, index)
    return number * config.block_length + _invert(weights, count, fraction * mass)[0]


@kernel
def _invert(weights: Stream, count: int, point: float) -> tuple[int, float]:
    """The first weight at which the running sum exceeds `point`, and the fraction of it that lies before the point.

    If rounding has put the point past the end, it is the last weight that is not 0.
    """
    before = 0.0
    for index in range(count):
        weight = read_item(weights, index)
        if before + weight > point:
            return index, (point - before) / weight
        before += weight
    last = count - 1
    while last > 0 and read_item(weights, last) == 0:
        last -= 1
    return last, 1.0
