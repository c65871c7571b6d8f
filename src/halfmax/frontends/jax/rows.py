"""The softmax family on JAX arrays, as one primitive."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from halfmax.backends.cpu.calls import c_strides, prepare
from halfmax.backends.cpu.job import OUT
from halfmax.backends.cpu.runtime import xla
from halfmax.backends.cpu.runtime.interface import SLOTS_AT
from halfmax.core import arguments
from halfmax.core.old_ops import TANGENTS, WEIGHTED, WITHOUT_KERNEL, Request, second_name
from halfmax.frontends import formulas
from halfmax.frontends.requests import as_asked, batched, checked_request, with_rank

FFI_TARGET = "halfmax_rows"

FRAMEWORK = formulas.Framework(
    xp=jnp,
    cast=lambda values, dtype: values.astype(dtype),
    sum=lambda values, axes: values.sum(axes, keepdims=True),
    peak=lambda values, axes: jax.lax.stop_gradient(values).max(axes, keepdims=True),
    count_to=lambda count, _: jnp.arange(count),
)


def apply(
    op: str,
    inputs: tuple[Any, ...],
    axis: Any,
    where: Any,
    dtype: Any,
    out: Any,
    temperature: Any,
    alpha: Any,
    beta: Any,
    keepdims: bool,
) -> Any:
    if out is not None:
        raise TypeError("out cannot be used with JAX arrays, which are immutable; use the returned array")
    arguments.check_scalars(1.0, 1.0, arguments.real_number(beta, "beta"), False)
    first = float_array(inputs[0], "x")
    second = float_array(inputs[1], second_name(op), first.dtype if op in WEIGHTED else None) if inputs[1:] else None
    if op in WEIGHTED:
        first = jnp.broadcast_to(first, arguments.weighted_shape(first.shape, np.shape(inputs[1])))
    mask = None if where is None else _mask(where, first.shape)
    request = checked_request(op, first, second, mask, axis, dtype, temperature, alpha)
    require_available(request.dtype)
    return _run(first, second, mask, request, keepdims)


def require_available(dtype: str) -> None:
    if dtype == "float64" and not jax.config.jax_enable_x64:
        raise TypeError("dtype is float64, which JAX provides only with jax_enable_x64 set")


@partial(jax.jit, static_argnums=(3, 4), inline=True)
def _run(first: Any, second: Any, mask: Any, request: Request, keepdims: bool) -> Any:
    return as_asked(request, bind(request, first, with_rank(second, first.ndim), with_rank(mask, first.ndim)), keepdims)


def bind(request: Request, first: Any, second: Any, mask: Any) -> Any:
    present = [each for each in (first, second, mask) if each is not None]
    return ROWS.bind(*present, request=request, has_mask=mask is not None)


def float_array(values: Any, argument: str, dtype_of_a_number: Any = None) -> Any:
    if dtype_of_a_number and isinstance(values, int | float):
        return jnp.asarray(values, dtype_of_a_number)
    if not isinstance(values, jax.Array):
        return jnp.asarray(arguments.real_array(values, argument))
    if values.dtype.kind == "c":
        raise arguments.not_real(argument, values.dtype)
    return values.astype(float) if values.dtype.kind in "biu" else values


def _mask(where: Any, shape: arguments.Shape) -> Any:
    if not isinstance(where, jax.Array):
        return arguments.mask_array(where, shape)
    if where.dtype != bool:
        raise arguments.not_boolean(where.dtype)
    return where


def _operands(present: Any, has_mask: bool) -> tuple[Any, Any, Any]:
    return present[0], present[1] if len(present) - has_mask == 2 else None, present[-1] if has_mask else None


def _abstract(first: Any, *_: Any, request: Request, has_mask: bool) -> Any:
    return first.update(shape=request.result_shape(first.shape), dtype=jnp.dtype(request.dtype), weak_type=False)


def _by_formula(*present: Any, request: Request, has_mask: bool) -> Any:
    return formulas.evaluate(FRAMEWORK, request, *_operands(present, has_mask))


def _by_kernel(*present: Any, request: Request, has_mask: bool) -> Any:
    operands = _operands(present, has_mask)
    if request.op in WITHOUT_KERNEL or 0 in present[0].shape:
        return _by_formula(*present, request=request, has_mask=has_mask)
    first, second, mask = map(layout_of, operands)
    op, axes, temperature, alpha, dtype = request
    call = prepare(op, first, second, mask, None, axes, np.dtype(dtype), temperature, alpha, 0.0, True)
    slots = [slot for slot, each in enumerate(operands) if each is not None]
    return call_kernel(call.plan, [*slots, OUT], present, jax.ShapeDtypeStruct(call.shape, call.dtype))


def layout_of(array: Any) -> Any:
    return None if array is None else (array.shape, c_strides(array.shape, array.dtype.itemsize), array.dtype)


def call_kernel(plan: Any, slots: Sequence[int], inputs: Sequence[Any], results: Any) -> Any:
    portable = bytearray(xla.portable_plan(plan))
    portable[SLOTS_AT : SLOTS_AT + len(slots)] = slots
    return jax.ffi.ffi_call(FFI_TARGET, results)(np.frombuffer(portable, np.uint32), np.zeros(2, np.uint32), *inputs)


def _jvp(primals: Any, tangents: Any, *, request: Request, has_mask: bool) -> tuple[Any, Any]:
    first, second, mask = _operands(primals, has_mask)
    result = bind(request, first, second, mask)
    if request.op in TANGENTS and request.alpha == 1:
        return result, bind(request.tangent(), result if request.op == "softmax" else first, tangents[0], mask)
    inputs = primals[: len(primals) - has_mask]
    changes = [ad.instantiate_zeros(each) for each in tangents[: len(inputs)]]
    formula = partial(_by_formula, request=request, has_mask=has_mask)
    return result, jax.jvp(lambda *values: formula(*values, *primals[len(inputs) :]), list(inputs), changes)[1]


def _transpose(upstream: Any, *present: Any, request: Request, has_mask: bool) -> list[Any]:
    first, second, mask = _operands(present, has_mask)
    gradient = bind(request.transpose(second.aval.dtype.name), first, ad.instantiate_zeros(upstream), mask)
    return [None, gradient, None][: len(present)]


def _batch(present: Any, dims: Any, *, request: Request, has_mask: bool) -> tuple[Any, int]:
    size = next(each.shape[dim] for each, dim in zip(present, dims, strict=True) if dim is not None)
    moved = [each[None] if dim is None else jnp.moveaxis(each, dim, 0) for each, dim in zip(present, dims, strict=True)]
    first, second, mask = _operands(moved, has_mask)
    first, second = (
        None if each is None else jnp.broadcast_to(each, (size, *each.shape[1:])) for each in (first, second)
    )
    return bind(batched(request), first, second, mask), 0


def _eagerly(*present: Any, request: Request, has_mask: bool) -> Any:
    with jax.disable_jit(False):
        return _run(*_operands(present, has_mask), request, True)


ROWS = Primitive("halfmax")
ROWS.def_impl(_eagerly)
ROWS.def_abstract_eval(_abstract)
ad.primitive_jvps[ROWS] = _jvp
ad.primitive_transposes[ROWS] = _transpose
batching.primitive_batchers[ROWS] = _batch
mlir.register_lowering(ROWS, mlir.lower_fun(_by_formula, multiple_results=False))
mlir.register_lowering(ROWS, mlir.lower_fun(_by_kernel, multiple_results=False), platform="cpu")
jax.ffi.register_ffi_target(FFI_TARGET, jax.ffi.pycapsule(xla.handler_address()), platform="cpu")
