"""The tiling for contiguous rows: vectors lie along a row, and its lanes are then folded into one.

Each pass goes over all the tile's rows before the next begins, so that they are folded together, and their
logarithms and reciprocals are taken in one vector.
"""

from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.job import FIRST, KEPT_AT, OUT, SECOND, STAGE_AT
from halfmax.backends.cpu.kernels.exact import add_to_wide
from halfmax.backends.cpu.loops.gathering import close_line, fetch_prior, gather_inputs, open_line
from halfmax.backends.cpu.loops.lines import Upcoming, ask_for, finish_at, level_at, sweep, term_at
from halfmax.backends.cpu.loops.operands import Line, Tile, address_of, earlier_of
from halfmax.backends.cpu.loops.tables import CONCLUSION, HIGH, LEVEL, LOW, SCALE, TOP, Scale, note, recall_for_row
from halfmax.backends.cpu.simd.arithmetic import maximum, splat
from halfmax.backends.cpu.simd.codes import extremes_of_codes
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.lanes import demoted, max_of_vectors, sum_of_vectors, vectors_of
from halfmax.backends.cpu.simd.memory import crossed, load, store, stream
from halfmax.backends.cpu.simd.quads import QUAD
from halfmax.backends.cpu.simd.types import Lanes, Stream, Vec


class _Row(NamedTuple):
    """What the sum of a row needs, and the finishing of the same row of the earlier tile."""

    line: Line
    scale: Scale
    is_far: bool
    kept: Stream
    earlier: Line
    conclusion: Any
    is_earlier_due: bool


class Rows:
    is_packed_along = True
    fetch = gather_inputs

    @kernel
    def peaks(job: Job, tile: Tile) -> None:
        for row in range(tile.rows):
            _note_partial(job, LEVEL, row, _peak_by_lane(job, open_line(job, tile, row), tile.length))
        for row in range(0, tile.rows, job.width):
            peaks = _partials(job, LEVEL, row, 0)
            for lane in range(QUAD, job.width, QUAD):
                peaks = maximum(peaks, _partials(job, LEVEL, row, lane))
            note(job, job.summary_column + LEVEL, row, max_of_vectors(peaks))

    @kernel
    def sums(job: Job, tile: Tile, is_far: bool) -> None:
        for row in range(tile.rows):
            _sum_by_lane(job, tile, row, is_far)
        for row in range(0, tile.rows, job.width):
            _fold_sums(job, row)

    @kernel
    def finish(job: Job, tile: Tile) -> None:
        for row in range(tile.rows):
            given = recall_for_row(job, job.op.conclusion, CONCLUSION, row), _kept(job, tile, row)
            line = open_line(job, tile, row)
            fetch_prior(job, tile, row)
            upcoming = _next_tile(job, tile, row) if job.is_long else Upcoming(None, None, None)
            sweep(job, _finish_step, line, tile.length, upcoming, given)
            close_line(job, tile, row)


@kernel
def _peak_by_lane(job: Job, line: Line, length: int) -> Vec:
    """NaN is skipped here, and reaches the result through the sum."""
    index = length & -job.bundle.width
    peak = max_of_vectors(_peaks_of_bundles(job, line, index))
    while index + job.width <= length:
        peak = maximum(level_at(job, job.lanes, line, index, job.width), peak)
        index += job.width
    if index < length:
        peak = maximum(level_at(job, job.lanes, line, index, length - index), peak)
    return peak


