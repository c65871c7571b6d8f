"""`losses.Scorer` for PyTorch tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfmax.core import loss_arguments
from halfmax.core.old_scores import ScoreRequest
from halfmax.frontends import score_formulas
from halfmax.frontends.losses import Inputs
from halfmax.frontends.requests import format_name
from halfmax.frontends.torch.entry import check_beside, float_tensor
from halfmax.frontends.torch.operator import FRAMEWORK, has_kernels
from halfmax.frontends.torch.score_autograd import differentiable_gradient, differentiable_scores, gradient_by_formula

__all__ = ["FRAMEWORK", "as_floats", "as_index", "gradient", "has_kernels", "run", "scores", "widest"]


def as_floats(values: Any, argument: str, logits: Tensor) -> Tensor:
    tensor = float_tensor(values, argument, logits, False)
    format_name(tensor.dtype, f"the format of {argument}")
    return tensor


def as_index(values: Any, argument: str, logits: Tensor, classes: int, ignore_index: int) -> Tensor:
    """The operator checks the range, since only it has the values under a transform."""
    if not isinstance(values, Tensor):
        return torch.tensor(loss_arguments.index_array(values, argument).copy(), device=logits.device)
    check_beside(values, argument, logits)
    if values.dtype.is_floating_point or values.dtype.is_complex or values.dtype == torch.bool:
        raise loss_arguments.not_indices(argument, values.dtype)
    if values.dtype == torch.uint64:
        signed = values.long()
        return torch.where(signed < 0, loss_arguments.LARGEST_INDEX, signed)
    return values if values.dtype in (torch.int64, torch.int32) else values.long()


def widest(logits: Tensor) -> Any:
    return torch.float64 if logits.is_cpu or logits.is_cuda else torch.float32


def run(function: Callable[..., Any], scorer: Any, settings: Any, *arrays: Any) -> Any:
    return function(scorer, settings, *arrays)


def scores(request: ScoreRequest, inputs: Inputs) -> Sequence[Tensor]:
    if has_kernels(inputs.logits):
        return differentiable_scores(request, inputs)
    return score_formulas.results(FRAMEWORK, request, *inputs)


def gradient(request: ScoreRequest, inputs: Inputs, per_row: Sequence[Tensor], dtype: str) -> Tensor:
    compute = differentiable_gradient if has_kernels(inputs.logits) else gradient_by_formula
    return compute(request, inputs, per_row, dtype)
