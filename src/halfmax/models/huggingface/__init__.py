"""The parts of `accelerate` that know transformers."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from halfmax.models import layers
from halfmax.models.huggingface import attention, generation, loss
from halfmax.models.mixins import Decisions, Mixin


class TransposedLinear(Mixin):
    """For `Conv1D`, the linear layer of GPT-2, whose weight is (inputs, outputs)."""

    def forward(self: Any, x: Tensor) -> Tensor:
        result = layers.try_linear(self, x, self.weight.T, self.bias)
        return Conv1D.forward(self, x) if result is None else result


def replace(root: Any, name: str, module: Any) -> Decisions:
    if isinstance(module, Conv1D):
        yield from layers.replace_linear(module, Conv1D, TransposedLinear)
    elif isinstance(module, PreTrainedModel):
        yield from loss.replace(module)
        yield from generation.replace(module)
    elif attention.uses_interface(module):
        yield "attention", attention.replace(module, _owner(root, name))


def _owner(root: Any, name: str) -> Any:
    """The nearest `PreTrainedModel` above a module, or None."""
    while name:
        name = name.rpartition(".")[0]
        if isinstance(module := root.get_submodule(name), PreTrainedModel):
            return module
    return None
