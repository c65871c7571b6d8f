"""Runs varied rows at every width. An error there that no other probe explains is reported as wrong-values."""

from collections.abc import Iterator

import numpy as np

from halfmax.core.formats import Array
from halfmax.verify.checking.inquiry import ROWS, Inquiry, list_widths, spikes
from halfmax.verify.checking.subject import Refused
from halfmax.verify.checking.trial import Trial
from halfmax.verify.checking.verdict import Finding, WidthError

HARMLESS_TO_VALUES = {"masked-block", "ignores-strides", "raises"}
"""Causes that do not explain an error on packed, finite rows."""


def ordinary_rows(inquiry: Inquiry) -> None:
    """Record the error at each width, and set aside the widths that the kernel refuses."""
    refusals: dict[int, Finding] = {}
    for width in inquiry.widths:
        try:
            trial = inquiry.on_logits(_ordinary_logits(width, inquiry.rng))
        except Refused as refusal:
            refusals[width] = refusal.finding
            continue
        inquiry.errors.append(WidthError(width, *trial.in_ulps(*trial.worst())))
        if trial.wrong.any():
            inquiry.first_out_of_bounds = inquiry.first_out_of_bounds or trial
            if trial.grossly_wrong.mean() > 0.25:
                inquiry.garbled_widths.add(width)
    if refusals:
        smallest = refusals[min(refusals)]
        evidence = f"{smallest.evidence} (fails at {list_widths(list(refusals))})"
        inquiry.add(Finding("raises", evidence, smallest.example))
        inquiry.drop_widths(refusals)


def mixed_rows(inquiry: Inquiry) -> None:
    """A reduction over the wrong axis, or over all of them, would look like several other faults."""
    (width,) = inquiry.nearest_widths(1024, least=1)
    terms = np.exp(spikes(width, [{0: 0.0}] * ROWS))
    before = inquiry.on_terms(terms)
    terms[:2] = np.exp(3)
    trial = inquiry.on_terms(terms)
    # Only the earlier rows were changed, since reading into the next row is another fault, padding-in-sum.
    if trial.grossly_wrong[2, 0] and trial.ratio[2, 0] > 2 * abs(before.ratio[2, 0]):
        evidence = "a row's result depends on the rows before it; is the reduction along the last axis?"
        inquiry.report("wrong-values", evidence, trial, 2, 0)
        inquiry.drop_widths(inquiry.widths)


def unexplained_errors(inquiry: Inquiry) -> None:
    if inquiry.findings.keys() - HARMLESS_TO_VALUES:
        return
    trial = inquiry.first_out_of_bounds or next((t for t in _hard_trials(inquiry) if t.wrong.any()), None)
    if trial:
        worst = trial.worst()
        error, bound = trial.in_ulps(*worst)
        evidence = f"off by {error:.3g} ULP at width {trial.width}, where a sound kernel is within {bound:.3g}"
        inquiry.report("wrong-values", evidence, trial, *worst)


def _ordinary_logits(width: int, rng: np.random.Generator) -> Array:
    normal = rng.normal(size=(3, width))
    ramp = np.linspace(-4, 4, width)
    return np.stack([normal[0], 2 * normal[1], normal[2] - 3, rng.random(width), ramp, np.zeros(width)])


def _hard_trials(inquiry: Inquiry) -> Iterator[Trial]:
    rng = inquiry.rng
    for width in inquiry.nearest_widths(2, 5, 33, 256, 1025, 4097, least=1):
        spreads, offsets = np.array([[8, 30, 200, 3, 3, 1], [0, 0, 0, 90, -100, 1000]])[..., None]
        yield inquiry.on_logits(rng.normal(size=(ROWS, width)) * spreads + offsets)
        if inquiry.op.has_target:
            targets = np.array([0, width - 1, *rng.integers(width, size=ROWS - 2)])
            yield inquiry.subject.run((rng.normal(size=(ROWS, width)) * spreads + offsets, targets))
        if "masked-block" not in inquiry.findings:
            logits = rng.normal(size=(ROWS, width))
            fills = np.resize([-np.inf, -1e4], (ROWS, 1))
            yield inquiry.on_logits(np.where(logits < np.median(logits, axis=1, keepdims=True), fills, logits))
        if not inquiry.findings.keys() & {"ignores-strides", "raises"}:
            inputs = inquiry.inputs_for(rng.normal(size=(ROWS, width)))
            for layout in inquiry.layouts:
                if layout not in ("packed", "broadcast"):
                    yield inquiry.subject.run(inputs, (layout,) * len(inputs))
    for width in inquiry.nearest_widths(8, least=1):
        yield inquiry.on_logits(rng.normal(0, 3, (max(ROWS, 8200 // width), width)))
