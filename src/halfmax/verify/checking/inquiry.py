"""The state that the probes of one check share: the kernel, the widths still worth trying, and the findings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from halfmax.core.formats import Array
from halfmax.verify.checking.ops import Inputs, Op
from halfmax.verify.checking.subject import Refused, Subject
from halfmax.verify.checking.trial import Trial
from halfmax.verify.checking.verdict import Accumulator, Example, Finding, WidthError

ROWS = 6
"""Most probes use this many rows, so that a kernel compiled for each shape is compiled once a width."""

NEGLIGIBLE = -60.0
"""A logit that adds nothing to a sum near 1 in any format, but whose exponential is a normal float32."""


@dataclass
class Inquiry:
    subject: Subject
    widths: list[int]
    """Ascending. A probe removes the widths at which it found a fault, so that no later probe blames another cause."""
    layouts: tuple[str, ...]
    rng: np.random.Generator
    findings: dict[str, Finding] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    accumulator: Accumulator | None = None
    errors: list[WidthError] = field(default_factory=list)
    first_out_of_bounds: Trial | None = None
    garbled_widths: set[int] = field(default_factory=set)
    """The widths at which ordinary rows were grossly wrong."""

    @property
    def op(self) -> Op:
        return self.subject.op

    def on_terms(self, terms: Array) -> Trial:
        return self.subject.run(self.op.from_terms(terms))

    def on_logits(self, logits: Array) -> Trial:
        return self.subject.run(self.inputs_for(logits))

    def inputs_for(self, logits: Array) -> Inputs:
        """The op's inputs for these logits. Any upstream gradient is random, with mean 1 so that its sum matters."""
        return self.op.from_logits(logits, self.rng.normal(1, 2, logits.shape))

    def nearest_widths(self, *targets: int, least: int = 2) -> list[int]:
        """The remaining width nearest to each target, ascending and without repeats."""
        usable = [each for each in self.widths if each >= least]
        if not usable:
            return []
        return sorted({min(usable, key=lambda each: abs(np.log(each / target))) for target in targets})

    def drop_widths(self, spoiled: Iterable[int]) -> None:
        self.widths = sorted(set(self.widths) - set(spoiled))

    def add(self, finding: Finding) -> None:
        self.findings.setdefault(finding.cause, finding)

    def report(self, cause: str, evidence: str, trial: Trial, row: int, column: int) -> None:
        """Record a finding. Its example is the one row, if that alone gives the same wrong result."""
        if cause in self.findings:
            return
        if cause != "stale-output" and (alone := self._same_result_alone(trial, row, column)):
            trial, row = alone, 0
        example = Example(
            dict(zip(self.op.arguments, trial.inputs, strict=True)),
            trial.layouts,
            (row,) if self.op.per_row else (row, column),
            float(trial.got[row, column]),
            float(trial.exact[row, column]),
        )
        self.add(Finding(cause, evidence, example))

    def _same_result_alone(self, trial: Trial, row: int, column: int) -> Trial | None:
        try:
            alone = self.subject.run(tuple(each[row : row + 1] for each in trial.inputs), trial.layouts)
        except Refused:
            return None
        return alone if np.array_equal(alone.got[0, column], trial.got[row, column], equal_nan=True) else None


def spikes(width: int, rows: Sequence[Mapping[int, float]], background: Array | float = NEGLIGIBLE) -> Array:
    """Logits: `background` everywhere but at the positions that each row lists."""
    logits = np.empty((len(rows), width))
    logits[...] = background
    for row, entries in zip(logits, rows, strict=True):
        for position, value in entries.items():
            row[position] = value
    return logits


def constant_rows(width: int, values: Sequence[float]) -> Array:
    """One constant row for each value."""
    return np.repeat(np.array(values, float)[:, None], width, axis=1)


def list_widths(widths: Sequence[int]) -> str:
    shown = ", ".join(map(str, widths[:6]))
    more = f" and {len(widths) - 6} more" if len(widths) > 6 else ""
    return f"width{'s' if len(widths) > 1 else ''} {shown}{more}"
