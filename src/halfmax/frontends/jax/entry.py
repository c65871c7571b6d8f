"""A public call on JAX arrays: converting and checking its arguments."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from halfmax.core import arguments, loss_arguments
from halfmax.core.declaration import Op
from halfmax.core.scalars import Scalars
from halfmax.frontends.jax.lowering import FRAMEWORK, scalars_operand
from halfmax.frontends.jax.primitive import jitted
from halfmax.frontends.requests import as_arrays, cached_request, plain_axis

__all__ = ["FRAMEWORK"]


def apply(
    op: Op,
    inputs: tuple[Any, ...],
    axis: Any,
    scalars: Scalars,
    results: tuple[str, ...],
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    options: tuple[int, ...] = (),
) -> Sequence[Any]:
    if out is not None:
        raise TypeError("out cannot be used with JAX arrays, which are immutable; use the returned array")
    arrays, dtype = as_arrays(sys.modules[__name__], op, inputs, dtype, None)
    described = tuple([None if each is None else (each.shape, each.dtype) for each in arrays])
    axis = None if axis is None else plain_axis(axis)
    dtype = None if dtype is None else arguments.format_name(dtype, "dtype")
    request = cached_request(op, described, axis, scalars, results, dtype, None, keepdims, options)
    _require_available(request.dtype, "dtype is float64")
    return jitted(request, scalars_operand(scalars) if request.scalars_used else None, arrays)


def as_floats(values: Any, argument: str, first: Any) -> Any:
    if not isinstance(values, jax.Array):
        return jnp.asarray(arguments.real_array(values, argument))
    if values.dtype.kind == "c":
        raise arguments.not_real(argument, values.dtype)
    return values.astype(float) if values.dtype.kind in "biu" else values


def as_mask(values: Any, first: Any) -> Any:
    if not isinstance(values, jax.Array):
        return arguments.boolean_array(values)
    if values.dtype != bool:
        raise arguments.not_boolean(values.dtype)
    return values


def as_index(values: Any, argument: str, logits: Any, axis: int, ignore_index: int) -> Any:
    if not isinstance(values, jax.Array):
        values = loss_arguments.index_array(values, argument)
    elif values.dtype.kind not in "iu":
        raise loss_arguments.not_indices(argument, values.dtype)
    loss_arguments.check_index_shape(argument, values.shape, logits.shape, axis)
    if not isinstance(values, jax.Array) or _is_on_the_host(values):
        try:
            loss_arguments.check_index_range(
                loss_arguments.index_array(values, argument), logits.shape[axis], ignore_index
            )
        except IndexError:
            # Under jit a stray index gives NaN, whether it is an argument or a constant.
            if not isinstance(jnp.zeros(()) + 1, jax.core.Tracer):
                raise
    if isinstance(values, jax.Array) and values.dtype.kind == "i":
        return values if values.dtype.itemsize >= 4 else values.astype(int)
    # JAX's int may be narrower than these. An index that does not fit must stay out of range, not wrap round.
    index, stray = values.astype(jnp.result_type(int)), -2 if ignore_index == -1 else -1
    fits = (index.astype(values.dtype) == values) & ((index < 0) == (values < 0))
    return jnp.where(fits, index, stray)


def number(value: float, dtype: Any, first: Any) -> Any:
    _require_available(np.dtype(dtype).name, f"the number {value!r} needs float64")
    return np.array(value, dtype)


def _require_available(dtype: str, reason: str) -> None:
    if dtype == "float64" and not jax.config.jax_enable_x64:
        raise TypeError(f"{reason}, which JAX provides only with jax_enable_x64 set")


def _is_on_the_host(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and all(each.platform == "cpu" for each in array.devices())
