"""Uniform random numbers and other per-row values, placed beside an array of any library.

Nothing here makes a device wait for the host, and Dynamo must be able to trace it.
"""

import sys
from typing import Any

import numpy as np

from halfmax.core.arguments import Shape, as_integer
from halfmax.core.formats import Array
from halfmax.core.formulas import Framework

Uniform = tuple[Any, Any, Any]
"""A number in [0, 1) for each row, as the sum of three arrays. The last two are None unless float64 is unavailable."""


def on_host(framework: Framework, array: Any) -> Array | None:
    """The array's values, if reading them would neither wait for a device nor disturb a compiler or a transform."""
    if isinstance(array, (np.ndarray, np.generic)):
        return np.asarray(array)
    if framework.xp.__name__ == "torch":
        from halfmax.frontends.torch import private

        return array.numpy() if private.plain_cpu_layouts([array]) else None
    is_traced = isinstance(array, sys.modules["jax"].core.Tracer)
    if is_traced or not array.is_fully_addressable or any([each.platform != "cpu" for each in array.devices()]):
        return None
    return np.asarray(array)


def placed(framework: Framework, values: Array, beside: Any) -> Any:
    """Numbers from the host, in the widest format that the device of `beside` has."""
    xp = framework.xp
    if xp.__name__ != "torch":
        return np.asarray(values, framework.widest(beside))
    return xp.tensor(values, dtype=framework.widest(beside)).to(beside.device, non_blocking=True)


def placed_uniform(framework: Framework, u: Array, beside: Any) -> Uniform:
    """Like `placed`, but with no bit lost on a device without float64."""
    if framework.widest(beside) == framework.xp.float64:
        return placed(framework, u, beside), None, None
    high, rest = np.divmod(u * 2.0**24, 1)
    middle, low = np.divmod(rest * 2.0**24, 1)
    parts = high / 2.0**24, middle / 2.0**48, np.floor(low * 2.0**5) / 2.0**53
    return placed(framework, parts[0], beside), placed(framework, parts[1], beside), placed(framework, parts[2], beside)


def random_uniform(framework: Framework, rng: Any, shape: Shape, beside: Any) -> Uniform:
    """Numbers with 53 random bits, from any kind of `rng` that `sample` accepts."""
    library, torch = framework.xp.__name__, sys.modules.get("torch")
    if library == "torch" and (rng is None or isinstance(rng, framework.xp.Generator)):
        return _from_pytorch(framework, rng, shape, beside)
    if _is_jax_array(rng):
        words = sys.modules["jax"].random.bits(rng, (2, *shape), np.uint32)
        if library == "jax.numpy":
            return _from_words(framework, words)
        return placed_uniform(framework, np.sum(_from_words(None, np.asarray(words)), 0, np.float64), beside)

    seed = as_integer(rng)
    if seed is not None:
        if seed < 0:
            raise ValueError(f"rng is {seed}; a seed must not be negative")
        u = np.random.default_rng(seed).random(shape)
    elif library == "jax.numpy":
        raise TypeError(f"rng is {rng!r}; JAX arrays need a key, such as jax.random.key(0), or uniform=")
    elif rng is None:
        u = np.random.random(shape)  # noqa: NPY002 (`np.random.seed` governs it, as `torch.manual_seed` does tensors.)
    elif isinstance(rng, np.random.Generator | np.random.RandomState):
        u = rng.random(shape)
    elif torch is not None and isinstance(rng, torch.Generator):
        u = torch.rand(shape, dtype=torch.float64, generator=rng, device=rng.device).numpy(force=True)
    else:
        raise TypeError(f"rng is {rng!r}; accepted: None, a seed, a NumPy or PyTorch generator, or a JAX key")
    return placed_uniform(framework, u, beside)


def _from_pytorch(framework: Framework, generator: Any, shape: Shape, beside: Any) -> Uniform:
    torch, device = framework.xp, beside.device if generator is None else generator.device
    options = {"device": device} if generator is None else {"device": device, "generator": generator}
    moves = device != beside.device
    # Inductor computes a float64 `rand` in float32, which would put every class below 2**-24 out of reach.
    if framework.widest(beside) == torch.float64 and not moves and not torch.compiler.is_compiling():
        return torch.rand(shape, dtype=torch.float64, **options), None, None
    words = torch.randint(1 << 32, (2, *shape), **options)
    return _from_words(framework, words.to(beside.device, non_blocking=not beside.is_cpu))


def _from_words(framework: Framework | None, words: Any) -> Uniform:
    """24, 24 and 5 of the bits in two 32-bit words. float32 holds each part exactly."""
    high, low = words[0], words[1]
    parts = [high >> 8, (high & 0xFF) << 16 | low >> 16, (low & 0xFFFF) >> 11]
    if framework is not None:
        parts = [framework.cast(each, framework.xp.float32) for each in parts]
    return parts[0] * 2.0**-24, parts[1] * 2.0**-48, parts[2] * 2.0**-53


def _is_jax_array(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)
