"""One pass over two arrays, block by block, that measures their errors and counts the failures."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from halfmax.core.formats import Array, Format, format_of, widen
from halfmax.verify.arrays import CHUNK, exact_type, norm, paired_chunks
from halfmax.verify.distances import difference, overflows, relative_error, spacing
from halfmax.verify.tolerance import Cancellation, Tolerance

WORST_KEPT = 5


class Suspect(NamedTuple):
    """A candidate for the report's worst elements. These tuples sort from the mildest to the worst."""

    fails: bool
    severity: float
    negated_position: int
    """Its place in C order, negated so that the earliest wins a tie."""
    ulp_error: float


class Tally:
    """The totals over every element. With no `format`, the values are integers and a ULP is 1.

    `find_cancellation` costs a pass of its own, so it is called only once an element is out of tolerance.
    """

    def __init__(
        self,
        actual: Array,
        expected: Array,
        format: Format | None,
        tolerance: Tolerance,
        find_cancellation: Callable[[], Cancellation] | None = None,
    ) -> None:
        self.format, self.stored, self.tolerance = format, format_of(actual.dtype), tolerance
        self.find_cancellation = find_cancellation
        self.cancellation: Cancellation | None = None
        self.seen = self.failures = self.excused = self.special_pairs = 0
        self.special_mismatches = self.overflowed = 0
        self.max_ulp = self.max_abs = self.max_rel = self.error_norm = self.error_sum = 0.0
        self.excused_error = 0.0
        self.suspects: list[Suspect] = []
        # Reused by every block: the page faults of fresh temporaries would cost more than the arithmetic.
        wide = np.result_type(exact_type(actual.dtype), exact_type(expected.dtype), np.float64)
        scratch = np.empty((5, min(actual.size, CHUNK)), wide)
        for got, wanted in paired_chunks(actual, expected):
            self._add(got, wanted, scratch[:, : got.size])
            self.seen += got.size

    def _add(self, got: Array, wanted: Array, scratch: Array) -> None:
        signed, error, magnitude, relative, ulp = scratch
        np.abs(difference(got, wanted, out=signed), out=error)
        largest = error.max()
        if largest == 0:
            return
        got, wanted = widen(got), widen(wanted)
        np.maximum(np.abs(got, out=relative), np.abs(wanted, out=magnitude), out=relative)
        np.divide(error, relative, out=relative)
        if not largest < math.inf:
            special = self._settle_special_values(got, wanted, error, relative)
            signed[special] = magnitude[special] = 0
            largest = error.max()
        self.max_abs = max(self.max_abs, float(largest))
        self.max_rel = max(self.max_rel, float(np.fmax.reduce(relative, initial=0)))  # 0 / 0 is no error.
        self.error_norm = math.hypot(self.error_norm, norm(signed))
        self.error_sum += float(signed.sum())

        if self.format:
            spacing(self.format, magnitude, out=ulp)
        else:
            ulp.fill(1)
        ulp_error = np.divide(error, ulp, out=signed)
        self.max_ulp = max(self.max_ulp, float(ulp_error.max()))

        if self.tolerance.rtol or self.tolerance.atol:
            allowed = self.tolerance.allowed(magnitude, ulp, out=magnitude)
            failing = (error > allowed).nonzero()[0]
            severity = np.divide(error, allowed, out=allowed)
            severity[np.isnan(severity)] = 0  # No error, and none allowed.
        else:
            failing, severity = (ulp_error > self.tolerance.ulps).nonzero()[0], ulp_error
        if failing.size and self.find_cancellation:
            self.cancellation = self.cancellation or self.find_cancellation()
            excused = error[failing] <= self.cancellation.floor + self.tolerance.ulps * ulp[failing]
            # Where the expected value is 0 any noise is a relative error of 1, so leave those out of the budget.
            self.excused_error += float(relative[failing[excused & (wanted[failing] != 0)]].sum())
            self.excused += int(np.count_nonzero(excused))
            failing = failing[~excused]
        self.failures += failing.size
        self._keep_worst(failing, severity, ulp_error)

    def _settle_special_values(self, got: Array, wanted: Array, error: Array, relative: Array) -> Array:
        """Make each error that is not finite 0 if the two sides match, or else infinite. Returns where."""
        at = np.flatnonzero(~np.isfinite(error))
        got, wanted = got[at], wanted[at]
        matches = _same(got, wanted)
        self.special_pairs += at.size
        if matches.all():
            error[at] = relative[at] = 0
            return at
        if self.stored and self.tolerance.ulps:
            rounded = overflows(self.stored, wanted) & _same(got, widen(self.stored.round(wanted)))
            self.overflowed += int(np.count_nonzero(rounded & ~matches))
            matches |= rounded
        finite = np.isfinite(got) & np.isfinite(wanted)  # Only their difference overflowed.
        self.special_mismatches += int(np.count_nonzero(~matches & ~finite))
        error[at] = np.where(matches, 0, np.inf)
        relative[at] = np.where(finite, relative_error(got, wanted), error[at])
        return at

    def _keep_worst(self, failing: Array, severity: Array, ulp_error: Array) -> None:
        """Merge the block's worst failures, or else its worst elements. It overwrites `severity`."""
        fails = bool(failing.size)
        bar = 0.0
        if len(self.suspects) == WORST_KEPT:
            mildest = self.suspects[-1]
            if mildest.fails and not fails:
                return
            bar = mildest.severity if mildest.fails == fails else 0.0
        ranked = severity[failing] if fails else severity
        for _ in range(WORST_KEPT):
            rank = int(ranked.argmax())
            if ranked[rank] <= bar:
                break
            at = int(failing[rank]) if fails else rank
            self.suspects.append(Suspect(fails, float(ranked[rank]), -self.seen - at, float(ulp_error[at])))
            ranked[rank] = 0
        self.suspects = sorted(self.suspects, reverse=True)[:WORST_KEPT]


def _same(a: Array, b: Array) -> Array:
    return (a == b) | (np.isnan(a) & np.isnan(b))
