"""The tiling for contiguous rows: vectors lie along a row, and their lanes are reduced at the end.

Each pass goes over all the tile's rows before the next begins. Their lanes can then be reduced together, and their
logarithms and reciprocals taken in one vector.
"""

from typing import Any, NamedTuple

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.loops.config import Config
from halfmax.backends.cpu.loops.gathering import close_line, fetch_prior, gather_inputs, open_line
from halfmax.backends.cpu.loops.lines import LOWEST, Span, finish_at, key_at, prefetch_bundle, sweep, terms_at
from halfmax.backends.cpu.loops.operands import Line, Tile, Upcoming, earlier_of, upcoming_at
from halfmax.backends.cpu.loops.row_scratch import BASIS, CONCLUSION, MAX_TERMS, load_one_row, store_columns
from halfmax.backends.cpu.scratch import KEPT_AT, STAGE_AT
from halfmax.backends.cpu.simd.arithmetic import maximum, splat
from halfmax.backends.cpu.simd.codes import extremes_of_codes
from halfmax.backends.cpu.simd.compensated import Compensated, plain_sum, plus
from halfmax.backends.cpu.simd.lanes import max_of_vectors, sum_of_vectors, vectors_of
from halfmax.backends.cpu.simd.memory import crossed, load, store_record, stream
from halfmax.backends.cpu.simd.quads import QUAD
from halfmax.backends.cpu.simd.tuples import each, load_record, without_largest, zeros
from halfmax.backends.cpu.simd.types import Lanes, Stream, Vec


class _Row(NamedTuple):
    """The state for summing one row, while the results of the matching row of the previous tile are written."""

    line: Line
    basis: Any
    is_extreme: bool
    kept: Stream
    earlier: Line
    conclusion: Any
    is_earlier_due: bool


class Rows:
    is_packed_along, lanes_are_rows = True, False
    fetch = gather_inputs

    @method
    def maxima(config: Config, args: Args, tile: Tile, key: Any, column: int) -> None:
        """Store each row's largest `key` in a column of the row scratch. NaN may be skipped: the sum carries it."""
        for row in range(tile.rows):
            _store_partials(config, args, row, _max_by_lane(config, args, tile, row, key))
        for row in range(0, tile.rows, config.width):
            largest = load(config.bundle, _partials(config, args, row), 0, config.bundle.width)
            for lane in range(QUAD, config.width, QUAD):
                largest = maximum(largest, load(config.bundle, _partials(config, args, row), lane, config.bundle.width))
            store_columns(config, args, column, row, max_of_vectors(largest))

    @method
    def sums(config: Config, args: Args, tile: Tile, is_extreme: bool) -> None:
        """Store each row's `max_terms` and `sums` in the row scratch."""
        for row in range(tile.rows):
            _sum_by_lane(config, args, tile, row, is_extreme)
        for row in range(0, tile.rows, config.width):
            _reduce_lanes(config, args, row)

    @method
    def finish(config: Config, args: Args, tile: Tile) -> None:
        for row in range(tile.rows):
            given = load_one_row(config, args, config.op.conclusion, CONCLUSION, row), _kept(config, args, tile, row)
            line = open_line(config, args, tile, row)
            fetch_prior(config, args, tile, row)
            ahead = (
                upcoming_at(config, args, tile, row + tile.rows, 0) if config.is_long else Upcoming(None, None, None)
            )
            sweep(config, args, _finish_step, line, tile.length, ahead, given)
            close_line(config, args, tile, row)


