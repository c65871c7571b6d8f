"""Making an existing PyTorch model use halfmax's kernels.

Only this module and `report` may be imported without PyTorch. Those in `huggingface` also need transformers.
"""

import sys
from typing import Any

from halfmax.models.report import Report

__all__ = ["Report", "accelerate"]


def accelerate(model: Any) -> Report:
    """Make a PyTorch model use halfmax's kernels, in place, wherever they are exact and faster.

    It replaces linear layers, softmax modules and attention. In a Hugging Face model it also fuses the causal
    language-model loss with the output layer, and speeds up the sampling and the cache of `generate`. Parameters,
    hooks and `state_dict` stay as they are, and no other model changes. Sampling keeps its distribution, but a given
    seed gives other text.

    Args:
        model: Any `torch.nn.Module`.

    Returns:
        A `Report`. Printed, it says what was replaced, what was left and why. Its `undo()` restores the model.

    >>> import torch
    >>> report = hm.accelerate(torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Softmax(-1)).bfloat16())
    >>> report.replaced
    {'linear': 1, 'softmax': 1}
    >>> report.undo()
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; accepted: a torch.nn.Module")
    from halfmax.models import survey

    return survey.accelerate(model)
