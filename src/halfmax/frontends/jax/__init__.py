"""The front end for JAX arrays."""

from halfmax.frontends.jax.entry import apply, as_floats, as_index, as_mask, number
from halfmax.frontends.jax.lowering import FRAMEWORK

__all__ = ["FRAMEWORK", "apply", "as_floats", "as_index", "as_mask", "number"]
