"""The one primitive under every loss: a few scores for each row of logits, and their gradient.

With z = softcap * tanh(logits / softcap), p = softmax(z / temperature) and q = (keep * soft + spread) * weight:

    log_prob   log(p[index])
    entropy    -sum(p * log(p))
    cross      sum(q * log(p)), never wanted together with entropy
    logsumexp  of z / temperature

The forward pass also keeps these statistics, with which the gradient needs no sum of its own:

    peak       max(z)
    rest       sum(exp((z - peak) / temperature)), less one maximum's term
    depth      sum(p * (peak - z) / temperature), for entropy
    mass       sum(q), for cross

A row whose index is `ignore_index` has scores and a gradient of 0. Any other index out of range makes the row's
scores and `rest` NaN; to the gradient it only means that the target is not in this row, as on another's shard.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from halfmax.core.scalars import Scalars

SCORES = ("log_prob", "entropy", "cross", "logsumexp")
STATISTICS = ("peak", "rest", "depth", "mass")


class ScoreRequest(NamedTuple):
    axis: int
    wanted: tuple[str, ...]
    """In the order of SCORES."""
    temperature: float
    softcap: float
    """0 for none."""
    ignore_index: int
    keep: float
    spread: float
    dtype: str
    """Of the scores and statistics: float32 or float64."""

    @property
    def statistics(self) -> tuple[str, ...]:
        return ("peak", "rest") + ("depth",) * ("entropy" in self.wanted) + ("mass",) * ("cross" in self.wanted)

    @property
    def results(self) -> tuple[str, ...]:
        return self.wanted + self.statistics

    @property
    def op(self) -> str:
        """The name of the forward kernel."""
        return "scores" + "".join(f"_with_{name}" for name in ("entropy", "cross") if name in self.wanted)

    @property
    def scalars(self) -> Scalars:
        return Scalars(self.temperature, 1.0, 0.0, self.softcap, self.keep, self.spread, self.ignore_index)

    def per_row(self, per_axis: Any) -> tuple[Any, ...]:
        """A shape or strides of the logits, without the class axis."""
        return (*per_axis[: self.axis], *per_axis[self.axis + 1 :])

    def for_gradient(self, statistics: Sequence[Any], upstreams: Sequence[Any]) -> tuple["ScoreRequest", list[Any]]:
        """Without the scores whose upstream gradient is None; and the statistics and upstreams that are left."""
        used = [place for place in range(len(self.wanted)) if upstreams[place] is not None]
        request = ScoreRequest(self.axis, tuple([self.wanted[place] for place in used]), *self[2:])
        return request, [*statistics[: len(request.statistics)], *[upstreams[place] for place in used]] if used else []

    def batched(self) -> "ScoreRequest":
        """The same request, once a new first axis has been added."""
        return ScoreRequest(self.axis + 1, *self[1:])
