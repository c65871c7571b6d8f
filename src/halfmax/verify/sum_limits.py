"""How many equal terms an accumulator can add."""

from fractions import Fraction
from typing import NamedTuple

from halfmax.core.formats import Format
from halfmax.verify.distances import overflows


class SumLimits(NamedTuple):
    stalls_after: int | None
    """The terms after which a serial sum stops growing; None if it overflows first."""
    overflows_after: int
    """The most terms whose sum is finite: serially if that overflows, otherwise in a tree."""


def sum_limits(term: float, format: Format) -> SumLimits:
    """The limits for a positive term. The serial sum is followed exactly, a binade at a time."""
    if overflows(format, term):
        return SumLimits(None, 0)
    stored = float(format.round(term))
    total, step, count = 0.0, 0.0, 0
    while not overflows(format, total + stored):
        after = float(format.round(total + stored))
        if after == total:
            return SumLimits(count, Fraction(format.largest) // Fraction(term))
        # Once a step repeats within a binade, every step to the binade's end is the same.
        ulp = float(format.ulp(after))
        steady = after - total == step and format.ulp(total - step) == ulp
        total, step, count = after, after - total, count + 1
        if steady:
            end = min(ulp * 2.0**format.precision, format.largest)
            skipped = max(int((end - total) // step) - 2, 0)
            total, count = total + skipped * step, count + skipped
    return SumLimits(None, count)
