"""Per-row numbers that are kept in scratch between passes. In every vector here, each lane is a different row.

They form a table with a column for each number and an entry for each row of the current tile. A record of several
numbers takes neighbouring columns.
"""

from typing import Any

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.loops.config import Config, Summary
from halfmax.backends.cpu.loops.operands import Tile, lane_count
from halfmax.backends.cpu.scratch import MAX_SUMMARY_NUMBERS, ROW_PITCH, ROWS_AT, SUMMARIES_AT
from halfmax.backends.cpu.simd.lanes import spread_lane
from halfmax.backends.cpu.simd.memory import load, store_record, stream
from halfmax.backends.cpu.simd.tuples import load_record
from halfmax.backends.cpu.simd.types import Lanes, Stream, Vec

ROW_MAX, SCALE, MAX_TERMS = range(3)
"""The first columns of a `Summary`. Its sums follow its `max_terms`."""
PENDING, BASIS, CONCLUSION = MAX_SUMMARY_NUMBERS, MAX_SUMMARY_NUMBERS + 4, MAX_SUMMARY_NUMBERS + 16
"""The first columns of the terms not yet added to the sums, and of a kernel's `basis` and `conclusion`."""


@kernel
def store_columns(config: Config, args: Args, column: int, lane: int, record: Any) -> None:
    """Store one vector, or nested tuples of them."""
    store_record(_column(config, args, column), lane, ROW_PITCH, record)


@kernel
def load_column(config: Config, args: Args, lanes: Lanes, column: int, lane: int) -> Vec:
    return load(lanes, _column(config, args, column), lane, lanes.width)


@kernel
def load_columns(config: Config, args: Args, lanes: Lanes, kind: Any, column: int, lane: int) -> Any:
    return load_record(lanes, kind, _column(config, args, column), lane, ROW_PITCH)


@kernel
def load_one_row(config: Config, args: Args, kind: Any, column: int, row: int) -> Any:
    """One row's record, broadcast to every lane."""
    return spread_lane(load_columns(config, args, config.lanes, kind, column, row), 0)


@kernel
def load_summary(config: Config, args: Args, lane: int) -> Summary:
    return load_columns(config, args, config.lanes, config.summary, ROW_MAX, lane)


@kernel
def store_conclusion(config: Config, args: Args, lane: int, conclusion: Any) -> None:
    store_columns(config, args, CONCLUSION, lane, spread_lane(conclusion, 0) if config.is_split else conclusion)


@kernel
def store_part(config: Config, args: Args, unit: Tile, part: int, lane: int, record: Any) -> None:
    """Store a part's summary, or the row's conclusion, where all of a unit's threads can read it."""
    store_record(_part(config, args, unit, part, lane), 0, config.width, record)


@kernel
def load_part(config: Config, args: Args, kind: Any, unit: Tile, part: int, lane: int) -> Any:
    return load_record(config.lanes, kind, _part(config, args, unit, part, lane), 0, config.width)


@kernel
def _column(config: Config, args: Args, column: int) -> Stream:
    return stream(config.compute, args.scratch + ROWS_AT + column * ROW_PITCH * config.compute.itemsize)


@kernel
def _part(config: Config, args: Args, unit: Tile, part: int, lane: int) -> Stream:
    index = MAX_SUMMARY_NUMBERS * (part * lane_count(config, args, unit) + lane)
    return stream(config.compute, args.shared + SUMMARIES_AT + index * config.compute.itemsize)
