"""dropped-tail and padding-in-sum: elements of the row that are left out, and terms from beyond its end."""

from typing import NamedTuple

import numpy as np

from halfmax.core.formats import Array
from halfmax.verify.checking.inquiry import ROWS, Inquiry, constant_rows, list_widths, spikes
from halfmax.verify.checking.trial import Trial, near

HUGE_LOGIT = 2000.0
"""So far above the other logits that its exponential overflows even float64."""

ROW_VALUES = (-6.0, -6.0, 3.0, -12.0, 0.0, 0.0)
HIGH_ROW, ZERO_ROW = 2, 4
EXACT_COUNT = 256
"""Even bfloat16 adds this many ones exactly. On longer rows, rounding alone can inflate a narrow sum, up to twofold."""


class Drop(NamedTuple):
    trial: Trial
    row: int
    position: int
    """The element that was left out."""
    column: int
    """The result that shows it."""


def dropped_tail(inquiry: Inquiry) -> None:
    spoiled: set[int] = set()
    for stage, look in (("sum", _from_sum), ("result", _from_result), ("maximum", _from_maximum)):
        widths = [each for each in inquiry.widths if each > 1 and each not in spoiled]
        drops = {width: drop for width in widths if (drop := look(inquiry, width))}
        if not drops:
            continue
        trial, row, position, column = drops[min(drops)]
        evidence = f"element {position} of {trial.width} is left out of the {stage}"
        always = stage == "result" and not spoiled and _at_every_width(drops, widths)
        cause = "stale-output" if always else "dropped-tail"
        inquiry.report(cause, f"{evidence} (seen at {list_widths(list(drops))})", trial, row, column)
        spoiled |= drops.keys()
        if stage == "result":
            # An unwritten element can look right, if an earlier call left a similar value there. So test again.
            spoiled |= {each for each in widths if not _stores_last(inquiry, each)}
        if stage == "sum" and any(each.position < width - 1 for width, each in drops.items()):
            # A whole SIMD lane may be lost, which the few positions tried can miss: distrust all longer rows.
            spoiled |= {each for each in widths if each > min(drops)}
    if spoiled:
        # A row shorter than one block is dropped whole, which gives garbage that no later probe can explain.
        inquiry.drop_widths(spoiled | {1} | {each for each in inquiry.widths if _is_all_tail(inquiry, each)})


def _is_all_tail(inquiry: Inquiry, width: int) -> bool:
    if width > 1024:
        return False
    single = inquiry.on_terms(np.exp(spikes(width, [{0: 0.0}] * ROWS)))
    return width in inquiry.garbled_widths or not near(single.ratio[0, 0])


def _stores_last(inquiry: Inquiry, width: int) -> bool:
    rows = [{0: 0.0, -1: -0.5 * each} for each in inquiry.rng.permutation(ROWS)]
    return not inquiry.on_logits(spikes(width, rows)).grossly_wrong[:, -1].any()


def _from_sum(inquiry: Inquiry, width: int) -> Drop | None:
    """Two equal terms in an otherwise empty row. If one is left out, the sum is exactly half."""
    others = [width - 1, max(width - 2, 1), *inquiry.rng.integers(1, width, 2).tolist()]
    rows = [{0: 0.0}, {width // 2: 0.0}, *({0: 0.0, each: 0.0} for each in others)]
    trial = inquiry.on_terms(np.exp(spikes(width, rows)))
    halved = near(trial.ratio[2:, 0], 0.5)
    if halved.any() and near(trial.ratio[0, 0]):
        return Drop(trial, 2 + int(halved.argmax()), others[halved.argmax()], 0)
    if halved.all() and near(trial.ratio[1, trial.column(width // 2)]):
        return Drop(trial, 2, 0, 0)
    return None


def _from_result(inquiry: Inquiry, width: int) -> Drop | None:
    """Equal inputs give equal results however bad the arithmetic, unless some are never stored."""
    if inquiry.op.per_row or width < 3:
        return None
    upstream = np.resize([48.0, -48.0], width) * np.arange(1, ROWS + 1)[:, None]
    trial = inquiry.subject.run(inquiry.op.from_logits(constant_rows(width, [0.75] * ROWS), upstream))
    twin, last = trial.got[:, (width - 1) % 2], trial.got[:, -1]
    unlike = np.isfinite(twin) & ~(np.abs(last - twin) <= 0.6 * np.abs(twin))
    if unlike.sum() <= ROWS // 2:
        return None
    return Drop(trial, int(unlike.argmax()), width - 1, width - 1)


def _from_maximum(inquiry: Inquiry, width: int) -> Drop | None:
    """A maximum that misses an element does no harm until that element overflows."""
    if not inquiry.op.takes_logits or width < 3:
        return None
    rows = [{0: HUGE_LOGIT}, {1: HUGE_LOGIT}, {-1: HUGE_LOGIT}, {0: 3.0}, {-1: 3.0}, {}]
    trial = inquiry.on_logits(spikes(width, rows, 0.0))
    last = trial.column(-1)
    overflows = np.isfinite(trial.got[:2]).all() and not np.isfinite(trial.got[2, last])
    if overflows and near(trial.ratio[4, last] / trial.ratio[3, 0]):
        return Drop(trial, 2, width - 1, last)
    return None


def _at_every_width(drops: dict[int, Drop], widths: list[int]) -> bool:
    """Whether the last element is unwritten at every row length, so that no block size can be the cause."""
    tried = [each for each in widths if each > 2]
    starts_right = all(near(drop.trial.got[0, 0] / drop.trial.exact[0, 0]) for drop in drops.values())
    return len(drops) == len(tried) >= 16 and starts_right


def padding_in_sum(inquiry: Inquiry) -> None:
    """A constant row never raises the running maximum, so if its sum is too large, it has extra terms.

    Padding with 0 dominates the sum of a very negative row, and so does reading on into a higher row that follows it.
    """
    inflated: dict[int, tuple[Trial, int]] = {}
    clean, widest_right = [], 0
    for width in inquiry.widths:
        trial = inquiry.on_terms(np.exp(constant_rows(width, ROW_VALUES)))
        if near(trial.ratio[ZERO_ROW, 0]) and not trial.wrong[ZERO_ROW, 0]:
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
    limits = np.full(len(ROW_VALUES), 1.15 + trial.width / EXACT_COUNT if trial.width < EXACT_COUNT else 2.15)
    if trial.width <= EXACT_COUNT:
        limits[ZERO_ROW] = 1 + max(0.5 / trial.width, 0.08)
    limits[HIGH_ROW] = np.inf
    overflowed = not np.isfinite(trial.ratio[ZERO_ROW, 0])
    return (least > limits) & ~np.bool_(overflowed)