@kernel
def _peaks_of_bundles(job: Job, line: Line, length: int) -> Vec:
    if job.compares_codes:
        return extremes_of_codes(job.bundle, line.first, length // job.bundle.width)
    peaks = splat(job.bundle, job.op.padding)
    for index in range(0, length, job.bundle.width):
        peaks = maximum(level_at(job, job.bundle, line, index, job.bundle.width), peaks)
    return peaks


@kernel
def _sum_by_lane(job: Job, tile: Tile, row: int, is_far: bool) -> None:
    length, given = tile.length, _row_at(job, tile, row, is_far)
    high = low = pending = top = splat(job.lanes, 0.0)
    index = 0
    while index + job.bundle.width <= length:
        _ask_ahead(job, tile, row, index)
        terms, top = _terms(job, job.bundle, given, index, job.bundle.width, top)
        # One bundle late, so that the additions need not wait at the end of the exponential's long chain.
        high, low = _accumulate(job, high, low, pending)
        pending = sum_of_vectors(terms)
        index += job.bundle.width
    if index:
        high, low = _accumulate(job, high, low, pending)
    if index < length:
        tail = splat(job.lanes, 0.0)  # At most four terms, as in a bundle.
        _ask_ahead(job, tile, row, index)
        while index + job.width <= length:
            term, top = _terms(job, job.lanes, given, index, job.width, top)
            tail, index = tail + term, index + job.width
        if index < length:
            term, top = _terms(job, job.lanes, given, index, length - index, top)
            tail += term
        high, low = _accumulate(job, high, low, tail) if length >= job.bundle.width else (tail, low)
    _note_partial(job, HIGH, row, high)
    if job.is_precise:
        _note_partial(job, LOW, row, low)
    if job.op.omits_top:
        _note_partial(job, TOP, row, top)


@kernel
def _fold_sums(job: Job, row: int) -> None:
    """From a vector of partial sums for each row, to one vector with a lane for each row."""
    high = low = top = splat(job.lanes, 0.0)
    for lane in range(0, job.width, QUAD):
        highs = _partials(job, HIGH, row, lane)
        if job.is_precise:
            low += sum_of_vectors(_partials(job, LOW, row, lane))
            a, b, c, d = vectors_of(highs)
            high, low = add_to_wide(high, low, a)
            high, low = add_to_wide(high, low, b)
            high, low = add_to_wide(high, low, c)
            high, low = add_to_wide(high, low, d)
        else:
            high += sum_of_vectors(highs)
        if job.op.omits_top:
            others, top = demoted(_partials(job, TOP, row, lane), top)
            high, low = _accumulate(job, high, low, sum_of_vectors(others))
    note(job, job.summary_column + HIGH, row, (high, low, top))


@kernel
def _finish_step(job: Job, lanes: Lanes, line: Line, index: int, count: int, given: tuple[Any, Stream]) -> None:
    finish_at(job, lanes, line, index, count, given[0], given[1])


@kernel
def _row_at(job: Job, tile: Tile, row: int, is_far: bool) -> _Row:
    line, scale = open_line(job, tile, row), recall_for_row(job, Scale, SCALE, row)
    earlier = open_line(job, earlier_of(tile), row) if job.overlaps else line
    conclusion = recall_for_row(job, job.op.conclusion, CONCLUSION, row)
    return _Row(line, scale, is_far, _kept(job, tile, row), earlier, conclusion, tile.is_earlier_due)


@kernel
def _terms(job: Job, lanes: Lanes, row: _Row, index: int, count: int, top: Vec) -> tuple[Vec, Vec]:
    if job.overlaps and row.is_earlier_due:
        finish_at(job, lanes, row.earlier, index, count, row.conclusion, row.kept)
    terms = term_at(job, lanes, row.line, index, count, row.scale, row.is_far, row.kept)
    return demoted(terms, top) if job.op.omits_top else (terms, top)


@kernel
def _ask_ahead(job: Job, tile: Tile, row: int, index: int) -> None:
    upcoming = _next_tile(job, tile, row)
    ask_for(job, job.bundle, Upcoming(upcoming.first, upcoming.second, None), index)
    if not job.is_long:
        ask_for(job, job.bundle, Upcoming(None, None, stream(job.out, address_of(job, tile, OUT, row, 0))), index)
    elif job.overlaps:
        earlier = _next_tile(job, earlier_of(tile), row)
        ask_for(job, job.bundle, Upcoming(None, None, earlier.out), index)
        if not job.keeps_terms:
            ask_for(job, job.bundle, Upcoming(earlier.first, earlier.second, None), index)


@kernel
def _accumulate(job: Job, high: Vec, low: Vec, term: Vec) -> tuple[Vec, Vec]:
    return add_to_wide(high, low, term) if job.is_precise else (high + term, low)


@kernel
def _note_partial(job: Job, column: int, row: int, values: Vec) -> None:
    store(stream(job.compute, _partial_address(job, column, row)), 0, job.width, values)


@kernel
def _partials(job: Job, column: int, row: int, lane: int) -> Vec:
    """Four lanes' partial results, each as a vector with a lane for each row from `row` on."""
    rows = crossed(job.compute, _partial_address(job, column, row), 4 * job.width * job.compute.itemsize)
    return load(job.bundle, rows, lane, job.bundle.width)


@kernel
def _partial_address(job: Job, column: int, row: int) -> int:
    return job.scratch + STAGE_AT + (4 * row + column) * job.width * job.compute.itemsize


@kernel
def _kept(job: Job, tile: Tile, row: int) -> Stream:
    index = tile.start + row * (job.block if job.is_split else (job.length + job.width - 1) & -job.width)
    return stream(job.compute, job.shared + KEPT_AT + index * job.compute.itemsize)


@kernel
def _next_tile(job: Job, tile: Tile, row: int) -> Upcoming:
    """The same row of the next tile."""
    row += tile.rows
    first, second = address_of(job, tile, FIRST, row, 0), address_of(job, tile, SECOND, row, 0)
    out = address_of(job, tile, OUT, row, 0)
    return Upcoming(stream(job.first, first), stream(job.second, second), stream(job.out, out))
