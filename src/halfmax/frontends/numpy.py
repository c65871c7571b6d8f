"""The front end for NumPy arrays, and for anything that NumPy turns into one."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from halfmax.backends.cpu.plan import pack_scalars
from halfmax.backends.cpu.runtime.interface import Plan
from halfmax.backends.cpu.runtime.launch import run_on_arrays
from halfmax.core import arguments, formulas, loss_arguments
from halfmax.core.declaration import Op, Request
from halfmax.core.formats import KERNEL_FORMATS, Array, require_format
from halfmax.core.scalars import Scalars
from halfmax.frontends.layouts import Layout, plan_for_cpu
from halfmax.frontends.requests import as_arrays, checked_request, plain_axis

FRAMEWORK = formulas.Framework(
    xp=np,
    cast=lambda values, dtype: np.asarray(values, dtype),
    sum=lambda values, axes: values.sum(axes, keepdims=True),
    max=lambda values, axes: values.max(axes, keepdims=True),
    take_along_axis=np.take_along_axis,
    arange=lambda count, _: np.arange(count),
    widest=lambda _: np.float64,
    stop_gradient=lambda values: values,
    vjp=None,
)

_DTYPES = frozenset(each.dtype for each in KERNEL_FORMATS)
_OVERLAP_EFFORT = 10_000
"""A limit on NumPy's exact test for shared memory, which can take exponential time."""
_SELF = sys.modules[__name__]


class _Call(NamedTuple):
    request: Request
    scalars: Scalars
    packed_scalars: bytes
    plan: Plan | None
    results: list[Layout]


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
    """On small arrays this function is most of the time, so the checks and the plan are cached by layout."""
    arrays, dtype = as_arrays(_SELF, op, inputs, dtype, out)
    out_layout = None
    if out is not None:
        _check_out(out)
        arrays, out_layout = [_apart_from(out, each) for each in arrays], (out.shape, out.strides, out.dtype)
    if type(axis) is not int and axis is not None:
        axis = plain_axis(axis)
    if dtype is not None:
        dtype = require_format(dtype, "dtype", KERNEL_FORMATS).name
    call = _checked_call(op, _layouts(arrays), axis, scalars, results, dtype, out_layout, keepdims, options)
    values = _launch(call, arrays, out)
    return values if out is not None or values[0].ndim else [each[()] for each in values]


def as_floats(values: Any, argument: str, first: Any) -> Array:
    if type(values) is np.ndarray and values.dtype in _DTYPES:
        return values
    array = arguments.real_array(values, argument)
    require_format(array.dtype, f"the format of {argument}", KERNEL_FORMATS)
    return array


def as_mask(values: Any, first: Array) -> Array:
    return arguments.boolean_array(values)


def as_index(values: Any, argument: str, logits: Array, axis: int, ignore_index: int) -> Array:
    index = loss_arguments.index_array(values, argument)
    loss_arguments.check_index_shape(argument, index.shape, logits.shape, axis)
    loss_arguments.check_index_range(index, logits.shape[axis], ignore_index)
    return index


def number(value: float, dtype: Any, first: Array) -> Array:
    return np.array(value, dtype)


def _layouts(arrays: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([None if each is None else (each.shape, each.strides, each.dtype) for each in arrays])


@lru_cache(maxsize=4096)
def _checked_call(
    op: Op, inputs: Any, axis: Any, scalars: Scalars, results: Any, dtype: Any, out: Any, keepdims: bool, options: Any
) -> _Call:
    *described, described_out = [each and (each[0], each[2]) for each in (*inputs, out)]
    request = checked_request(op, tuple(described), axis, scalars, results, dtype, described_out, keepdims, options)
    return _Call(request, scalars, pack_scalars(scalars), *_planned(request, inputs, out))


_planned = lru_cache(maxsize=4096)(plan_for_cpu)


def _run(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Array]:
    """Launch a call that an op makes to another, and which so needs no checks."""
    call = _Call(request, scalars, pack_scalars(scalars), *_planned(request, _layouts(inputs), None))
    return _launch(call, [None if each is None else np.asarray(each) for each in inputs], None)


def _launch(call: _Call, inputs: Sequence[Any], out: Array | None) -> list[Array]:
    request, scalars, packed_scalars, plan, layouts = call
    if callable(request.op.kernel):
        with np.errstate(all="ignore"):
            return formulas.evaluate(FRAMEWORK, request, scalars, inputs, _run)
    results = (
        [np.ndarray(shape, dtype, None, 0, strides) for shape, strides, dtype in layouts] if out is None else [out]
    )
    if plan is not None:
        run_on_arrays(plan, packed_scalars, *[each for each in inputs if each is not None], *results)
    elif any(each.size for each in results):  # Rows of length 0, or a call that the op's planner declined.
        with np.errstate(all="ignore"):
            for result, value in zip(results, formulas.evaluate(FRAMEWORK, request, scalars, inputs), strict=True):
                result[...] = value
    return results


def _check_out(out: Any) -> None:
    if type(out) is not np.ndarray:
        arguments.refuse_masked_array(out, "out")
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out is a {type(out).__name__}; accepted: a NumPy array, as the input is one")
    if not out.flags.writeable:
        raise ValueError("out is read-only; accepted: a writeable array")


def _apart_from(out: Array, array: Any) -> Any:
    """`array`, or a copy if writing `out` could change an element of it that is still to be read."""
    if array is None or array is out or not np.may_share_memory(array, out):
        return array
    own, other = (
        (each.__array_interface__["data"][0], each.shape, each.strides, each.itemsize) for each in (array, out)
    )
    if own == other or not np.may_share_memory(array, out, max_work=_OVERLAP_EFFORT):  # type: ignore[arg-type]
        return array
    return array.copy(order="K")
