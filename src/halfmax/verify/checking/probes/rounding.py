"""truncating-store, inexact-exp and results in too narrow a format: the small errors that are not the sum's."""

import numpy as np

from halfmax.core.formats import FLOAT16, KERNEL_FORMATS, Array, widen
from halfmax.verify.checking.inquiry import ROWS, Inquiry, constant_rows, spikes
from halfmax.verify.checking.trial import GROSS, Trial, first

STORE_SAMPLES = 4096

MAX_EXP_SAMPLES = 768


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
        rows = max(STORE_SAMPLES // width, 256 if inquiry.op.per_row else ROWS)
        # Descending rows never raise the running maximum, so a missed rescale cannot interfere.
        return inquiry.on_logits(-np.sort(inquiry.rng.uniform(-2, 2, (rows, width))))
    return None


def inexact_exp(inquiry: Inquiry) -> None:
    """In a row [0, t] the sum has one addition, so the result measures the kernel's exp(t)."""
    column = inquiry.op.exp_column
    if column is None:
        return
    for width in inquiry.nearest_widths(2):
        factor = _common_factor(inquiry, width)
        if factor is None:
            return
        count = max(48, min(MAX_EXP_SAMPLES, 2**19 // width))
        arguments = -12 * inquiry.rng.random(count) ** 2
        trial = inquiry.on_terms(np.exp(spikes(width, [{0: 0.0, 1: each} for each in arguments])))
        least, greatest = _range(inquiry, trial, column)
        excess = np.fmax(least - factor[1], factor[0] - greatest)
        # A small result that is 0 was flushed by the final conversion, which is no fault of exp.
        excess[(trial.got[:, column] == 0) & inquiry.op.takes_logits] = 0
        if (excess > 0).sum() >= 3 and _resembles_exp(inquiry, trial, column, arguments, sum(factor) / 2):
            row = int(np.nanargmax(excess))
            evidence = (
                f"rows needing only exp(0) agree, but {(excess > 0).sum()} of {count} rows of two terms are "
                f"off, by up to {abs(trial.ratio[row, column] - 1):.2g} near exp({arguments[row]:.3g})"
            )
            inquiry.report("inexact-exp", evidence, trial, row, column)


def _range(inquiry: Inquiry, trial: Trial, column: int) -> tuple[Array, Array]:
    """The range of each row's implied sum, widened by the faults that are already confirmed."""
    least, greatest = trial.ratio_range(0.5 if "truncating-store" in inquiry.findings else 0.0)
    slack = 0.0
    if "narrow-accumulator" in inquiry.findings:
        measured = inquiry.accumulator.bits if inquiry.accumulator else FLOAT16.precision
        slack = 4 * 2.0 ** -min(measured, trial.format.precision)
    return least[:, column] - slack, greatest[:, column] + slack


def _common_factor(inquiry: Inquiry, width: int) -> tuple[float, float] | None:
    """Bounds on a constant factor in the results of rows that need only exp(0); None if their errors differ."""
    if inquiry.op.takes_logits:
        controls = [inquiry.on_logits(constant_rows(each, [0.0] * ROWS)) for each in inquiry.widths[:5]]
    else:
        controls = [inquiry.on_terms(np.exp(spikes(width, [{0: 0.0, 1: -2.25 - k} for k in range(ROWS)])))]
    ranges = [_range(inquiry, each, 0) for each in controls]
    least, greatest = max(low.max() for low, _ in ranges), min(high.min() for _, high in ranges)
    if not least <= greatest:
        return None
    return (1.0, 1.0) if least <= 1 <= greatest else (least, greatest)


def _resembles_exp(inquiry: Inquiry, trial: Trial, column: int, arguments: Array, factor: float) -> bool:
    """False for another function altogether, or for exp of scaled logits, as with a wrong temperature."""
    central = arguments > -2
    if not (np.abs(trial.ratio[central, column] - 1) < GROSS).all():
        return False
    if not inquiry.op.takes_logits:
        return True
    logits = trial.inputs[0].astype(np.float64)[:, 1]
    share = 1 / (1 + np.exp(logits if column else -logits))
    error = np.log(trial.ratio[:, column] / factor) / share
    usable = (logits > -3) & (logits < -0.5)
    slopes = error[usable] / logits[usable]
    return not (abs(np.median(slopes)) > 0.005 and np.std(slopes) < 0.3 * abs(np.median(slopes)))
