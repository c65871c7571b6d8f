"""Random numbers for JAX arrays, and moving small arrays to and from the host."""

import sys
from functools import partial
from typing import Any

import jax
import numpy as np

from halfmax.core.arguments import Shape, as_integer
from halfmax.core.formats import Array
from halfmax.frontends import numpy
from halfmax.frontends.jax.lowering import FRAMEWORK
from halfmax.frontends.randomness import Uniform, from_float64, from_words, uniform_on_host

__all__ = ["FRAMEWORK"]


def extremes(array: Any) -> tuple[float, float] | None:
    if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
        return None
    return numpy.extremes(np.asarray(array)) if all(each.platform == "cpu" for each in array.devices()) else None


def from_host(values: Array, first: Any) -> Array:
    return np.asarray(values, FRAMEWORK.widest(first))


def random_uniform(rng: Any, shape: Shape, first: Any) -> Uniform:
    """A generator is refused, since `jit` would run it once and repeat that draw for ever."""
    if isinstance(rng, jax.Array):
        return _from_key(rng, shape)
    if as_integer(rng) is None:
        raise TypeError(f"rng is {rng!r}; accepted for JAX arrays: a key, such as jax.random.key(0), or a seed")
    return from_float64(sys.modules[__name__], uniform_on_host(rng, shape), first)


@partial(jax.jit, static_argnums=1, inline=True)
def _from_key(key: Any, shape: Shape) -> Uniform:
    return from_words(FRAMEWORK, jax.random.bits(key, (2, *shape), np.uint32))
