"""padding-in-sum: terms from beyond the row's end.

A constant row never raises the running maximum, so if its sum is too large, it has extra terms. Padding with 0
dominates the sum of a very negative row, and so does reading on into a higher row that follows it.
"""

import numpy as np

from halfmax.core.formats import Array
from halfmax.verify.checking.inquiry import Inquiry, level_rows, list_widths
from halfmax.verify.checking.trial import Trial, near

LEVELS = (-6.0, -6.0, 3.0, -12.0, 0.0, 0.0)
HIGH_ROW, LEVEL_ROW = 2, 4
EXACT_COUNT = 256
"""Even bfloat16 adds this many ones exactly. On longer rows, rounding alone can inflate a narrow sum, up to twofold."""


def padding_in_sum(inquiry: Inquiry) -> None:
    inflated: dict[int, tuple[Trial, int]] = {}
    clean, widest_right = [], 0
    for width in inquiry.widths:
        trial = inquiry.on_terms(np.exp(level_rows(width, LEVELS)))
        if near(trial.ratio[LEVEL_ROW, 0]) and not trial.wrong[LEVEL_ROW, 0]:
            widest_right = width
        if not (trial.wrong[:, 0] & (trial.ratio[:, 0] > 1)).any():
            clean.append(width)
        elif (rows := _inflated_rows(trial)).any():
            inflated[width] = trial, int(np.where(rows, trial.ratio[:, 0], 0).argmax())

    for width, (trial, row) in inflated.items():
        # To rule out a wrong formula, require a longer row that is right, or a high row that is far less wrong.
        if widest_right > width or trial.ratio[row, 0] > 3 * trial.ratio[HIGH_ROW, 0] > 2:
            evidence = (
                f"the sum of a constant row of {width} is {trial.ratio[row, 0]:.4g} times too large "
                f"(seen at {list_widths(list(inflated))})"
            )
            inquiry.report("padding-in-sum", evidence, trial, row, 0)
            # A few extra lanes vanish in a long row, so keep only multiples of the first width without any.
            usable = [each for each in inquiry.widths if each not in inflated]
            block = next((each for each in [*clean, *usable] if each > width), 0)
            inquiry.widths = [each for each in usable if block and each % block == 0]
            return


def _inflated_rows(trial: Trial) -> Array:
    least = trial.ratio_range()[0][:, 0]
    limits = np.full(len(LEVELS), 1.15 + trial.width / EXACT_COUNT if trial.width < EXACT_COUNT else 2.15)
    if trial.width <= EXACT_COUNT:
        limits[LEVEL_ROW] = 1 + max(0.5 / trial.width, 0.08)
    limits[HIGH_ROW] = np.inf
    overflowed = not np.isfinite(trial.ratio[LEVEL_ROW, 0])
    return (least > limits) & ~np.bool_(overflowed)
