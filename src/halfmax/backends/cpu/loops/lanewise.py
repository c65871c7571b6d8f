"""The passes of the tilings in which each lane is a different row.

Here a line is one position of all the tile's rows. Each is swept from end to end, so memory is read in long
stretches and each cache line once a pass, even where all lines map to one cache set. The running sums are in scratch.
"""

from typing import Any, NamedTuple

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.loops.config import Config
from halfmax.backends.cpu.loops.lines import LOWEST, Span, finish_at, key_at, sweep, terms_at
from halfmax.backends.cpu.loops.operands import Line, Tile, earlier_of, lane_count
from halfmax.backends.cpu.loops.row_scratch import (
    BASIS,
    CONCLUSION,
    MAX_TERMS,
    PENDING,
    load_column,
    load_columns,
    store_columns,
)
from halfmax.backends.cpu.scratch import STAGE_AT
from halfmax.backends.cpu.simd.arithmetic import maximum, splat
from halfmax.backends.cpu.simd.compensated import plain_sum, plus
from halfmax.backends.cpu.simd.memory import stream
from halfmax.backends.cpu.simd.tuples import each, without_largest, zeros
from halfmax.backends.cpu.simd.types import Lanes, Stream


class _SumState(NamedTuple):
    kept: Stream
    is_extreme: bool
    flushes: bool
    """Whether the pending terms are added to the compensated sums at this position."""
    earlier: Line
    is_earlier_due: bool


class Lanewise:
    """A subclass gives each position's `line`, the `line_length`, and the memory to prefetch `ahead_of` each pass."""

    lanes_are_rows = True

    @method
    def maxima(config: Config, args: Args, tile: Tile, key: Any, column: int) -> None:
        for lane in range(0, lane_count(config, args, tile), config.width):
            store_columns(config, args, column, lane, splat(config.lanes, LOWEST))
        length = config.tiling.line_length(config, args, tile)
        for position in range(tile.length):
            line = config.tiling.line(config, args, tile, position)
            upcoming = config.tiling.ahead_of_maxima(config, args, tile, position)
            sweep(config, args, _max_step, line, length, upcoming, (key, column))

    @method
    def sums(config: Config, args: Args, tile: Tile, is_extreme: bool) -> None:
        empty = zeros(config.lanes, config.max_terms), zeros(config.lanes, config.sums)
        for lane in range(0, lane_count(config, args, tile), config.width):
            store_columns(config, args, MAX_TERMS, lane, empty)
            store_columns(config, args, PENDING, lane, zeros(config.lanes, config.terms))
        length, room = config.tiling.line_length(config, args, tile), config.plain_terms
        for position in range(tile.length):
            line = config.tiling.line(config, args, tile, position)
            earlier = config.tiling.line(config, args, earlier_of(tile), position) if config.overlaps else line
            kept = stage_at(config, args, tile, position, 0)
            state = _SumState(kept, is_extreme, room == 0, earlier, tile.is_earlier_due)
            room = (room or config.plain_terms) - 1
            upcoming = config.tiling.ahead_of_sums(config, args, tile, position)
            sweep(config, args, _sum_step, line, length, upcoming, state)
        for lane in range(0, lane_count(config, args, tile), config.width):
            _flush(config, args, config.lanes, lane)


@kernel
def finish_line(config: Config, args: Args, tile: Tile, position: int) -> None:
    line, length = config.tiling.line(config, args, tile, position), config.tiling.line_length(config, args, tile)
    upcoming = config.tiling.ahead_of_finish(config, args, tile, position)
    sweep(config, args, _finish_step, line, length, upcoming, stage_at(config, args, tile, position, 0))


@kernel
def stage_at(config: Config, args: Args, tile: Tile, position: int, offset: int) -> Stream:
    """Where a line's transposed values or kept terms lie in scratch, in the compute format."""
    index = position * lane_count(config, args, tile)
    return stream(config.compute, args.scratch + STAGE_AT + offset + index * config.compute.itemsize)


@kernel
def _max_step(config: Config, args: Args, lanes: Lanes, span: Span, given: tuple[Any, int]) -> None:
    key, column = given
    keys = key_at(config, args, lanes, span, key, load_columns(config, args, lanes, config.op.basis, BASIS, span.at))
    store_columns(config, args, column, span.at, maximum(keys, load_column(config, args, lanes, column, span.at)))


@kernel
def _sum_step(config: Config, args: Args, lanes: Lanes, span: Span, state: _SumState) -> None:
    lane = span.at
    if config.overlaps and state.is_earlier_due:
        _finish_step(config, args, lanes, Span(state.earlier, lane, span.size), state.kept)
    if state.flushes:  # Before this term and not after it, so that the additions need not wait for its exponential.
        _flush(config, args, lanes, lane)
        store_columns(config, args, PENDING, lane, zeros(lanes, config.terms))
    basis = load_columns(config, args, lanes, config.op.basis, BASIS, lane)
    terms = terms_at(config, args, lanes, span, basis, state.is_extreme, state.kept)
    terms, max_terms = without_largest(terms, load_columns(config, args, lanes, config.max_terms, MAX_TERMS, lane))
    store_columns(config, args, MAX_TERMS, lane, max_terms)
    pending = load_columns(config, args, lanes, config.terms, PENDING, lane)
    store_columns(config, args, PENDING, lane, each(plain_sum, pending, terms))


@kernel
def _flush(config: Config, args: Args, lanes: Lanes, lane: int) -> None:
    """Add the pending terms to the compensated sums."""
    column = MAX_TERMS + config.op.omitted_terms
    sums = load_columns(config, args, lanes, config.sums, column, lane)
    pending = load_columns(config, args, lanes, config.terms, PENDING, lane)
    store_columns(config, args, column, lane, each(plus, sums, pending))


@kernel
def _finish_step(config: Config, args: Args, lanes: Lanes, span: Span, kept: Stream) -> None:
    conclusion = load_columns(config, args, lanes, config.op.conclusion, CONCLUSION, span.at)
    finish_at(config, args, lanes, span, conclusion, kept)
