"""missed-rescale and no-max-shift: the two ways to mishandle the maximum."""

import numpy as np

from halfmax.verify.checking.inquiry import ROWS, Inquiry, constant_rows, spikes
from halfmax.verify.checking.probes.row_ends import HUGE_LOGIT
from halfmax.verify.checking.trial import GROSS, first, near

OFFSETS = (24.0, -24.0, 120.0, -120.0, 1000.0, -1000.0, 30000.0, -30000.0)
"""Beyond the range of exp in float16, float32, float64 and long double."""

GAP = 32.0


def missed_rescale(inquiry: Inquiry) -> None:
    """Terms far below the maximum add nothing, unless an online softmax fails to rescale its earlier sum."""
    if not inquiry.op.takes_logits:
        return
    for width in inquiry.nearest_widths(2, 5, 17, 65, 257, 1025, 4097, 16411, 2**20):
        # Two maxima, so that one of them is unaffected if the kernel starts its maximum from 0 or subtracts none.
        maxima = np.repeat([8.0, 8.0 + GAP], 3)
        positions = [0, width - 1, width // 2] * 2
        rows = [{position: top} for position, top in zip(positions, maxima, strict=True)]
        trial = inquiry.on_logits(spikes(width, rows, maxima[:, None] - GAP))
        least = trial.ratio_range()[0]
        for row in (1, 2, 4, 5):
            column = trial.column(positions[row])
            right_when_first = near(trial.ratio[row // 3 * 3, 0]) or not trial.wrong[row // 3 * 3, 0]
            counted = least[row, column]
            # Blocks or lanes that are merged without rescaling count nearly every term, in either order.
            merged = width / 16 < counted < 1.1 * width
            if counted > 1.5 and (right_when_first or (merged and _is_flat_row_right(inquiry, width, maxima[row]))):
                evidence = (
                    f"logits {GAP:g} below the maximum still count: "
                    f"the sum of a row of {width} is {trial.ratio[row, column]:.4g} times too large"
                )
                inquiry.report("missed-rescale", evidence, trial, row, column)
                return
            if near(trial.ratio[row, column]) and near(trial.ratio[row, 0], np.exp(-GAP)):
                evidence = "an early element keeps the weight that it had before the maximum grew"
                inquiry.report("missed-rescale", evidence, trial, row, 0)
                return


def _is_flat_row_right(inquiry: Inquiry, width: int, value: float) -> bool:
    return bool(inquiry.on_logits(constant_rows(width, [value] * ROWS)).ratio_range()[0][0, 0] < 1.1)


def no_max_shift(inquiry: Inquiry) -> None:
    """Adding a constant to a row, or raising one logit far above the rest, must overflow nothing."""
    if not inquiry.op.takes_logits:
        return
    for width in inquiry.nearest_widths(2, 8, 64, 256, 1024, 4096, 2**20, least=1):
        # The maximum comes first and the steps are small, so that no other fault is provoked.
        base = spikes(width, [{0: 2.0}] * ROWS, 0.0 if width <= 8 else 1.0 if width <= 256 else 2.0)
        control = inquiry.on_logits(base)
        if control.grossly_wrong.any():
            continue
        for offsets in (OFFSETS[:ROWS], OFFSETS[-ROWS:]) if width <= 4096 else (OFFSETS[:ROWS],):
            trial = inquiry.on_logits(base + np.array(offsets)[:, None])
            broken = trial.grossly_wrong & (trial.error > GROSS * np.abs(trial.exact))
            if broken.any():
                row, column = first(broken)
                evidence = f"a row that is right near 0 goes wrong when {offsets[row]:g} is added to it"
                inquiry.report("no-max-shift", evidence, trial, row, column)
                return
        if 1 < width <= 256 and "missed-rescale" not in inquiry.findings and _overflows_on_spike(inquiry, width):
            return


def _overflows_on_spike(inquiry: Inquiry, width: int) -> bool:
    """Catches a kernel that subtracts the mean or the first element, which a constant added to the row does not."""
    trial = inquiry.on_logits(spikes(width, [{0: HUGE_LOGIT}, {1: HUGE_LOGIT}] * (ROWS // 2), 0.0))
    for row in (0, 1):
        if not np.isfinite(trial.got[row, trial.column(row)]):
            evidence = f"a logit {HUGE_LOGIT:g} above the others overflows, so the shift is not the maximum"
            inquiry.report("no-max-shift", evidence, trial, row, trial.column(row))
            return True
    return False
