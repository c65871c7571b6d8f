"""The probabilities that `topk_softmax` gives, shared by its two kernels."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.args import SCALARS, Rates
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.kernels.elementary import ExpShift, log1p, precise_exp
from halfmax.backends.cpu.kernels.statistics import log_probability
from halfmax.backends.cpu.runtime.interface import Task
from halfmax.backends.cpu.sampling import layout
from halfmax.backends.cpu.sampling.config import Config
from halfmax.backends.cpu.sampling.rows import ALONG, ITEMSIZES, Args, Row, address_of, table_entry, write_index
from halfmax.backends.cpu.simd.compensated import Compensated, plus, rounded
from halfmax.backends.cpu.simd.memory import stream
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.simd.selection import write_item
from halfmax.backends.cpu.simd.system import read_byte
from halfmax.backends.cpu.simd.types import Vec

RATES_AT = SCALARS.size

_rates_at = record_reader(Rates, is_constant=True)


class Normaliser(NamedTuple):
    row_max: Vec
    shift: ExpShift
    total: Vec
    """The sum of the terms; or for logarithms, log(sum(exp(z - max)))."""


@kernel
def rates_of(config: Config, task: Task) -> Rates:
    return _rates_at(task.scalars + RATES_AT, config.compute.itemsize // 8)


@kernel
def term(config: Config, rates: Rates, shift: ExpShift, x: Vec) -> Vec:
    return precise_exp(config, rates, x - shift.offset, shift)


@kernel
def normaliser(
    config: Config, args: Args, rates: Rates, row_max: Vec, shift: ExpShift, others: Compensated
) -> Normaliser:
    """`others` sums the terms of all classes but the first, so that its log-probability keeps its precision near 0."""
    max_term = term(config, rates, shift, row_max)
    if not args.sizes.log:
        return Normaliser(row_max, shift, rounded(plus(others, max_term)))
    rest = others.high / max_term
    lost = (config.exact_fma(-rest, max_term, others.high) + others.low) / max_term
    return Normaliser(row_max, shift, log1p(config, Compensated(rest, lost)))


@kernel
def probability(config: Config, args: Args, rates: Rates, row: Normaliser, x: Vec) -> Vec:
    if args.sizes.log:
        return log_probability(rates, x, row.row_max * rates.headroom, row.total)
    return term(config, rates, row.shift, x) / row.total


@kernel
def results_at(args: Args, row_number: int) -> tuple[int, int]:
    return address_of(args, layout.TOP, row_number), address_of(args, layout.INDICES, row_number)


@kernel
def write_place(config: Config, args: Args, results: tuple[int, int], place: int, value: float, index: int) -> None:
    write_index(config, args, results[1] + place * table_entry(args, ALONG, layout.INDICES), index)
    address = results[0] + place * table_entry(args, ALONG, layout.TOP)
    if table_entry(args, ITEMSIZES, layout.TOP) == 4:
        write_item(stream(config.float32, address), 0, value)
    else:
        write_item(stream(config.float64, address), 0, value)


@kernel
def write_invalid_row(config: Config, args: Args, row: Row, results: tuple[int, int]) -> None:
    """A row with no finite maximum gives its first k classes. As in `softmax`, they are NaN unless they are masked."""
    for place in range(args.sizes.k):
        value = math.nan
        if config.has_mask and not read_byte(row.where + place * row.where_stride):
            value = -math.inf if args.sizes.log else 0.0
        write_place(config, args, results, place, value, place)
