"""narrow-accumulator, and the measurement of the sum's precision.

A sum of p bits cannot tell 1 + t from 1 when t is under 2**-p. That holds in any order, as long as the two
terms meet in a narrow variable, so the small term is tried at every distance that could be the number of lanes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halfmax.core.formats import Array
from halfmax.verify.checking.inquiry import NEGLIGIBLE, ROWS, Inquiry, spikes
from halfmax.verify.checking.trial import Trial, near, working_format
from halfmax.verify.checking.verdict import Accumulator

MAX_LANES = 1024
MIN_BITS = 4
"""A lost term above 2**-MIN_BITS of the sum is too large for rounding to explain: it was never added."""
MARGIN = 4
"""A sum counts as narrow when it is this many bits short, so that a sloppy logarithm is not blamed."""


def lost_terms(inquiry: Inquiry) -> None:
    enough = working_format(inquiry.subject.dtype).precision - MARGIN
    for width in inquiry.nearest_widths(2, 64, 2 * MAX_LANES, 16411):
        ladder = _ladder(inquiry, width, 1, enough + MARGIN + 2)
        visible = [bits for bits, shown in enumerate(_visible(ladder)) if shown]
        if not visible:
            continue
        position = 1
        if not _lost(ladder)[MIN_BITS - 1 : enough + 1].any():
            position = _position_that_is_lost(inquiry, width, min(visible[-1], enough)) or 1
            ladder = ladder if position == 1 else _ladder(inquiry, width, position, enough)
        lost = _lost(ladder)
        lost[: MIN_BITS - 1] = False  # Terms this large change the other input of a backward op as well.
        bits = int(lost.argmax())
        if not lost.any():
            inquiry.accumulator = inquiry.accumulator or Accumulator(visible[-1] + 1, at_least=True)
        elif bits > enough:
            inquiry.accumulator = Accumulator(bits, at_least=False)
        elif bits >= MIN_BITS and _small_terms_are_computed(inquiry, bits):
            inquiry.accumulator = Accumulator(bits, at_least=False)
            evidence = (
                f"a term {np.exp(_small_logit(bits)):.2g} times the first, at element {position}, "
                f"changes nothing: the sum keeps {inquiry.accumulator}"
            )
            inquiry.report("narrow-accumulator", evidence, ladder, bits, 0)
            return


def long_sums(inquiry: Inquiry) -> None:
    """A sum that overflows, stalls or drifts on a long row, when a short row of the same terms is right."""
    widths = inquiry.nearest_widths(16, 512, 4096, 16411, 2**20)
    if len(widths) < 2 and not inquiry.nearest_widths(2**20, least=2**16):
        return
    # With a missed rescale, unequal terms would give a wrong sum at any precision, so use equal ones.
    others = [0.0] * ROWS if "missed-rescale" in inquiry.findings else [0, -0.25, -0.5, -1, -1.25, -1.75]
    drift = None
    for width in widths:
        trial = inquiry.on_terms(np.exp(spikes(width, [{0: 0.0}] * ROWS, np.array(others)[:, None])))
        if not np.isfinite(trial.ratio[0, 0]):
            if (drift is not None or width >= 2**16) and _delivers_small_results(inquiry, width):
                _report_long_sum(inquiry, f"the sum of {width} equal terms overflows", trial, 0)
            return
        least, greatest = (each[:, 0] for each in trial.ratio_range())
        if drift is None:
            drift = np.abs(trial.ratio[:, 0] - 1).max()
        # Rounding can at most double a sum of positive terms.
        elif (off := (np.maximum(least - 1, 1 - greatest) > 4 * drift) & (least < 2)).any():
            row = int(off.argmax())
            evidence = f"the sum of {width} terms is {trial.ratio[row, 0]:.4g} of the true one; short sums hold"
            _report_long_sum(inquiry, evidence, trial, row)
            return


def _report_long_sum(inquiry: Inquiry, evidence: str, trial: Trial, row: int) -> None:
    if (earlier := inquiry.findings.get("narrow-accumulator")) is not None:
        inquiry.findings[earlier.cause] = replace(earlier, evidence=f"{earlier.evidence}; {evidence}")
    elif not np.isfinite(trial.ratio[row, 0]) or _grows_with_length(inquiry, trial, row):
        inquiry.report("narrow-accumulator", evidence, trial, row, 0)


def _grows_with_length(inquiry: Inquiry, trial: Trial, row: int) -> bool:
    """False if a row of one term is wrong at this width too: its sum is exact, so the accumulator is not the cause."""
    single = inquiry.on_terms(np.exp(spikes(trial.width, [{0: 0.0}] * ROWS)))
    explained = "missed-rescale" in inquiry.findings
    return explained or bool(abs(single.ratio[0, 0] - 1) < abs(trial.ratio[row, 0] - 1) / 4)


def _small_logit(bits: int) -> float:
    """The logarithm of a term that is lost in a sum of this many bits, and kept in one with a bit more."""
    return float(np.log(0.8 * 2.0**-bits))


def _pairs(inquiry: Inquiry, width: int, seconds: Sequence[dict[int, float]]) -> Trial:
    """Rows of one large term and the given small ones. Row 0, the control, has the large term alone."""
    return inquiry.on_terms(np.exp(spikes(width, [{0: 0.0}, *({0: 0.0, **each} for each in seconds)])))


def _ladder(inquiry: Inquiry, width: int, position: int, max_bits: int) -> Trial:
    """Rows with ever smaller second terms. Row k loses its term if the sum has at most k bits."""
    return _pairs(inquiry, width, [{position: _small_logit(bits)} for bits in range(1, max_bits + 1)])


def _visible(trial: Trial, column: int = 0) -> Array:
    """The rows whose small terms must move a sound kernel's result away from the control's."""
    exact, got = trial.exact[:, column], trial.got[0, column]
    change, offset = np.abs(exact - exact[0]), np.abs(got - exact[0])
    # If the control row is itself inexact, only a change of 1.5 ULP is sure to alter the rounded result.
    needed = np.where(offset < change / 16, 0.7, 1.5) * trial.format.ulp(np.abs(exact) + offset)
    return (change > needed) & near(trial.ratio[0, column])


def _lost(trial: Trial) -> Array:
    return _visible(trial) & (trial.got[:, 0] == trial.got[0, 0])


def _position_that_is_lost(inquiry: Inquiry, width: int, bits: int) -> int | None:
    positions = {width - 1, *(2**power for power in range(int(width - 1).bit_length()))}
    if width <= 2 * MAX_LANES + 1:
        # Every lane count up to a limit has a multiple in the upper half of the range up to that limit.
        limit = min(width - 1, MAX_LANES)
        positions |= set(range(limit // 2 + 1, limit + 1))
    ordered = sorted(positions)
    lost = _lost(_pairs(inquiry, width, [{each: _small_logit(bits)} for each in ordered]))[1:]
    return ordered[lost.argmax()] if lost.any() else None


def _small_terms_are_computed(inquiry: Inquiry, bits: int) -> bool:
    """False if many such terms, placed before the large one, vanish too: then exp has flushed them."""
    (width,) = inquiry.nearest_widths(256)
    backgrounds = np.resize([NEGLIGIBLE, _small_logit(bits)], (ROWS, 1))
    trial = inquiry.on_terms(np.exp(spikes(width, [{-1: 0.0}] * ROWS, backgrounds)))
    last = trial.column(-1)
    return width < 8 or not _visible(trial, last)[1] or bool(trial.got[1, last] != trial.got[0, last])


def _delivers_small_results(inquiry: Inquiry, width: int) -> bool:
    """False if the kernel flushes a result of 1 / width, which would look like a sum that overflowed."""
    (short,) = inquiry.nearest_widths(2)
    trial = _pairs(inquiry, short, [{1: -np.log(width)}] * (ROWS - 1))
    return inquiry.op.exp_column != 1 or bool(np.isfinite(trial.ratio[1, 1]))
