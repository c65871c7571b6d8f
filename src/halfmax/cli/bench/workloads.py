"""What is timed: shapes, and the data that fills them."""

import math
from dataclasses import dataclass, field

import numpy as np

from halfmax.core.arguments import Shape, reduced_axes
from halfmax.core.formats import Array

DATA = ("normal", "causal", "shifted")
"""Normal with deviation 3; the same under a causal -inf mask; the same minus 100."""


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    axes: tuple[int, ...]
    """Adjacent, so that every peer can treat them as one."""
    data: str = "normal"
    logits: Array | None = field(default=None, compare=False)
    """The user's own, in place of generated data."""

    @property
    def merged_shape(self) -> Shape:
        """The shape with the reduced axes as one, at `axes[0]`."""
        first, end = self.axes[0], self.axes[-1] + 1
        return (*self.shape[:first], math.prod(self.shape[first:end]), *self.shape[end:])

    def make_logits(self, seed: int) -> Array:
        if self.logits is not None:
            return self.logits.reshape(self.merged_shape)
        logits = np.random.default_rng(seed).standard_normal(self.merged_shape, np.float32)
        logits *= 3
        if self.data == "shifted":
            logits -= 100
        if self.data == "causal":
            rows = np.moveaxis(logits, self.axes[0], -1)
            count, length = rows[..., 0].size, rows.shape[-1]
            # Like attention's mask: each row sees more than the one before, starting over when it sees all.
            period = min(count, length)
            visible = (np.arange(count) % period + 1) * length // period
            rows[np.arange(length) >= visible.reshape(*rows.shape[:-1], 1)] = -np.inf
        return logits


GRID = (
    Workload("miopen", (128, 1500), (1,)),
    Workload("classifier", (65536, 10), (1,)),
    Workload("short-attention", (1536, 128), (1,)),
    Workload("attention", (12288, 1024), (1,)),
    Workload("token", (1, 128256), (1,)),
    Workload("vocabulary", (256, 128256), (1,)),
    Workload("segmentation", (8, 21, 128, 128), (1,)),
    Workload("channels", (16, 32, 150, 150), (1,)),
    Workload("leading", (4096, 512), (0,)),
    Workload("instance", (128, 32, 150, 150), (1, 2, 3)),
)
CALL_COST = Workload("call", (1, 1000), (1,))
"""Measures the fixed cost of a call, so it is left out of the geometric means."""


def fresh_workloads(count: int, seed: int) -> list[Workload]:
    """Shapes that nobody tuned for: 1e5 to 2e7 elements in rows of 2 to 1e6, a third of them on inner axes."""
    rng = np.random.default_rng(seed)

    def between(low: float, high: float) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    workloads = []
    for number in range(count):
        elements, is_inner = between(1e5, 2e7), number % 3 == 2
        length = between(2, 1e4 if is_inner else min(1e6, elements))
        inner = between(2, elements / length) if is_inner else 1
        shape = (max(1, elements // (length * inner)), length, inner)
        workloads.append(Workload(f"fresh-{number + 1}", shape if is_inner else shape[:2], (1,)))
    return workloads


def own_workload(name: str, logits: Array, axis: int) -> Workload:
    if logits.size == 0 or logits.ndim == 0:
        raise ValueError(f"{name} has shape {logits.shape}; there must be rows of logits to time")
    return Workload(name, logits.shape, reduced_axes(axis, logits.ndim), "own", logits)
