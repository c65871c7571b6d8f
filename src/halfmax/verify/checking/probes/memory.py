"""stale-output and ignores-strides: a result must follow from the input's values, whatever their layout or history."""

import numpy as np

from halfmax.verify.checking.inquiry import ROWS, Inquiry
from halfmax.verify.checking.ops import Inputs
from halfmax.verify.checking.subject import Refused
from halfmax.verify.checking.trial import Trial, first


def unwritten_rows(inquiry: Inquiry) -> None:
    """Finds whole rows that were never written. It reads an early column, which a dropped tail cannot affect."""
    (wide,) = inquiry.nearest_widths(4096, least=1)
    (narrow,) = inquiry.nearest_widths(128, least=1)
    for rows in (1, 7):
        _look_for_old_results(inquiry, rows, wide)
    for rows, width in ((7, wide), (max(7, 2**17 // narrow + 7), narrow)):
        if inquiry.widths and width > 2:
            _look_for_skipped_rows(inquiry, rows, width)


def history(inquiry: Inquiry) -> None:
    """Finds elements that depend on the previous call: ones that the kernel skips when masked, or adds to."""
    for width in inquiry.nearest_widths(8, 100, 1024):
        logits = inquiry.rng.normal(size=(3, ROWS, width))
        logits[0, ::2, 1::3] = -np.inf
        logits[0, 1] = -np.inf if inquiry.op.takes_logits else 0
        logits[2, 0, 0] = np.nan
        inputs, *earlier = (inquiry.inputs_for(each) for each in logits)
        try:
            one, other = (_after(inquiry, before, inputs) for before in earlier)
        except Refused:
            continue  # The probes of special values decide whether that is a fault.
        if (changed := other.differs_grossly(one)).any():
            _report(inquiry, "one input gave two results, depending on the call before", other, *first(changed))
            return


def _look_for_old_results(inquiry: Inquiry, rows: int, width: int) -> None:
    if not inquiry.widths:
        return
    run = inquiry.subject.run
    inputs = [_marked(inquiry, rows, width, height) for height in (9, 5, 8)]
    before, trial, _ = (run(each) for each in inputs)
    again = run(inputs[1], refill=True)
    column = trial.column(width // 3)
    repeated = (trial.got == before.got) & (~before.grossly_wrong | (trial.got == 0).all(1, keepdims=True))
    for mask, shown, evidence in (
        (repeated & trial.grossly_wrong, trial, "a new input gave the same result as the call before"),
        (again.differs_grossly(trial), again, "one input gave two results, depending on the call before"),
    ):
        if mask[:, column].any():
            _report(inquiry, evidence, shown, int(mask[:, column].argmax()), column)
            return


def _look_for_skipped_rows(inquiry: Inquiry, rows: int, width: int) -> None:
    """Identical rows must give identical results, whatever an unwritten row happens to hold."""
    inputs = tuple(np.repeat(each, rows, axis=0) for each in _marked(inquiry, 1, width, 6))
    trial = inquiry.subject.run(inputs)
    column = trial.column(width // 3)
    wrong = trial.grossly_wrong[:, column]
    # If only the last row is right, the kernel reads past each row's end, which is another fault.
    overreads = wrong[0] and wrong[1] and not wrong[-1]
    if wrong.any() and not wrong.all() and not overreads:
        evidence = f"of {rows} identical rows, {wrong.sum()} did not get their result"
        _report(inquiry, evidence, trial, int(wrong.argmax()), column)


def _marked(inquiry: Inquiry, rows: int, width: int, height: float) -> Inputs:
    """Rows whose result, a third of the way along, is large and depends strongly on `height`."""
    logits, upstream = inquiry.rng.uniform(-1, 0, (2, rows, width))
    logits[:, width // 3] = min(height + np.log(width / 4096), 10)
    upstream[:, width // 3] = (height - 6.5) * 16
    return inquiry.op.from_logits(logits, upstream)


def _after(inquiry: Inquiry, before: Inputs, inputs: Inputs) -> Trial:
    inquiry.subject.run(before)
    return inquiry.subject.run(inputs)


def _report(inquiry: Inquiry, evidence: str, trial: Trial, row: int, column: int) -> None:
    inquiry.report("stale-output", evidence, trial, row, column)
    inquiry.drop_widths(inquiry.widths)


def ignores_strides(inquiry: Inquiry) -> None:
    for width in inquiry.nearest_widths(4, 33, 256, 1024):
        for layout in inquiry.layouts[1:]:
            try:
                _compare_with_packed(inquiry, width, layout)
            except Refused as refusal:
                inquiry.add(refusal.finding)


def _compare_with_packed(inquiry: Inquiry, width: int, layout: str) -> None:
    # Rows differ in offset and have two large logits, so that reading the wrong elements shows in any op.
    logits = inquiry.rng.normal(size=(ROWS, width)) + np.linspace(-3, 2, ROWS)[:, None]
    logits[:, inquiry.rng.integers(width, size=2)] += 3
    inputs = inquiry.inputs_for(logits)
    if layout == "broadcast":
        inputs = tuple(np.repeat(each[-1:], ROWS, axis=0) for each in inputs)
    packed = inquiry.subject.run(inputs)
    count = len(inputs)
    # Each input alone as well, for a kernel that applies one input's strides to both.
    alone = [tuple(layout if each == chosen else "packed" for each in range(count)) for chosen in range(count)]
    for layouts in dict.fromkeys([*alone, (layout,) * count]):
        trial = inquiry.subject.run(inputs, layouts)
        changed = trial.differs_grossly(packed) & trial.grossly_wrong & ~packed.grossly_wrong
        if changed.any() and not (width > 256 and "narrow-accumulator" in inquiry.findings):
            evidence = f"values that are right when packed give another result as a {layout} view"
            inquiry.report("ignores-strides", evidence, trial, *first(changed))
