"""Stand-ins for the modules of `torch.nn`. Each is a subclass of its namesake, with the same arguments and state."""

from typing import TYPE_CHECKING, Any

from halfmax.core.extras import import_extra
from halfmax.frontends.symbolic import traceable
from halfmax.ops.cross_entropy import cross_entropy
from halfmax.ops.softmax import log_softmax, softmax

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")

__all__ = ["CrossEntropyLoss", "LogSoftmax", "Softmax"]


class Softmax(torch.nn.Softmax):
    """`torch.nn.Softmax` on `halfmax.softmax`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return softmax(input, _softmax_axis(input.dim()) if self.dim is None else self.dim)


class LogSoftmax(torch.nn.LogSoftmax):
    """`torch.nn.LogSoftmax` on `halfmax.log_softmax`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return log_softmax(input, _softmax_axis(input.dim()) if self.dim is None else self.dim)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `halfmax.cross_entropy`. The loss of 16-bit logits is float32."""

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        options = {name: getattr(self, name) for name in ("weight", "ignore_index", "reduction", "label_smoothing")}
        return _cross_entropy(input, target, **options)


@traceable
def _softmax_axis(ndim: int) -> int:
    """PyTorch's choice when `dim` is None."""
    return 0 if ndim in (0, 1, 3) else 1


@traceable
def _cross_entropy(logits: Any, target: Any, **options: Any) -> Any:
    """The classes lie on the second axis, or on the only one. PyTorch lets a single row's index have shape (1,)."""
    if logits.ndim > 1:
        return cross_entropy(logits, target, 1, **options)
    return cross_entropy(logits, target if target.is_floating_point() else target.squeeze(), 0, **options)
