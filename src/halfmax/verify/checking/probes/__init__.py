"""The probes. Each runs an input that its fault must get wrong, and a control that the fault cannot affect."""

from collections.abc import Callable

from halfmax.verify.checking.inquiry import Inquiry
from halfmax.verify.checking.probes import (
    accumulator,
    exponential,
    maximum,
    padding,
    special,
    stale,
    store,
    strides,
    sweep,
    tail,
)

PROBES: dict[str, Callable[[Inquiry], None]] = {
    "ordinary rows": sweep.ordinary_rows,
    "fresh results": stale.unwritten_rows,
    "separate rows": sweep.mixed_rows,
    "row ends": tail.dropped_tail,
    "padding": padding.padding_in_sum,
    "earlier calls": stale.history,
    "result format": store.result_format,
    "rising maximum": maximum.missed_rescale,
    "large logits": maximum.no_max_shift,
    "lost terms": accumulator.lost_terms,
    "long sums": accumulator.long_sums,
    "rounding": store.truncation,
    "exponential": exponential.inexact_exp,
    "masks": special.masked_block,
    "layouts": strides.ignores_strides,
    "hard rows": sweep.unexplained_errors,
    "NaN": special.lost_nan,
    "policies": special.policies,
}
"""In running order: a probe allows for what those before it have found."""

READING_THE_SUM = frozenset(
    {"row ends", "padding", "rising maximum", "large logits", "lost terms", "long sums", "exponential"}
)
