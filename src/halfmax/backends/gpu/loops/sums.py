"""Sums whose bits do not depend on how Triton lays a tile out, which changes with alignment and the number of rows.

A lane is folded in half, again and again, which also gives a rotated vector the same sum. Lanes are then added
exactly, so their order cannot matter.
"""

import triton
import triton.language as tl

from halfmax.backends.gpu.kernels.elementary import exponent_of, power_of_two
from halfmax.backends.gpu.kernels.wide import Wide, add, normalised, scaled, widen
from halfmax.backends.gpu.loops.axes import LANES, REPEATS, SLOTS


@triton.jit
def sum_each_row(spec: tl.constexpr, terms: tl.tensor) -> Wide:
    lanes = sum_each_lane(spec, terms)
    return widen(tl.sum(lanes.high, LANES, keep_dims=True)) if terms.dtype.is_int() else sum_lanes(spec, lanes)


@triton.jit
def sum_each_lane(spec: tl.constexpr, terms: tl.tensor) -> Wide:
    """Booleans are counted, which is exact in any order."""
    if terms.dtype.is_int():
        ones = tl.where(terms, 1.0, 0.0).to(spec.compute)
        return widen(tl.sum(tl.sum(ones, REPEATS, keep_dims=True), SLOTS, keep_dims=True))
    else:
        fours = _folded(terms, REPEATS, min(2, _halvings(terms.shape[REPEATS])))
        return _sum_along(spec, _sum_along(spec, widen(fours), REPEATS), SLOTS)


@triton.jit
def sum_lanes(spec: tl.constexpr, lanes: Wide) -> Wide:
    """Each is cut into pieces on grids so coarse that no sum of pieces rounds.

    Folding would be shorter, but after it Triton 3.6 may give every thread a copy of the whole tile.
    """
    count: tl.constexpr = lanes.high.shape[LANES]
    if count == 1:
        return lanes
    elif lanes.high.dtype != spec.compute:  # Only the experiment with a narrow accumulator.
        return widen(tl.sum(lanes.high, LANES, keep_dims=True))
    else:
        lanes = normalised(lanes)
        exponent = exponent_of(spec, tl.max(tl.abs(lanes.high), LANES, keep_dims=True))
        left, low = scaled(lanes, power_of_two(spec, -exponent))
        rounders: tl.constexpr = _rounders(count, spec.fraction_bits + 1, spec.is_precise)
        piece = (left + rounders[0]) - rounders[0]
        left, total = (left - piece) + low, widen(tl.sum(piece, LANES, keep_dims=True))
        for grid in tl.static_range(1, len(rounders)):
            piece = (left + rounders[grid]) - rounders[grid]
            left, total = left - piece, Wide(total.high, total.low + tl.sum(piece, LANES, keep_dims=True))
        return scaled(normalised(total), power_of_two(spec, exponent))


@triton.constexpr_function
def _rounders(count: int, precision: int, is_precise: bool) -> tuple[float, ...]:
    """For each grid, the number whose addition rounds to it. The first is for `count` terms below 4."""
    spare = max(2, count.bit_length() - 1)
    # Two grids leave an error of 2 ** (3 * spare + 1 - 2 * precision) at most: 16 roundings' worth for 512 lanes.
    grids = 3 if is_precise and 3 * spare + 3 > precision else 2
    return tuple([1.5 * 2.0 ** (precision + 1 + (grid + 1) * (spare - precision)) for grid in range(grids)])


@triton.jit
def _sum_along(spec: tl.constexpr, number: Wide, axis: tl.constexpr) -> Wide:
    halvings: tl.constexpr = _halvings(number.high.shape[axis])
    if spec.is_precise:
        for _ in tl.static_range(halvings):
            number = Wide(*tl.reduce((_halves(number.high, axis), _halves(number.low, axis)), axis, _add_parts))
        return number
    else:
        return widen(_folded(number.high, axis, halvings))


@triton.jit
def _folded(terms: tl.tensor, axis: tl.constexpr, halvings: tl.constexpr) -> tl.tensor:
    for _ in tl.static_range(halvings):
        terms = tl.sum(_halves(terms, axis), axis)
    return terms


@triton.jit
def _add_parts(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tuple:
    total = add(Wide(a_high, a_low), Wide(b_high, b_low))
    return total.high, total.low


@triton.jit
def _halves(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """`x` with a new axis of size 2, for the two halves of `axis`."""
    return tl.reshape(x, x.shape[:axis] + (2, x.shape[axis] // 2) + x.shape[axis + 1 :])  # noqa: RUF005


@triton.constexpr_function
def _halvings(size: int) -> int:
    return size.bit_length() - 1
