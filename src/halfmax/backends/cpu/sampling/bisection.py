"""Weighted selection in a short list: the value at which the weights, summed from the top, reach a target."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.kernels.elementary import reduce_range
from halfmax.backends.cpu.sampling.config import Config
from halfmax.backends.cpu.simd.arithmetic import maximum, minimum, polynomial, splat, where
from halfmax.backends.cpu.simd.grids import sum_of_lanes
from halfmax.backends.cpu.simd.lanes import sum_of_vectors
from halfmax.backends.cpu.simd.memory import load, store
from halfmax.backends.cpu.simd.selection import first_lane, max_of_lanes, next_below
from halfmax.backends.cpu.simd.types import Stream, Vec

ARITHMETIC_STEPS = 16
LOG2_E = math.log2(math.e)


class Measure(NamedTuple):
    """Gives the logit x the weight 2**((x - row_max) * rate). With a rate of 0, summing weights is counting."""

    row_max: float
    rate: float
    floor: float
    """A logit at or below this has no weight."""


class Weighted(NamedTuple):
    """Logits in scratch, padded with -inf to whole bundles, and room for their weights."""

    values: Stream
    weights: Stream
    length: int


class Split(NamedTuple):
    """The result of comparing a list's logits with a pivot."""

    weight_above: float
    next_above: float
    next_at_or_below: float


@kernel
def counting(row_max: float) -> Measure:
    return Measure(row_max, 0.0, -math.inf)


@kernel
def exponential(config: Config, row_max: float, temperature: float) -> Measure:
    rate = representable(config, LOG2_E / temperature)
    floor = representable(config, row_max - (config.exponent_bias - 4) / rate)  # Just before weights would underflow.
    return Measure(row_max, rate, min(floor, next_below(splat(config.lanes, row_max))))


@kernel
def weights_of(config: Config, measure: Measure, x: Vec) -> Vec:
    """2**((x - row_max) * rate) for rate != 0, within 2**-22 plus the errors of rounding x - row_max and the rate."""
    fraction, power = reduce_range(config, x - measure.row_max, measure.rate, config.rounder + config.exponent_bias)
    return where(x > measure.floor, polynomial(fraction, config.weight_coefficients) * power, 0.0)


@kernel
def weight_of(config: Config, measure: Measure, x: float) -> float:
    return first_lane(weights_of(config, measure, splat(config.lanes, x))) if measure.rate != 0 else 1.0


@kernel
def representable(config: Config, x: float) -> float:
    """The nearest number in the compute format."""
    return first_lane(splat(config.lanes, x))


@subroutine
def fill_weights(config: Config, measure: Measure, items: Weighted) -> None:
    for index in range(0, items.length, config.bundle_width):
        weights = splat(config.bundle, 1.0)
        if measure.rate != 0:
            weights = weights_of(config, measure, load(config.bundle, items.values, index, config.bundle_width))
        store(items.weights, index, config.bundle_width, weights)


@subroutine
def split(config: Config, items: Weighted, pivot: float) -> Split:
    weight, above, below = 0.0, splat(config.bundle, math.inf), splat(config.bundle, -math.inf)
    for first in range(0, items.length, config.block_length):  # Each block's sum joins a float64 total.
        partial = splat(config.lanes, 0.0)
        for index in range(first, min(first + config.block_length, items.length), config.bundle_width):
            x = load(config.bundle, items.values, index, config.bundle_width)
            is_above = x > pivot
            weights = load(config.bundle, items.weights, index, config.bundle_width)
            partial += sum_of_vectors(where(is_above, weights, 0.0))
            above = minimum(where(is_above, x, math.inf), above)
            below = maximum(where(is_above, -math.inf, x), below)
        weight += sum_of_lanes(partial)
    return Split(weight, -max_of_lanes(-above), max_of_lanes(below))


@subroutine
def select(config: Config, items: Weighted, target: float, low: float, high: float) -> tuple[float, float]:
    """The largest value v with weight(x >= v) >= target, or `low` if none is above that; and weight(x > v).

    The target is positive, and no item is above `high`. After each step of the bisection, the end that moves goes on
    to the nearest item. So ties cost nothing, and the steps number about log2 of the distinct values.
    """
    weight_above, steps = 0.0, 0
    while low < high:
        pivot = low / 2 + high / 2
        if steps >= ARITHMETIC_STEPS:  # The values may span many binades, and the geometric mean halves those.
            pivot = 0.0 if low < 0 < high else math.copysign(math.sqrt(abs(low)) * math.sqrt(abs(high)), pivot)
        pivot = representable(config, pivot)
        parts = split(config, items, pivot if low <= pivot < high else low)
        if parts.weight_above >= target:
            low = parts.next_above
        else:
            high, weight_above = parts.next_at_or_below, parts.weight_above
        steps += 1
    return low, weight_above
