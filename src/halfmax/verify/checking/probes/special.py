"""Infinities and NaN: the faults masked-block and lost-nan, and the choices that are only policy."""

import numpy as np

from halfmax.core.formats import FLOAT16, Array
from halfmax.verify.checking.inquiry import NEGLIGIBLE, ROWS, Inquiry, spikes
from halfmax.verify.checking.subject import Refused
from halfmax.verify.checking.trial import Trial, first, working_format

WIDTHS = (2, 3, 8, 17, 64, 129, 513, 1024, 4097, 2**20)


def masked_block(inquiry: Inquiry) -> None:
    """With one unmasked element, every other block and lane is wholly masked, whatever its size."""
    for width in inquiry.nearest_widths(*WIDTHS):
        logits = spikes(width, [{-1: 0.0}, {0: 0.0}, {width // 2: 0.0}, {0: 0.0, -1: 0.0}, {}, {}], -np.inf)
        logits[4, width // 2 :] = logits[5, : width // 2] = 0
        trial = inquiry.on_logits(logits)
        poisoned = np.isnan(trial.got)
        if poisoned.any():
            poisoned &= np.isfinite(inquiry.on_logits(np.maximum(logits, NEGLIGIBLE)).got)
        if poisoned.any():
            evidence = f"a partly masked row of {width} gives NaN with -inf, but not with {NEGLIGIBLE:g}"
            inquiry.report("masked-block", evidence, trial, *first(poisoned))
            return


def lost_nan(inquiry: Inquiry) -> None:
    for width in inquiry.nearest_widths(*WIDTHS):
        for argument, name in enumerate(inquiry.op.arguments[: -1 if inquiry.op.has_target else None]):
            inputs = [np.array(each) for each in inquiry.inputs_for(inquiry.rng.normal(size=(ROWS, width)))]
            if inquiry.op.takes_logits:
                # If the maximum ignores NaN, as fmax does, these rows look fully masked and the NaN is lost.
                inputs[argument][ROWS // 2 :] = -np.inf
            positions = np.resize([0, width // 2, width - 1], ROWS)
            inputs[argument][np.arange(ROWS), positions] = np.copysign(np.nan, np.resize([1, -1], ROWS))
            try:
                trial = inquiry.subject.run(tuple(inputs))
            except Refused:
                inquiry.notes.append("raises on NaN")
                return
            if (lost := np.isnan(trial.exact) & ~np.isnan(trial.got)).any():
                row, column = first(lost)
                evidence = f"with NaN at element {positions[row]} of {name}, a result is {trial.got[row, column]:g}"
                inquiry.report("lost-nan", evidence, trial, row, column)
                return


def policies(inquiry: Inquiry) -> None:
    """Note where the kernel differs from halfmax in ways on which libraries disagree."""
    if not inquiry.op.takes_logits:
        return
    for width in inquiry.nearest_widths(4):
        for name, logits in (
            ("a fully masked row", spikes(width, [{}] * ROWS, -np.inf)),
            ("a row with +inf", spikes(width, [{0: np.inf}] * ROWS, 0.0)),
        ):
            try:
                trial = inquiry.on_logits(logits)
            except Refused:
                inquiry.notes.append(f"raises on {name}")
                continue
            if trial.wrong[0].any():
                inquiry.notes.append(f"{name} gives {_values(trial.got[0])}, not {_values(trial.exact[0])}")
        _note_tiny_results(inquiry, width)


def _note_tiny_results(inquiry: Inquiry, width: int) -> None:
    working = working_format(inquiry.subject.dtype)
    if inquiry.subject.dtype == FLOAT16:
        return  # The results tested below underflow in float16 anyway.
    below_last_bit = -(working.precision + 8) * np.log(2)
    subnormal = (working.min_exponent - 3) * np.log(2)
    backgrounds = np.resize([below_last_bit - np.log(width), subnormal], (ROWS, 1))
    trial = inquiry.on_logits(spikes(width, [{0: 0.0}] * ROWS, backgrounds))
    if _vanished(trial)[0, 0]:
        inquiry.notes.append(f"a clear winner's result of {trial.exact[0, 0]:.2g} comes out as 0")
    elif _vanished(trial)[1].any():
        inquiry.notes.append(f"flushes {working.name} subnormals to 0")


def _vanished(trial: Trial) -> Array:
    return (trial.got == 0) & (np.abs(trial.exact) > trial.ulp)


def _values(row: Array) -> str:
    return " and ".join(f"{each:g}" for each in np.unique(row)[:3])
