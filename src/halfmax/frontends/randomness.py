"""Uniform random numbers with 53 bits, from any library's generator, for an array of any library."""

import sys
from typing import Any, TypeAlias

import numpy as np

from halfmax.core.arguments import Shape, as_integer
from halfmax.core.formats import Array
from halfmax.core.formulas import Framework

Uniform: TypeAlias = tuple[Any, Any, Any]
"""Numbers in [0, 1) as the sum of three arrays. The last two are None, or else the three are float32."""


def uniform_on_host(rng: Any, shape: Shape) -> Array:
    if rng is None:  # `np.random.seed` governs arrays, as `torch.manual_seed` does tensors.
        return np.random.random(shape)  # noqa: NPY002
    if isinstance(rng, np.random.Generator | np.random.RandomState):
        return rng.random(shape)
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and isinstance(rng, torch.Generator):
        return torch.rand(shape, dtype=torch.float64, generator=rng, device=rng.device).numpy(force=True)
    if jax is not None and isinstance(rng, jax.Array):
        high, low = np.asarray(jax.random.bits(rng, (2, *shape), np.uint32), np.uint64)
        return np.asarray((high << 21 | low >> 11) / 2.0**53)
    seed = as_integer(rng)
    if seed is None or seed < 0:
        raise (TypeError if seed is None else ValueError)(
            f"rng is {rng!r}; accepted: None, a seed of at least 0, a NumPy or PyTorch generator, or a JAX key"
        )
    return np.random.default_rng(seed).random(shape)


def from_float64(frontend: Any, u: Array, first: Any) -> Uniform:
    """Float64 numbers on the device of `first`, with their 53 bits even if it has no float64."""
    if frontend.FRAMEWORK.widest(first) == frontend.FRAMEWORK.xp.float64:
        return frontend.from_host(u, first), None, None
    high, rest = np.divmod(u * 2.0**24, 1)
    middle, rest = np.divmod(rest * 2.0**24, 1)
    parts = high / 2.0**24, middle / 2.0**48, np.floor(rest * 2.0**5) / 2.0**53
    high, middle, low = [frontend.from_host(np.asarray(each), first) for each in parts]
    return high, middle, low


def from_words(framework: Framework, words: Any) -> Uniform:
    """From two 32-bit words for each number, along the first axis. The parts take 24, 24 and 5 of their bits."""
    parts = words[0] >> 8, (words[0] & 0xFF) << 16 | words[1] >> 16, (words[1] & 0xFFFF) >> 11
    high, middle, low = [framework.cast(each, framework.xp.float32) for each in parts]
    return high * 2.0**-24, middle * 2.0**-48, low * 2.0**-53
