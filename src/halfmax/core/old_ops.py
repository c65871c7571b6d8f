"""The ops as data, and their derivative rules, for every front end and back end."""

import math
from typing import NamedTuple

WEIGHTED = frozenset({"weighted_logsumexp", "weighted_log_magnitude", "weighted_sign"})
"""Of sum(b * exp(x)): the logarithm, that of its magnitude, and its sign."""

REDUCTIONS = WEIGHTED | {"logsumexp", "logsumexp_tangent"}
"""The ops with one result a row."""

TANGENTS = {"softmax": "softmax_backward", "log_softmax": "log_softmax_tangent", "logsumexp": "logsumexp_tangent"}
"""The op that maps (the saved array, a change in the logits) to the change in the result, at temperature 1.

Softmax saves its result. The others save their input: the exp of a rounded log-probability can be 6% off.
"""

TRANSPOSES = {
    "softmax_backward": "softmax_backward",
    "log_softmax_tangent": "log_softmax_gradient",
    "log_softmax_gradient": "log_softmax_tangent",
    "logsumexp_tangent": "logsumexp_gradient",
    "logsumexp_gradient": "logsumexp_tangent",
}
"""These ops are linear in their second input. A tangent's transpose maps an upstream gradient to the logits'."""

PER_ROW_SECOND = frozenset({"logsumexp_gradient"})
"""The ops whose second input has one value a row."""

FINISHED_FROM_TERMS = frozenset({"softmax", "log_softmax_gradient", "logsumexp_gradient"})
"""The ops whose results need the terms of their sum again."""

WITHOUT_KERNEL = frozenset({"log_softmax_tangent", "logsumexp_tangent"})


class Request(NamedTuple):
    """An op with its checked options. Its arrays all have one rank, and reductions keep that rank."""

    op: str
    axes: tuple[int, ...]
    temperature: float
    alpha: float
    dtype: str
    """The result's."""

    def result_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        collapsed = self.axes if self.op in REDUCTIONS else ()
        return tuple([1 if axis in collapsed else size for axis, size in enumerate(shape)])

    def tangent(self) -> "Request":
        op = TANGENTS[self.op]
        temperature = 1.0 if op == "softmax_backward" else self.temperature
        return Request(op, self.axes, temperature, 1 / self.temperature, self.dtype)

    def transpose(self, dtype: str) -> "Request":
        return Request(TRANSPOSES[self.op], self.axes, self.temperature, self.alpha, dtype)


def second_name(op: str) -> str:
    return "b" if op in WEIGHTED else "dy"


def result_of_nothing(op: str) -> float:
    """What a reduction gives for an empty row."""
    return 0.0 if op == "weighted_sign" else -math.inf
