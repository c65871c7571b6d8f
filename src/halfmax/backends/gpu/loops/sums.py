"""Sums whose bits do not depend on how Triton lays a tile out, which changes with alignment and the number of rows.

A lane is summed pairwise, by adding its two halves again and again, which gives a rotated vector the same sum. Lanes
are then added exactly, so their order cannot matter.
"""

import triton
import triton.language as tl

from halfmax.backends.gpu.config import Config
from halfmax.backends.gpu.kernels.compensated import Compensated, add, compensated, normalised, scaled
from halfmax.backends.gpu.kernels.elementary import exponent_of, power_of_two
from halfmax.backends.gpu.loops.axes import LANES, REPEATS, SLOTS


@triton.jit
def sum_each_row(config: Config, terms: tl.tensor) -> Compensated:
    lanes = sum_each_lane(config, terms)
    return compensated(tl.sum(lanes.high, LANES, keep_dims=True)) if terms.dtype.is_int() else sum_lanes(config, lanes)


@triton.jit
def sum_each_lane(config: Config, terms: tl.tensor) -> Compensated:
    """Up to four terms are added plainly, before any compensation. Booleans are counted, exactly."""
    if terms.dtype.is_int():
        ones = tl.where(terms, 1.0, 0.0).to(config.compute)
        return compensated(tl.sum(tl.sum(ones, REPEATS, keep_dims=True), SLOTS, keep_dims=True))
    else:
        fours = _pairwise(terms, REPEATS, min(2, _halvings(terms.shape[REPEATS])))
        return _sum_along(config, _sum_along(config, compensated(fours), REPEATS), SLOTS)


@triton.jit
def sum_lanes(config: Config, lanes: Compensated) -> Compensated:
    """A reproducible sum: each lane is split into pieces on fixed-point grids, on which `tl.sum` is exact.

    A pairwise sum would be shorter, but after it Triton 3.6 may give every thread a copy of the whole tile.
    """
    count: tl.constexpr = lanes.high.shape[LANES]
    if count == 1:
        return lanes
    elif lanes.high.dtype != config.compute:  # Only in the tests that plant a float16 accumulator.
        return compensated(tl.sum(lanes.high, LANES, keep_dims=True))
    else:
        lanes = normalised(lanes)
        exponent = exponent_of(config, tl.max(tl.abs(lanes.high), LANES, keep_dims=True))
        left, low = scaled(lanes, power_of_two(config, -exponent))
        rounders: tl.constexpr = _rounders(count, config.fraction_bits + 1, config.is_precise)
        piece = (left + rounders[0]) - rounders[0]
        left, total = (left - piece) + low, compensated(tl.sum(piece, LANES, keep_dims=True))
        for grid in tl.static_range(1, len(rounders)):
            piece = (left + rounders[grid]) - rounders[grid]
            left, total = left - piece, Compensated(total.high, total.low + tl.sum(piece, LANES, keep_dims=True))
        return scaled(normalised(total), power_of_two(config, exponent))


@triton.constexpr_function
def _rounders(count: int, precision: int, is_precise: bool) -> tuple[float, ...]:
    """For each grid, the r for which (x + r) - r rounds x to it. The coarsest can sum `count` terms below 4."""
    spare = max(2, count.bit_length() - 1)
    # Two grids drop up to 2 ** (3 * spare + 1 - 2 * precision). With many lanes, a precise result needs a third.
    grids = 3 if is_precise and 3 * spare + 3 > precision else 2
    return tuple([1.5 * 2.0 ** (precision + 1 + (grid + 1) * (spare - precision)) for grid in range(grids)])


@triton.jit
def _sum_along(config: Config, number: Compensated, axis: tl.constexpr) -> Compensated:
    halvings: tl.constexpr = _halvings(number.high.shape[axis])
    if config.is_precise:
        for _ in tl.static_range(halvings):
            number = Compensated(
                *tl.reduce((_halves(number.high, axis), _halves(number.low, axis)), axis, _add_compensated)
            )
        return number
    else:
        return compensated(_pairwise(number.high, axis, halvings))


@triton.jit
def _pairwise(terms: tl.tensor, axis: tl.constexpr, halvings: tl.constexpr) -> tl.tensor:
    for _ in tl.static_range(halvings):
        terms = tl.sum(_halves(terms, axis), axis)
    return terms


@triton.jit
def _add_compensated(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tuple:
    total = add(Compensated(a_high, a_low), Compensated(b_high, b_low))
    return total.high, total.low


@triton.jit
def _halves(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """`x` with a new axis of size 2, for the two halves of `axis`."""
    return tl.reshape(x, x.shape[:axis] + (2, x.shape[axis] // 2) + x.shape[axis + 1 :])  # noqa: RUF005


@triton.constexpr_function
def _halvings(size: int) -> int:
    return size.bit_length() - 1
