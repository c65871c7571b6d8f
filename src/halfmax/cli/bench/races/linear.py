"""`linear` against PyTorch's 16-bit and float32 products, alone and with both gradients."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import halfmax as hm
from halfmax.backends.cpu.targets import formats_with_matrix_instructions
from halfmax.cli.bench.races import Race
from halfmax.verify.arrays import as_numpy

WEIGHTS = [(576, 576), (1536, 576), (768, 3072), (4096, 4096), (50257, 768)]
ROWS = [1, 4, 8, 32, 128, 1024]
MAX_PRODUCTS = 2e10
MAX_EMULATED_PRODUCTS = 2e9
"""Without matrix instructions, PyTorch's 16-bit product takes seconds beyond this size, and never wins."""


def races(seed: int, quick: bool) -> Iterator[Race]:
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)

    def varied(size: int) -> int:
        return max(1, round(size * rng.uniform(0.7, 1.3))) if seed else size

    for outputs, inputs in [map(varied, each) for each in (WEIGHTS[:1] if quick else WEIGHTS)]:
        wide_weight = torch.randn(outputs, inputs, generator=generator) / inputs**0.5
        weights = {name: wide_weight.to(getattr(torch, name)) for name in ("bfloat16", "float16", "float32")}
        for place, rows in enumerate(map(varied, ROWS[::2] if quick else ROWS)):
            products = rows * outputs * inputs
            if products > MAX_PRODUCTS:
                continue
            wide_x, dy = (torch.randn(rows, size, generator=generator) for size in (inputs, outputs))
            case = f"{rows} x {inputs} x {outputs}"
            for name, weight in weights.items():
                x = wide_x.to(weight.dtype)
                peers: dict[str, Any] = {"float32": partial(functional.linear, wide_x, wide_weight)}
                if name != "float32" and (
                    products < MAX_EMULATED_PRODUCTS or name in formats_with_matrix_instructions()
                ):
                    peers["16-bit"] = partial(functional.linear, x, weight)
                if name != "float32" or place % 2 == 0:
                    group, ours = "float32" if name == "float32" else "16-bit", partial(hm.linear, x, weight)
                    yield Race(group, f"{name} {case}", ours, peers, partial(_is_right, ours, x, weight))
            if products < MAX_PRODUCTS / 4:
                narrow = [each.bfloat16() for each in (dy, wide_x, wide_weight)]
                ours = partial(_with_gradients, hm.linear, *narrow)
                peer = partial(_with_gradients, functional.linear, dy, wide_x, wide_weight)
                is_right = partial(_are_gradients_right, ours, *narrow)
                yield Race("with both gradients", f"bfloat16 {case}", ours, {"float32": peer}, is_right)


def _with_gradients(linear: Callable[..., Tensor], dy: Tensor, x: Tensor, weight: Tensor) -> Any:
    inputs = [each.detach().requires_grad_() for each in (x, weight)]
    return torch.autograd.grad(linear(*inputs), inputs, dy)


def _is_right(product: Callable[[], Tensor], x: Tensor, weight: Tensor) -> bool:
    """Judges the result's last corner."""
    got, *factors = (as_numpy(each, "an operand") for each in (product()[-8:, -64:], x[-8:], weight[-64:]))
    return not hm.reference.violations(got, "linear", *factors, compute="float64").any()


def _are_gradients_right(gradients: Callable[[], Any], dy: Tensor, x: Tensor, weight: Tensor) -> bool:
    dx, dweight = gradients()
    return _is_right(lambda: dx, dy, weight.T) and _is_right(lambda: dweight, dy.T, x.T)
