"""JAX's side of the ops that multiply matrices."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from halfmax.core.arguments import Shape
from halfmax.core.layouts import ceil_div
from halfmax.core.matrices import Matrices, Step, block_size
from halfmax.frontends.jax.meshes import replicated, varying_alike

MAX_SKIPPING_ROWS = 256
"""The largest block when rows are skipped. A compiled loop pads its last block to full size, which wastes work."""


def matmul(a: Any, b: Any, dtype: Any = None) -> Any:
    dtype = dtype or a.dtype
    if a.dtype != b.dtype or a.dtype.itemsize > jnp.dtype(dtype).itemsize:
        a, b = a.astype(dtype), b.astype(dtype)
    return jnp.matmul(a, b, precision="highest", preferred_element_type=dtype)


def _zeros(shape: Shape, like: Any) -> Any:
    return jnp.zeros_like(like, shape=shape)


def _map_rows(
    step: Step, arrays: Sequence[Any], axis: int, most: int, is_wanted: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`core.matrices.map_rows` as one compiled loop. It can be differentiated unless it skips rows."""
    row_shape = arrays[0].shape[axis:-1]
    count = math.prod(row_shape)
    arrays = [replicated(each).reshape(*each.shape[:axis], count, each.shape[-1]) for each in arrays]
    size = block_size(count, most if is_wanted is None else min(most, MAX_SKIPPING_ROWS))
    blocks = ceil_div(count, size)
    if blocks <= 1:
        results, totals = step(arrays, {})
    else:
        places = jnp.arange(blocks * size)  # Those from `count` on are read as zeros, and not written.
        if is_wanted is not None:
            (places,) = jnp.nonzero(replicated(is_wanted).reshape(-1), size=blocks * size, fill_value=count)
            blocks = (is_wanted.sum() + size - 1) // size

        def one_block(number: Any, state: Any) -> Any:
            picked = jax.lax.dynamic_slice_in_dim(places, number * size, size)
            values, totals = step([jnp.take(each, picked, axis, fill_value=0) for each in arrays], state[1])
            totals = dict(zip(totals, varying_alike([*totals.values(), arrays[0]]), strict=False))
            return {name: state[0][name].at[..., picked, :].set(values[name], mode="drop") for name in values}, totals

        values, totals = jax.eval_shape(lambda: step([each[..., :size, :] for each in arrays], {}))
        results = {
            name: each.update(shape=(*each.shape[:axis], count, each.shape[-1])) for name, each in values.items()
        }
        zeros = jax.tree.map(lambda each: jnp.zeros_like(arrays[0], each.dtype, each.shape), (results, totals))
        results, totals = jax.lax.fori_loop(0, blocks, one_block, zeros)
    return {
        name: each.reshape(*each.shape[:axis], *row_shape, each.shape[-1]) for name, each in results.items()
    }, totals


MATRICES = Matrices(
    native_linear=lambda x, weight, bias: None,
    zeros=_zeros,
    map_rows=_map_rows,
)
