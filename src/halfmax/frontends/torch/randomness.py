"""Random numbers for tensors, and moving small arrays to and from the host. Nothing here waits for a device."""

import operator
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfmax.core.arguments import Shape
from halfmax.frontends import numpy
from halfmax.frontends.randomness import Uniform, from_float64, from_words, uniform_on_host
from halfmax.frontends.torch import private
from halfmax.frontends.torch.launch import FRAMEWORK

__all__ = ["FRAMEWORK"]

_SELF = sys.modules[__name__]


def extremes(array: Tensor) -> tuple[float, float] | None:
    if not (private.is_eager() and array.is_cpu and private.is_plain(array)):
        return None
    if array.ndim == 1 and array.dtype is torch.int64 and 0 < array.numel() < 128:  # Quicker than a reduction.
        values = array.tolist()
        return min(values), max(values)
    return numpy.extremes(array.numpy(force=True))


def from_host(values: Any, first: Tensor) -> Tensor:
    values = values.copy() if isinstance(values, np.ndarray) else values  # PyTorch refuses negative strides.
    return torch.as_tensor(values, dtype=FRAMEWORK.widest(first), device="cpu").to(first.device, non_blocking=True)


def random_uniform(rng: Any, shape: Shape, first: Tensor) -> Uniform:
    has_float64, is_compiling = FRAMEWORK.widest(first) is torch.float64, torch.compiler.is_compiling()
    if rng is not None and not isinstance(rng, torch.Generator):
        if is_compiling and has_float64 and type(rng) is int:
            constants = _seeded(operator.index(rng), tuple([operator.index(size) for size in shape]))
            return from_host(constants, first).reshape(shape), None, None
        return from_float64(_SELF, uniform_on_host(rng, shape), first)
    device = first.device
    # Inductor computes a float64 `rand` in float32, which would put every class below 2**-24 out of reach.
    if has_float64 and not is_compiling:
        if rng is None:  # PyTorch parses separate sizes faster than a tuple.
            return torch.rand(*(shape or [()]), dtype=torch.float64, device=device), None, None
        if rng.device == device:
            return torch.rand(shape, dtype=torch.float64, device=device, generator=rng), None, None
    source = {"device": device} if rng is None else {"device": rng.device, "generator": rng}
    words = torch.randint(1 << 32, (2, *shape), **source)
    return from_words(FRAMEWORK, words.to(device, non_blocking=not first.is_cpu))


@private.constant_to_the_compiler
def _seeded(seed: int, shape: Shape) -> tuple[float, ...]:
    return tuple(uniform_on_host(seed, shape).ravel().tolist())
