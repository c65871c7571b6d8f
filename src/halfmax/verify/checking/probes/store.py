"""How results are stored: in which format, and rounded which way."""

import numpy as np

from halfmax.core.formats import KERNEL_FORMATS, widen
from halfmax.verify.checking.inquiry import ROWS, Inquiry
from halfmax.verify.checking.trial import Trial, first

SAMPLES = 4096


def result_format(inquiry: Inquiry) -> None:
    """Results that carry fewer bits than the input would otherwise be blamed on the sum or on exp."""
    subject = inquiry.subject
    if subject.returned and subject.returned.precision > subject.dtype.precision:
        inquiry.notes.append(f"returns {subject.returned.name}; judged after rounding to {subject.dtype.name}")
    trial = _sample(inquiry)
    if trial is None or np.unique(trial.got).size < 32:
        return
    for narrow in sorted(KERNEL_FORMATS, key=lambda each: each.precision):
        if narrow.precision < subject.dtype.precision and (widen(narrow.round(trial.got)) == trial.got).all():
            evidence = f"every result is a {narrow.name} value, though the input is {subject.dtype.name}"
            inquiry.report("wrong-values", evidence, trial, *trial.worst())
            subject.judged_as = narrow
            return


def truncation(inquiry: Inquiry) -> None:
    """Rounding to nearest errs both ways. Truncation falls short by 0 to 1 ULP, every time."""
    trial = _sample(inquiry)
    if trial is None:
        return
    shortfall = (np.abs(trial.exact) - np.abs(trial.got)) / trial.ulp
    # Leave out results that cancellation makes noisy, and those that need no rounding.
    usable = (trial.sensitivity < 4 * np.abs(trial.exact)) & (np.abs(trial.exact) / trial.ulp % 1 > 0.01)
    sample = shortfall[usable]
    if sample.size < 100 or not (telling := usable & (shortfall > 0.7) & (shortfall < 1)).any():
        return
    one_sided = np.mean((sample > -0.05) & (sample < 1.05)) > 0.97 and np.mean(sample > 0.6) > 0.25
    # A narrow sum spreads the shortfalls out, but on short rows their median stays near 0.5 ULP.
    blurred = "narrow-accumulator" in inquiry.findings and trial.width <= 16
    if one_sided or (blurred and 0.38 < np.median(sample) < 0.62 and sample.std() < 0.8):
        evidence = (
            f"{np.mean(sample > 0):.0%} of {sample.size} results are nearer to 0 than the exact value, "
            f"by {np.median(sample):.2f} ULP in the median; rounding to nearest gives 50% and 0"
        )
        inquiry.report("truncating-store", evidence, trial, *first(telling))


def _sample(inquiry: Inquiry) -> Trial | None:
    for width in inquiry.nearest_widths(4):
        rows = max(SAMPLES // width, 256 if inquiry.op.per_row else ROWS)
        # Descending rows never raise the running maximum, so a missed rescale cannot interfere.
        return inquiry.on_logits(-np.sort(inquiry.rng.uniform(-2, 2, (rows, width))))
    return None
