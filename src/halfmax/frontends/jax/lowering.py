"""What a call compiles to: on the CPU a kernel, through XLA's foreign function interface, and elsewhere the formula.

The scalars are an operand, not part of the program, so that a new temperature compiles nothing.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from halfmax.backends.cpu.plan import pack_scalars
from halfmax.backends.cpu.runtime import xla
from halfmax.core import formulas
from halfmax.core.declaration import Request
from halfmax.core.formats import FLOAT32, Array
from halfmax.core.layouts import dense_strides
from halfmax.core.scalars import DEFAULT_SCALARS, Scalars
from halfmax.frontends.jax.matrices import MATRICES, matmul
from halfmax.frontends.jax.meshes import replicated
from halfmax.frontends.layouts import plan_for_cpu

FFI_TARGET = "halfmax_rows"


def _scatter(array: Any, index: Any, values: Any, axis: int) -> Any:
    """Scatter-add, written as the VJP of a gather, since `put_along_axis` refuses explicitly sharded arrays."""
    return array + jax.vjp(lambda each: jnp.take_along_axis(each, index, axis), array)[1](values)[0]


FRAMEWORK = formulas.Framework(
    xp=jnp,
    cast=lambda values, dtype: jnp.asarray(values, jax.dtypes.canonicalize_dtype(dtype)),
    sum=lambda values, axes: values.sum(axes, keepdims=True),
    max=lambda values, axes: values.max(axes, keepdims=True),
    take_along_axis=jnp.take_along_axis,
    scatter=_scatter,
    arange=lambda count, _: jnp.arange(count),
    widest=lambda _: jnp.float64 if jax.config.jax_enable_x64 else jnp.float32,
    stop_gradient=jax.lax.stop_gradient,
    vjp=jax.vjp,
    matrices=MATRICES,
    matmul=matmul,
    scan=jax.lax.scan,
)


@lru_cache(maxsize=256)
def scalars_operand(scalars: Scalars) -> Array:
    """The kernels' packed scalars, and then for the formulas each scalar as a float64 and as a 32-bit number."""
    singles = np.clip(scalars, -FLOAT32.largest, FLOAT32.largest).astype(np.float32)
    singles.view(np.int32)[Scalars._fields.index("ignore_index")] = scalars.ignore_index
    return np.frombuffer(pack_scalars(scalars) + np.array(scalars, np.float64).tobytes() + singles.tobytes(), np.uint32)


def by_formula(request: Request, operand: Any, inputs: Sequence[Any]) -> list[Any]:
    return formulas.evaluate(FRAMEWORK, request, _traced_scalars(request, operand), inputs)


def by_kernel(request: Request, operand: Any, inputs: Sequence[Any], out: Any = None) -> list[Any]:
    if callable(request.op.kernel):
        if request.op.result_shapes is not None:  # It may merge sharded axes, and its kernels take whole arrays anyway.
            inputs = [None if each is None else replicated(each) for each in inputs]
        scalars = _traced_scalars(request, operand)
        return formulas.evaluate(
            FRAMEWORK, request, scalars, inputs, lambda inner, _, *arrays: by_kernel(inner, operand, *arrays)
        )
    plan, results = plan_for_cpu(
        request, [None if each is None else _c_layout(each) for each in inputs], None, jnp.result_type(int)
    )
    if plan is None:
        return by_formula(request, operand, inputs)
    given = [each for each in inputs if each is not None]
    aliases = {place: 0 for place, each in enumerate(given, 2) if each is out}
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results]
    call = jax.ffi.ffi_call(FFI_TARGET, types, input_output_aliases=aliases)
    packed = scalars_operand(DEFAULT_SCALARS) if operand is None else operand
    return call(np.frombuffer(xla.portable_plan(plan), np.uint32), packed, *given)


def _traced_scalars(request: Request, operand: Any) -> Scalars:
    """Read back from the operand those that the request uses."""
    count, values = len(Scalars._fields), {}
    for name in request.scalars_used:
        place = Scalars._fields.index(name)
        if name != "ignore_index" and jax.config.jax_enable_x64:
            values[name] = jax.lax.bitcast_convert_type(operand[-3 * count :][2 * place : 2 * place + 2], jnp.float64)
        else:
            values[name] = jax.lax.bitcast_convert_type(
                operand[place - count], jnp.int32 if name == "ignore_index" else jnp.float32
            )
    return Scalars(**values)


def _c_layout(array: Any) -> tuple[Any, ...]:
    return array.shape, dense_strides(array.shape, range(array.ndim - 1, -1, -1), array.dtype.itemsize), array.dtype


jax.ffi.register_ffi_target(FFI_TARGET, jax.ffi.pycapsule(xla.handler_address()), platform="cpu")
