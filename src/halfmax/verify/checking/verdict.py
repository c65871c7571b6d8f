"""What a check reports, as objects, text and JSON."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from halfmax.core.formats import Array, widen

FIXES = {
    "stale-output": "Write every element on every call, without reading what the buffer held.",
    "dropped-tail": "Round the block count up and mask the last block, in the maximum, sum and store.",
    "padding-in-sum": "Mask the lanes past the row's end: load -inf for a logit and 0 for a gradient.",
    "missed-rescale": "Multiply each partial sum by exp(its maximum - the new maximum) before adding to it.",
    "no-max-shift": "Subtract each row's own maximum before exp, and start that maximum from -inf.",
    "narrow-accumulator": "Keep the sum and every partial sum in float32 (float64 for float64 data).",
    "inexact-exp": "Compute exp in float32 or wider, with an error well below the result's last bit.",
    "truncating-store": "Round to nearest, ties to even, when converting to the result's format.",
    "masked-block": "While a maximum is -inf, shift by 0: -inf - -inf is NaN. Make exp(-inf) exactly 0.",
    "lost-nan": "Let a NaN reach the sum: fmax, clamps and tests for a masked row all drop it.",
    "ignores-strides": "Index with each input's own strides, or make the inputs contiguous first.",
    "modifies-input": "Work in registers or in a buffer of the kernel's own.",
    "raises": "Handle this input, or restrict the check to the widths and layouts that the kernel claims.",
    "wrong-values": "Compare each step with halfmax.reference on this input, and round only at the store.",
}
"""The usual fix for each cause. Findings come in this order, the most specific first."""

RUNS_SHOWN = 12
ROWS_SHOWN = 6


@dataclass(frozen=True, eq=False)
class Example:
    """An input that shows a fault: `kernel(*example.inputs.values())`, laid out as `layouts` says."""

    inputs: dict[str, Array]
    layouts: tuple[str, ...]
    index: tuple[int, ...] | None = None
    """The element of the result that is wrong, if the fault is in one."""
    got: float | None = None
    expected: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.inputs.values())).shape

    def summary(self) -> str:
        views = [f"{how} {name}" for name, how in zip(self.inputs, self.layouts, strict=True) if how != "packed"]
        return f"shape {self.shape}" + (f" with {' and '.join(views)}" if views else "")

    def to_dict(self) -> dict[str, Any]:
        inputs = {}
        for (name, array), layout in zip(self.inputs.items(), self.layouts, strict=True):
            values, counts = _runs(array.ravel())
            inputs[name] = {"layout": layout, "values": values, "counts": counts}
        return {**vars(self), "inputs": inputs, "shape": self.shape}

    def __str__(self) -> str:
        lines = [self.summary()]
        for name, array in self.inputs.items():
            lines += [
                f"{name}[{index}] = {_row_text(row) if row.ndim else row}"
                for index, row in enumerate(array[:ROWS_SHOWN])
            ]
        if self.index is not None:
            lines.append(f"result{list(self.index)} is {self.got!r}, and should be {self.expected!r}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Finding:
    """A cause that a probe confirmed."""

    cause: str
    evidence: str
    example: Example

    @property
    def fix(self) -> str:
        return FIXES[self.cause]

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "fix": self.fix, "example": self.example.to_dict()}

    def __str__(self) -> str:
        example = textwrap.indent(str(self.example), " " * 12).lstrip()
        return f"{self.cause}\n  evidence  {self.evidence}\n  fix       {self.fix}\n  input     {example}"


@dataclass(frozen=True)
class Accumulator:
    """The measured precision of the kernel's sum."""

    bits: int
    at_least: bool
    """True if no term was lost, down to the smallest that the result's format can show."""

    def __str__(self) -> str:
        if self.at_least:
            return f"at least {self.bits} bits (the result cannot show more)"
        like = {8: ", as in bfloat16", 11: ", as in float16", 24: ", as in float32", 53: ", as in float64"}
        return f"{self.bits} bits{like.get(self.bits, '')}"


class WidthError(NamedTuple):
    """The element that used most of its bound at one row length. Both figures are in ULPs."""

    width: int
    error: float
    bound: float


@dataclass(frozen=True)
class Verdict:
    kernel: str
    op: str
    dtype: str
    array: str
    seed: int
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    """Choices of policy, and limits of this check. They are not failures."""
    accumulator: Accumulator | None
    layouts: tuple[str, ...]
    errors: tuple[WidthError, ...]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        """`assert hm.check(kernel)` must not pass merely because a verdict exists."""
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            **vars(self),
            "findings": [each.to_dict() for each in self.findings],
            "accumulator": asdict(self.accumulator) if self.accumulator else None,
            "errors": [each._asdict() for each in self.errors],
        }

    def __str__(self) -> str:
        lines = [
            f"{'PASS' if self.ok else 'FAIL'}  {self.kernel} as {self.op}, {self.dtype}, {self.array}, "
            f"seed {self.seed}",
            f"accumulator: {self.accumulator or 'not measured'}",
        ]
        if self.errors:
            worst = max(self.errors, key=lambda each: each.error / each.bound)
            lines += [
                f"tried: {len(self.errors)} widths from {self.errors[0].width} to {self.errors[-1].width}; "
                f"layouts {', '.join(self.layouts)}",
                f"worst on ordinary rows: {worst.error:.3g} ULP at width {worst.width}, "
                f"where the bound is {worst.bound:.3g}",
            ]
        lines += [f"note: {each}" for each in self.notes]
        lines += [f"\n{number}. {each}" for number, each in enumerate(self.findings, 1)]
        return "\n".join(lines)


def _runs(array: Array) -> tuple[list[float], list[int]]:
    """Run-length form, which keeps a long, regular input short. `numpy.repeat` undoes it."""
    values = widen(array)
    starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    return values[starts].tolist(), np.diff(starts, append=values.size).tolist()


def _row_text(row: Array) -> str:
    values, counts = _runs(row)
    pairs = zip(values[:RUNS_SHOWN], counts, strict=False)
    parts = [f"{value:.9g}" + (f" x {count}" if count > 1 else "") for value, count in pairs]
    return f"[{', '.join(parts)}{', ...' if len(values) > RUNS_SHOWN else ''}]"
