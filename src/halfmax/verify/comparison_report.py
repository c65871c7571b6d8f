"""The result of a comparison, as data and as text."""

from dataclasses import asdict, dataclass
from typing import Any

from halfmax.core.arguments import Shape
from halfmax.verify.tolerance import Tolerance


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
