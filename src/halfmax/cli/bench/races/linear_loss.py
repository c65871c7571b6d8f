"""`linear_cross_entropy` with both gradients, in bfloat16, against PyTorch in float32 and against its bare products."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import halfmax as hm
from halfmax.cli.bench.races import Race
from halfmax.verify.arrays import as_numpy

SHAPES = [(1024, 576, 49152), (512, 768, 50257), (256, 896, 151936), (2048, 256, 32000)]
"""Rows, the hidden size and classes."""
CHUNK_ROWS = 256


def races(seed: int, quick: bool) -> Iterator[Race]:
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    for shape in [(64, 128, 4096)] if quick else SHAPES:
        rows, size, classes = (round(each * rng.uniform(0.75, 1.15)) if seed else each for each in shape)
        hidden = torch.randn(rows, size, generator=generator).bfloat16()
        weight = (2 * torch.randn(classes, size, generator=generator) / size**0.5).bfloat16()
        target = torch.randint(classes, (rows,), generator=generator)
        wide = hidden.float(), weight.float()
        ours = partial(_with_gradients, hm.linear_cross_entropy, hidden, weight, target)
        case, is_right = f"{rows} x {size} x {classes}", partial(_is_right, ours, hidden, weight, target)
        peers: dict[str, Any] = {
            "eager": partial(_with_gradients, _eager, *wide, target),
            "chunked": partial(_chunked, *wide, target),
        }
        yield Race("against PyTorch in float32", case, ours, peers, is_right)
        results = [torch.empty(each) for each in ((rows, classes), (rows, size), (classes, size))]
        yield Race("against the limit", case, ours, {"three products": partial(_products, *wide, *results)}, is_right)


def _with_gradients(loss: Callable[..., Tensor], hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    inputs = [each.detach().requires_grad_() for each in (hidden, weight)]
    return torch.autograd.grad(loss(*inputs, target), inputs)


def _eager(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight), target)


def _chunked(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    """The usual way to save memory: a backward pass for each chunk of rows."""
    hidden, weight = (each.detach().requires_grad_() for each in (hidden, weight))
    for rows, labels in zip(hidden.split(CHUNK_ROWS), target.split(CHUNK_ROWS), strict=True):
        (_eager(rows, weight, labels) * (len(rows) / len(hidden))).backward()
    return hidden.grad, weight.grad


def _products(hidden: Tensor, weight: Tensor, logits: Tensor, dhidden: Tensor, dweight: Tensor) -> None:
    """float32 BLAS, into memory that is already there."""
    torch.mm(hidden, weight.T, out=logits)
    torch.mm(logits, weight, out=dhidden)
    torch.mm(logits.T, hidden, out=dweight)


def _is_right(gradients: Callable[[], Any], hidden: Tensor, weight: Tensor, target: Tensor) -> bool:
    """Judges the last rows of the gradient by `hidden`, which need no other rows."""
    got, *inputs = (as_numpy(each, "an operand") for each in (gradients()[0][-2:], hidden[-2:], weight, target[-2:]))
    options = {"grad_scale": 1 / len(hidden), "reduction": "sum", "compute": "float64"}
    return not hm.reference.violations(got, "linear_cross_entropy_grad", *inputs, "hidden", **options).any()
