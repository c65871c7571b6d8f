"""The front end for JAX arrays."""

from halfmax.frontends.jax.entry import apply, as_floats, as_index, as_mask, number
from halfmax.frontends.jax.lowering import FRAMEWORK
from halfmax.frontends.jax.randomness import extremes, from_host, random_uniform

__all__ = [
    "FRAMEWORK",
    "apply",
    "as_floats",
    "as_index",
    "as_mask",
    "extremes",
    "from_host",
    "number",
    "random_uniform",
]
