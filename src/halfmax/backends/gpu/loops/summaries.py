"""A summary is the running maximum and the sums of a stretch of a row. Here they are built and merged."""

from typing import NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.args import Args
from halfmax.backends.gpu.config import Config
from halfmax.backends.gpu.kernels.compensated import Compensated, add, compensated
from halfmax.backends.gpu.kernels.elementary import INF
from halfmax.backends.gpu.loops.axes import LANES, REPEATS, ROWS, SLOTS, filled, numbered
from halfmax.backends.gpu.loops.sums import sum_each_lane, sum_each_row, sum_lanes


class Summary(NamedTuple):
    row_max: tl.tensor
    """It ignores NaN, which reaches the result through the sums."""
    sums: list[Compensated]


@triton.jit
def summarize_rows(config: Config, args: Args, values: tl.tuple) -> Summary:
    """The summary of a tile that holds whole rows."""
    row_max = _max_along(config, _max_of_each_lane(config, args, values), LANES)
    return Summary(row_max, [sum_each_row(config, each) for each in config.kernel.terms(config, args, row_max, values)])


@triton.jit
def empty_lanes(config: Config, lanes: tl.constexpr) -> Summary:
    lowest, zero = filled(config.rows, lanes, -INF, config.compute), filled(config.rows, lanes, 0, config.accumulator)
    row_max = Compensated(lowest, lowest) if config.kernel.has_compensated_max else lowest
    return Summary(row_max, [compensated(zero) for _ in tl.tuple(config.each_sum)])


@triton.jit
def accumulate(config: Config, args: Args, lanes: Summary, values: tl.tuple) -> Summary:
    """Add a tile to each lane's own summary, so that threads need not communicate inside a loop."""
    row_max = _larger(config, lanes.row_max, _max_of_each_lane(config, args, values))
    sums, terms = (
        config.kernel.rebased(config, args, lanes, row_max),
        config.kernel.terms(config, args, row_max, values),
    )
    return Summary(row_max, [add(sums[at], sum_each_lane(config, terms[at])) for at in tl.tuple(config.each_sum)])


@triton.jit
def merge_lanes(config: Config, args: Args, lanes: Summary) -> Summary:
    row_max = _max_along(config, lanes.row_max, LANES)
    return Summary(row_max, [sum_lanes(config, each) for each in config.kernel.rebased(config, args, lanes, row_max)])


@triton.jit
def with_part(config: Config, parts: Summary, part: tl.tensor, summary: Summary) -> Summary:
    """`parts` has a lane for each part of a row. This puts `summary` in lane number `part`."""
    here, new, old = numbered(LANES, config.max_parts) == part, _fields(config, summary), _fields(config, parts)
    return _from_fields(config, [tl.where(here, new[at], old[at]) for at in tl.tuple(config.each_field)])


@triton.jit
def store_part(
    config: Config, args: Args, scratch: tl.tensor, group: tl.tensor, part: tl.tensor, summary: Summary
) -> None:
    fields = _fields(config, summary)
    for at in tl.static_range(len(fields)):
        tl.store(_scratch_of(config, args, scratch, group, at) + part, fields[at])


@triton.jit
def load_parts(config: Config, args: Args, scratch: tl.tensor, group: tl.tensor) -> Summary:
    """What `store_part` stored, with a lane for each part."""
    parts, empty = numbered(LANES, config.max_parts), _fields(config, empty_lanes(config, config.max_parts))
    fields: tl.tuple = ()
    for at in tl.static_range(len(empty)):
        addresses = _scratch_of(config, args, scratch, group, at) + parts
        fields += (tl.load(addresses, parts < args.sizes.parts, empty[at]).to(empty[at].dtype),)
    return _from_fields(config, fields)


@triton.jit
def _scratch_of(config: Config, args: Args, scratch: tl.tensor, group: tl.tensor, field: tl.constexpr) -> tl.tensor:
    """The address of each row's part 0. The scratch's axes are (group, field, row, part)."""
    row = (group.to(tl.int64) * config.summary_fields + field) * config.rows + numbered(ROWS, config.rows)
    return scratch + row * args.sizes.parts


@triton.jit
def _fields(config: Config, summary: Summary) -> tl.tuple:
    """A summary as a flat tuple of tensors."""
    fields = (summary.row_max.high, summary.row_max.low) if config.kernel.has_compensated_max else (summary.row_max,)
    for at in tl.static_range(len(summary.sums)):
        fields += (summary.sums[at].high, summary.sums[at].low)
    return fields


@triton.jit
def _from_fields(config: Config, fields: tl.tuple) -> Summary:
    first: tl.constexpr = config.summary_fields - 2 * config.kernel.sum_count
    sums = [Compensated(fields[first + 2 * at], fields[first + 2 * at + 1]) for at in tl.tuple(config.each_sum)]
    return Summary(Compensated(fields[0], fields[1]) if config.kernel.has_compensated_max else fields[0], sums)


@triton.jit
def _max_of_each_lane(config: Config, args: Args, values: tl.tuple) -> tl.tensor:
    return _max_along(config, _max_along(config, config.kernel.max_keys(config, args, values), REPEATS), SLOTS)


@triton.jit
def _max_along(config: Config, keys: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Compensated keys are ordered by `high`, and then by `low`."""
    if config.kernel.has_compensated_max:
        high = tl.max(keys.high, axis, keep_dims=True)
        return Compensated(high, tl.max(tl.where(keys.high == high, keys.low, -INF), axis, keep_dims=True))
    else:
        return tl.max(keys, axis, keep_dims=True)


@triton.jit
def _larger(config: Config, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if config.kernel.has_compensated_max:
        high = tl.maximum(a.high, b.high)
        return Compensated(
            high, tl.maximum(tl.where(a.high == high, a.low, -INF), tl.where(b.high == high, b.low, -INF))
        )
    else:
        return tl.maximum(a, b)
