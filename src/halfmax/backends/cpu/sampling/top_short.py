"""The kernel of `topk_softmax` for many short rows, such as an expert router's.

Each lane takes one row. The rows are transposed into a tile, from which k passes each remove the largest logit.
"""

import math

from halfmax.backends.cpu.args import Rates
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.jit.statics import as_config
from halfmax.backends.cpu.kernels.elementary import shift_for
from halfmax.backends.cpu.sampling import layout
from halfmax.backends.cpu.sampling.config import Config
from halfmax.backends.cpu.sampling.rows import Args, args_of, in_scratch, row_at, staged, staging, task_at
from halfmax.backends.cpu.sampling.top_values import (
    normaliser,
    probability,
    rates_of,
    results_at,
    term,
    write_invalid_row,
    write_place,
)
from halfmax.backends.cpu.simd.arithmetic import maximum, minimum, splat, where
from halfmax.backends.cpu.simd.compensated import Compensated, plus
from halfmax.backends.cpu.simd.grids import vector_numbers
from halfmax.backends.cpu.simd.lanes import max_of_vectors, sum_of_vectors
from halfmax.backends.cpu.simd.memory import crossed, load, load_flags, store
from halfmax.backends.cpu.simd.quads import QUAD
from halfmax.backends.cpu.simd.selection import read_item, write_item
from halfmax.backends.cpu.simd.types import Stream, Vec


@kernel
def work(constants: Config, task_address: int) -> None:
    config, task = as_config(constants), task_at(task_address, 0)
    args = args_of(task)
    for unit in range(task.first_unit, task.end_unit):
        first = unit * config.width
        _top(config, args, rates_of(config, task), first, min(config.width, args.sizes.rows - first))


@kernel
def _top(config: Config, args: Args, rates: Rates, first_row: int, rows: int) -> None:
    k, width, positions = args.sizes.k, config.width, (args.sizes.length + QUAD - 1) & -QUAD
    tile, top = in_scratch(config, args, layout.MAXIMA_AT), in_scratch(config, args, layout.CANDIDATES_AT)
    indices, values = in_scratch(config, args, layout.RANKED_AT), in_scratch(config, args, layout.WEIGHTS_AT)
    _transpose(config, args, first_row, rows, tile, positions)
    for place in range(k):
        logit, position = _largest(config, tile, positions)
        store(top, place * width, width, logit)
        store(indices, place * width, width, position)
        for lane in range(width):
            write_item(tile, int(read_item(indices, place * width + lane)) * width + lane, math.nan)

    row_max, zero = load(config.lanes, top, 0, width), splat(config.lanes, 0.0)
    shift, others = shift_for(config, rates, row_max), Compensated(zero, zero)
    for place in range(1, k):
        others = plus(others, term(config, rates, shift, load(config.lanes, top, place * width, width)))
    if not args.sizes.renormalize:
        for position in range(0, positions, QUAD):
            x = maximum(load(config.bundle, tile, position * width, config.bundle_width), -math.inf)  # NaN to -inf.
            others = plus(others, sum_of_vectors(term(config, rates, shift, x)))
    total = normaliser(config, args, rates, row_max, shift, others)
    for place in range(k):
        x = load(config.lanes, top, place * width, width)
        store(values, place * width, width, probability(config, args, rates, total, x))

    for lane in range(rows):
        results = results_at(args, first_row + lane)
        if abs(read_item(top, lane)) < math.inf:
            for place in range(k):
                at = place * width + lane
                write_place(config, args, results, place, read_item(values, at), int(read_item(indices, at)))
        else:
            write_invalid_row(config, args, row_at(config, args, first_row + lane), results)


@kernel
def _transpose(config: Config, args: Args, first_row: int, rows: int, tile: Stream, positions: int) -> None:
    """NaN becomes +inf. Spare lanes repeat the last row, so that they hold no stale data."""
    pitch = positions + config.bundle_width
    for lane in range(config.width):
        staged(config, args, row_at(config, args, first_row + min(lane, rows - 1)), 0, args.sizes.length, lane * pitch)
    area = staging(args, 0)
    source, mask = crossed(config.x, area.x, pitch * config.x.itemsize), crossed(config.mask, area.where, pitch)
    for position in range(0, positions, QUAD):
        x = minimum(load(config.bundle, source, position, config.bundle_width), math.inf)
        is_included = load_flags(config.bundle, mask, position, config.bundle_width)
        store(tile, position * config.width, config.bundle_width, where(is_included, x, -math.inf))


@kernel
def _largest(config: Config, tile: Stream, positions: int) -> tuple[Vec, Vec]:
    """Each lane's largest logit and its first position. NaN marks a class that is taken, and compares as false."""
    best, best_at = splat(config.bundle, -math.inf), splat(config.bundle, math.inf)
    at = splat(config.lanes, positions)
    for position in range(positions - QUAD, -1, -QUAD):  # Backwards, so that the lower of two ties is seen last.
        x, at = load(config.bundle, tile, position * config.width, config.bundle_width), at - QUAD
        best_at, best = where(x >= best, at, best_at), maximum(x, best)
    logit = max_of_vectors(best)
    return logit, -max_of_vectors(where(best == logit, -(best_at + vector_numbers(config.bundle)), -math.inf))
