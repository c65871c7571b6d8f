"""Running a kernel on CUDA and ROCm tensors. Nothing here waits for the card."""

import importlib.util
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from halfmax.core.old_ops import Request, result_of_nothing
from halfmax.core.old_scores import ScoreRequest
from halfmax.core.scalars import Scalars

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def is_on_card(tensor: Tensor) -> bool:
    """Whether it lies on a device that the Triton kernels serve."""
    return tensor.is_cuda and _HAS_TRITON


def run_rows(request: Request, first: Tensor, second: Any, mask: Any, out: Tensor, beta: float) -> Tensor:
    """Any tensor that overlaps `out` must coincide with it."""
    if first.numel() == 0:
        return out.fill_(result_of_nothing(request.op))
    tensors = {"first": first, "second": second, "mask": mask, "out": out}
    run(request.op, request.axes, tensors, Scalars(request.temperature, request.alpha, beta))
    return out


def run_scores(
    request: ScoreRequest, inputs: Sequence[Any], per_row: Sequence[Tensor], gradient: Tensor | None
) -> None:
    """Write the request's results to `per_row`; or, from the statistics and upstreams there, the `gradient`."""
    logits, index, soft, weight = inputs
    names = request.results if gradient is None else request.statistics + request.wanted
    along_the_classes = [-1 if axis == request.axis else 1 for axis in range(logits.ndim)]
    tensors = {
        "first": logits,
        "soft": soft,
        "weight": None if weight is None else weight.view(along_the_classes),
        "index": None if index is None else index.unsqueeze(request.axis),
        **{name: each.unsqueeze(request.axis) for name, each in zip(names, per_row, strict=True)},
        "out": gradient,
    }
    run(request.op if gradient is None else "score_gradient", (request.axis,), tensors, request.scalars)


def run(op: str, reduced: tuple[int, ...], tensors: dict[str, Tensor | None], scalars: Scalars) -> None:
    """Queue an op on the current stream of the tensors' device.

    They have one rank, own plain memory and are not empty. The input comes first, and a result last.
    """
    plans, launcher = _back_end()
    given = {name: each for name, each in tensors.items() if each is not None}
    first, arrays = given["first"], []
    for name, each in given.items():
        if each.get_device() != first.get_device():
            raise ValueError(f"the tensors of one call are on {first.device} and {each.device}; they must agree")
        arrays.append(plans.Array(name, _name_of(each.dtype), each.shape, each.stride(), each.data_ptr() % 16 == 0))
    plan = plans.make_plan(op, reduced, tuple(arrays), scalars)
    with torch.cuda.device(first.get_device()):
        scratch = first.new_empty(plan.scratch_size, dtype=getattr(torch, plan.compute)) if plan.scratch_size else None
        launcher.run(plan, tuple(given.values()), scratch)


@cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _back_end() -> Any:
    """Imported late, since Triton takes long to load and CPU tensors do without it."""
    from halfmax.backends.gpu import launch as launcher
    from halfmax.backends.gpu import plan

    return plan, launcher