@kernel
def _max_by_lane(config: Config, args: Args, tile: Tile, row: int, key: Any) -> Vec:
    line, basis = open_line(config, args, tile, row), load_one_row(config, args, config.op.basis, BASIS, row)
    length, step = tile.length, config.bundle.width
    if config.compares_codes:
        bundle = extremes_of_codes(config.bundle, line.first, length // step)
    else:
        bundle = splat(config.bundle, LOWEST)
        for index in range(0, length & -step, step):
            bundle = maximum(key_at(config, args, config.bundle, Span(line, index, step), key, basis), bundle)
    index, largest = length & -step, max_of_vectors(bundle)
    while index + config.width <= length:
        largest = maximum(key_at(config, args, config.lanes, Span(line, index, config.width), key, basis), largest)
        index += config.width
    if index < length:
        largest = maximum(key_at(config, args, config.lanes, Span(line, index, length - index), key, basis), largest)
    return largest


@kernel
def _sum_by_lane(config: Config, args: Args, tile: Tile, row: int, is_extreme: bool) -> None:
    length, given = tile.length, _row_at(config, args, tile, row, is_extreme)
    sums, max_terms = zeros(config.lanes, config.sums), zeros(config.lanes, config.max_terms)
    index, pending = 0, zeros(config.lanes, config.terms)
    while index + config.bundle.width <= length:
        _prefetch(config, args, tile, row, index)
        terms, max_terms = _terms(config, args, config.bundle, given, index, config.bundle.width, max_terms)
        # Add the previous bundle's terms, so that the additions need not wait for this bundle's exponentials.
        sums, pending = _accumulate(config, sums, pending), each(sum_of_vectors, terms)
        index += config.bundle.width
    if index:
        sums = _accumulate(config, sums, pending)
    if index < length:
        tail = zeros(config.lanes, config.terms)  # At most four terms are added plainly, as in a bundle.
        _prefetch(config, args, tile, row, index)
        while index + config.width <= length:
            last, max_terms = _terms(config, args, config.lanes, given, index, config.width, max_terms)
            tail, index = each(plain_sum, tail, last), index + config.width
        if index < length:
            last, max_terms = _terms(config, args, config.lanes, given, index, length - index, max_terms)
            tail = each(plain_sum, tail, last)
        sums = _accumulate(config, sums, tail) if length >= config.bundle.width else each(_plainly_plus, sums, tail)
    _store_partials(config, args, row, (max_terms, sums))


@kernel
def _reduce_lanes(config: Config, args: Args, row: int) -> None:
    """Turn a vector of partial sums for each row into one vector of sums, with a lane for each row."""
    sums, max_terms = zeros(config.lanes, config.sums), zeros(config.lanes, config.max_terms)
    partials, sums_at = _partials(config, args, row), config.op.omitted_terms * config.width
    for lane in range(0, config.width, QUAD):
        quads = load_record(config.bundle, config.sums, partials, sums_at + lane, config.width)
        sums = each(_plus_quad, sums, quads) if config.is_precise else each(_plainly_plus_quad, sums, quads)
        candidates = load_record(config.bundle, config.max_terms, partials, lane, config.width)
        others, max_terms = without_largest(candidates, max_terms)
        sums = _accumulate(config, sums, each(sum_of_vectors, others))
    store_columns(config, args, MAX_TERMS, row, (max_terms, sums))


@kernel
def _accumulate(config: Config, sums: Any, terms: Any) -> Any:
    return each(plus, sums, terms) if config.is_precise else each(_plainly_plus, sums, terms)


@kernel
def _plainly_plus(total: Compensated, term: Vec) -> Compensated:
    return Compensated(total.high + term, total.low)


@kernel
def _plus_quad(total: Compensated, quad: Compensated) -> Compensated:
    a, b, c, d = vectors_of(quad.high)
    return plus(plus(plus(plus(Compensated(total.high, total.low + sum_of_vectors(quad.low)), a), b), c), d)


@kernel
def _plainly_plus_quad(total: Compensated, quad: Compensated) -> Compensated:
    return _plainly_plus(total, sum_of_vectors(quad.high))


@kernel
def _finish_step(config: Config, args: Args, lanes: Lanes, span: Span, given: tuple[Any, Stream]) -> None:
    finish_at(config, args, lanes, span, given[0], given[1])


@kernel
def _row_at(config: Config, args: Args, tile: Tile, row: int, is_extreme: bool) -> _Row:
    line, basis = open_line(config, args, tile, row), load_one_row(config, args, config.op.basis, BASIS, row)
    earlier = open_line(config, args, earlier_of(tile), row) if config.overlaps else line
    conclusion = load_one_row(config, args, config.op.conclusion, CONCLUSION, row) if config.overlaps else None
    return _Row(line, basis, is_extreme, _kept(config, args, tile, row), earlier, conclusion, tile.is_earlier_due)


@kernel
def _terms(config: Config, args: Args, lanes: Lanes, row: _Row, index: int, count: int, max_terms: Any) -> Any:
    if config.overlaps and row.is_earlier_due:
        finish_at(config, args, lanes, Span(row.earlier, index, count), row.conclusion, row.kept)
    terms = terms_at(config, args, lanes, Span(row.line, index, count), row.basis, row.is_extreme, row.kept)
    return without_largest(terms, max_terms)


@kernel
def _prefetch(config: Config, args: Args, tile: Tile, row: int, index: int) -> None:
    """Prefetch the next tile's inputs, and the memory that the next results will go to."""
    later = upcoming_at(config, args, tile, row + tile.rows, 0)
    prefetch_bundle(config, args, Upcoming(later.first, later.second, None), index)
    if not config.is_long:
        prefetch_bundle(config, args, Upcoming(None, None, upcoming_at(config, args, tile, row, 0).out), index)
    elif config.overlaps:
        earlier = upcoming_at(config, args, earlier_of(tile), row + tile.rows, 0)
        prefetch_bundle(config, args, Upcoming(None, None, earlier.out), index)
        if not config.keeps_terms:
            prefetch_bundle(config, args, Upcoming(earlier.first, earlier.second, None), index)


@kernel
def _store_partials(config: Config, args: Args, row: int, record: Any) -> None:
    """Store a row's vectors of per-lane results in the stage."""
    store_record(
        stream(config.compute, args.scratch + STAGE_AT + row * _partial_bytes(config)), 0, config.width, record
    )


@kernel
def _partials(config: Config, args: Args, row: int) -> Stream:
    """The stored vectors of the rows from `row` on. A load transposes them, so that each lane is a row."""
    return crossed(config.compute, args.scratch + STAGE_AT + row * _partial_bytes(config), _partial_bytes(config))


@kernel
def _partial_bytes(config: Config) -> int:
    return (config.op.omitted_terms + 2 * config.op.sum_count) * config.width * config.compute.itemsize


@kernel
def _kept(config: Config, args: Args, tile: Tile, row: int) -> Stream:
    pitch = args.sizes.block if config.is_split else (args.sizes.length + config.width - 1) & -config.width
    return stream(config.compute, args.shared + KEPT_AT + (tile.start + row * pitch) * config.compute.itemsize)
