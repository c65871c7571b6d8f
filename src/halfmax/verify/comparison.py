"""`compare`: judge an array against the values that it should hold, and report as data and as text."""

import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from halfmax.core.arguments import Shape
from halfmax.core.formats import Array, Format, format_of
from halfmax.core.layouts import innermost_first
from halfmax.verify.arrays import numeric_array
from halfmax.verify.distances import coarser
from halfmax.verify.tally import Suspect, Tally
from halfmax.verify.tolerance import (
    CORRECT_ROUNDING,
    Tolerance,
    cancellation_in,
    default_tolerance,
    given_tolerance,
    is_suspect_constant,
    passes_zeros,
)

TOO_LOOSE = "this tolerance would also pass all zeros; leave it out to get one that fits the data"


@dataclass(frozen=True)
class Element:
    """One of the worst elements."""

    index: tuple[int, ...]
    actual: float
    expected: float
    ulp_error: float
    ok: bool

    def __str__(self) -> str:
        return (
            f"{list(self.index)}: {self.actual!r}, expected {self.expected!r} "
            f"({self.ulp_error:.3g} ULP{'' if self.ok else ', fails'})"
        )


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It is true if no element fails, and prints as a report."""

    shape: Shape
    size: int
    actual_dtype: str
    expected_dtype: str
    tolerance: Tolerance
    """The one that was applied. A default's `atol` is its floor for cancellation, where that was needed."""
    failures: int
    special_mismatches: int
    """The failures with NaN or an infinity on one side only. They make the three maxima infinite."""
    max_ulp: float
    max_abs: float
    max_rel: float
    rms: float
    """The root mean square of actual - expected, over the finite pairs."""
    bias: float
    """The mean of actual - expected, over the finite pairs."""
    worst: tuple[Element, ...]
    """The few elements furthest out of tolerance, or nearest to it, worst first."""
    passes_zeros: bool
    """Whether the user's tolerance is so loose that all zeros would pass."""
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.failures == 0

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def __repr__(self) -> str:
        if self.ok:
            verdict = f"OK: {self.size:,} of {self.size:,} elements pass"
        else:
            share = 100 * self.failures / self.size
            verdict = f"MISMATCH: {self.failures:,} of {self.size:,} elements fail ({share:.3g}%)"
        lines = [
            verdict,
            f"  compared   {self.actual_dtype} against {self.expected_dtype}, shape {self.shape}",
            f"  tolerance  {self.tolerance}",
            f"  max error  {self.max_ulp:.3g} ULP, {self.max_abs:.3g} absolute, {self.max_rel:.3g} relative",
            f"  RMS error  {self.rms:.3g}, bias {self.bias:+.3g}",
        ]
        lines += [f"  {'' if rank else 'worst':<9}  {element}" for rank, element in enumerate(self.worst)]
        lines += [f"  note       {note}" for note in self.notes]
        return "\n".join(lines)


@np.errstate(all="ignore")
def compare(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    ulps: float | None = None,
) -> Comparison:
    """Judge `actual` against `expected`, element by element, in memory that does not grow with their size.

    They are NumPy, PyTorch or JAX arrays, or lists, of one shape and any real formats. `expected` may also
    be one Python number. NaN and the infinities must match by position.

    An element passes if |actual - expected| <= atol + rtol * |expected| + ulps * ulp(expected), with 0 for
    each part left out. A ULP is that of the coarser format. With no part given, integers must be equal,
    and floats get 1 ULP (128 in float32 and wider), plus a floor for the few sums that cancel.

    >>> hm.compare(np.float16([1 / 3, 0.5]), [1 / 3, 0.51]).failures
    1
    """
    given = given_tolerance(rtol, atol, ulps)
    got, wanted = numeric_array(actual, "actual"), numeric_array(expected, "expected")
    if isinstance(expected, int | float):
        wanted = np.broadcast_to(wanted, got.shape)
    if got.shape != wanted.shape:
        raise ValueError(f"actual has shape {got.shape} and expected {wanted.shape}; they must be the same")

    stored = format_of(got.dtype)
    format = coarser(stored, format_of(wanted.dtype) or stored) if stored else None
    axes = innermost_first(got.strides)[::-1]
    walked = got.transpose(axes), wanted.transpose(axes)
    notes: list[str]
    if given or not format:
        tally, notes = Tally(*walked, format, given or Tolerance()), []
    else:
        tally, notes = _judge_by_default(*walked, format)
    too_loose = given is not None and passes_zeros(given, wanted, format)
    finite_pairs = max(got.size - tally.special_pairs, 1)
    tolerance = tally.tolerance
    if tally.cancellation and tally.excused:
        tolerance = replace(tolerance, atol=tally.cancellation.floor)
    return Comparison(
        shape=got.shape,
        size=got.size,
        actual_dtype=got.dtype.name,
        expected_dtype=wanted.dtype.name,
        tolerance=tolerance,
        failures=tally.failures,
        special_mismatches=tally.special_mismatches,
        max_ulp=tally.max_ulp,
        max_abs=tally.max_abs,
        max_rel=tally.max_rel,
        rms=tally.error_norm / math.sqrt(finite_pairs),
        bias=tally.error_sum / finite_pairs,
        worst=tuple(_element(suspect, got, wanted, axes) for suspect in tally.suspects),
        passes_zeros=too_loose,
        notes=(*notes, *_notes(tally), *([TOO_LOOSE] if too_loose else [])),
    )


def _judge_by_default(got: Array, wanted: Array, format: Format) -> tuple[Tally, list[str]]:
    if is_suspect_constant(got, wanted, format):
        tally = Tally(got, wanted, format, CORRECT_ROUNDING)
        return tally, ["actual is one constant, but expected varies"] if tally.failures else []
    tolerance = default_tolerance(format)
    tally = Tally(got, wanted, format, tolerance, partial(cancellation_in, wanted, format))
    if tally.cancellation and tally.excused_error > tally.cancellation.budget:
        return Tally(got, wanted, format, tolerance), ["more small values are off than cancellation explains"]
    return tally, []


def _notes(tally: Tally) -> list[str]:
    counts = {
        "NaN or infinity on one side only": tally.special_mismatches,
        "beyond the format's range, and rightly overflowed": tally.overflowed,
        "within atol only, as sums that cancel would be": tally.excused,
    }
    return [f"{what}: {count:,}" for what, count in counts.items() if count]


def _element(suspect: Suspect, got: Array, wanted: Array, axes: list[int]) -> Element:
    position, place = -suspect.negated_position, [0] * got.ndim
    for axis in reversed(axes):
        position, place[axis] = divmod(position, got.shape[axis])
    index = tuple(place)
    return Element(index, _number(got, index), _number(wanted, index), suspect.ulp_error, not suspect.fails)


def _number(array: Array, index: tuple[int, ...]) -> float:
    value = array.item(index)
    return value if isinstance(value, int) else float(value)
