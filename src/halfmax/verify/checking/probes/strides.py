"""ignores-strides: the same values must give the same result, however they lie in memory."""

import numpy as np

from halfmax.verify.checking.inquiry import ROWS, Inquiry
from halfmax.verify.checking.subject import Refused
from halfmax.verify.checking.trial import first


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
