"""The probes. Each runs an input that its fault must get wrong, and a control that the fault cannot affect."""

from collections.abc import Callable

from halfmax.verify.checking.inquiry import Inquiry
from halfmax.verify.checking.probes import accumulator, maximum, memory, rounding, row_ends, special, sweep

PROBES: dict[str, Callable[[Inquiry], None]] = {
    "ordinary rows": sweep.ordinary_rows,
    "fresh results": memory.unwritten_rows,
    "separate rows": sweep.mixed_rows,
    "row ends": row_ends.dropped_tail,
    "padding": row_ends.padding_in_sum,
    "earlier calls": memory.history,
    "result format": rounding.result_format,
    "rising maximum": maximum.missed_rescale,
    "large logits": maximum.no_max_shift,
    "lost terms": accumulator.lost_terms,
    "long sums": accumulator.long_sums,
    "rounding": rounding.truncation,
    "exponential": rounding.inexact_exp,
    "masks": special.masked_block,
    "layouts": memory.ignores_strides,
    "hard rows": sweep.unexplained_errors,
    "NaN": special.lost_nan,
    "policies": special.policies,
}
"""In running order: a probe allows for what those before it have found."""

READING_THE_SUM = frozenset(
    {"row ends", "padding", "rising maximum", "large logits", "lost terms", "long sums", "exponential"}
)
"""The probes that infer the kernel's sum from its result, and so need `Op.shows_sum`."""
