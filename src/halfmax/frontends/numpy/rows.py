"""The softmax family on NumPy arrays."""

from typing import Any

import numpy as np

from halfmax.backends.cpu.calls import prepare
from halfmax.backends.cpu.runtime.interface import Plan
from halfmax.backends.cpu.runtime.launch import run_on_arrays
from halfmax.core import arguments
from halfmax.core.formats import KERNEL_FORMATS, Array, require_format
from halfmax.core.old_ops import WEIGHTED, result_of_nothing, second_name
from halfmax.core.scalars import Scalars

_DTYPES = frozenset(each.dtype for each in KERNEL_FORMATS)
_OVERLAP_EFFORT = 10_000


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
    """Run an op. On small arrays this function is most of the time, so the checks are cached by layout."""
    first = inputs[0]
    if type(first) is not np.ndarray or first.dtype not in _DTYPES:
        first = float_array(first, "y" if op.endswith("_backward") else "x")
    if out is not None:
        _check_out(out)
        first = _apart_from(out, first)
    second = mask = first  # The kernel ignores the slots that a call does not use.
    second_layout = mask_layout = None
    if len(inputs) == 2:
        second = inputs[1]
        if type(second) is not np.ndarray or second.dtype not in _DTYPES:
            is_number = op in WEIGHTED and isinstance(second, int | float)
            second = np.array(second, first.dtype) if is_number else float_array(second, second_name(op))
        if op in WEIGHTED and second.shape != first.shape:
            first = np.broadcast_to(first, arguments.weighted_shape(first.shape, second.shape))
        second = second if out is None else _apart_from(out, second)
        second_layout = second.shape, second.strides, second.dtype
    if where is not None:
        mask = arguments.mask_array(where, first.shape)
        mask = mask if out is None else _apart_from(out, mask)
        mask_layout = mask.shape, mask.strides, mask.dtype

    # Only plain values may key the cache: others are unhashable, mutable, or equal to a valid one.
    if type(axis) is not int and axis is not None:
        axis = arguments.reduced_axes(axis, first.ndim)
    if type(temperature) is not float or type(alpha) is not float or type(beta) is not float:
        temperature, alpha, beta = map(arguments.real_number, (temperature, alpha, beta), Scalars._fields)
    plan, shape, result_dtype, strides = prepare(
        op,
        (first.shape, first.strides, first.dtype),
        second_layout,
        mask_layout,
        None if out is None else (out.shape, out.strides, out.dtype),
        axis,
        None if dtype is None else require_format(dtype, "dtype", KERNEL_FORMATS).dtype,
        temperature,
        alpha,
        beta,
        keepdims,
    )

    result = out
    if out is None:
        result = np.ndarray(shape, result_dtype, None, 0, strides) if strides else np.empty(shape, result_dtype)
    if plan is None:
        result[...] = result_of_nothing(op)
    else:
        run_plan(plan, first, second, mask, result)
    return result if shape or out is not None else result[()]


def run_plan(plan: Plan, *operands: Array) -> None:
    run_on_arrays(plan, b"", *operands)


def float_array(values: Any, argument: str) -> Array:
    array = arguments.real_array(values, argument)
    require_format(array.dtype, f"the format of {argument}", KERNEL_FORMATS)
    return array


def _check_out(out: Any) -> None:
    if type(out) is not np.ndarray:
        arguments.refuse_masked_array(out, "out")
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out is a {type(out).__name__}; accepted: a NumPy array, as the input is one")
    if not out.flags.writeable:
        raise ValueError("out is read-only; accepted: a writeable array")


def _apart_from(out: Array, array: Array) -> Array:
    """`array`, or a copy if writing `out` could change an element of it that is still to be read."""
    if array is out or not np.may_share_memory(array, out):
        return array
    own, other = array.__array_interface__, out.__array_interface__
    if own["data"][0] == other["data"][0] and (array.strides, array.itemsize) == (out.strides, out.itemsize):
        return array
    if not np.may_share_memory(array, out, max_work=_OVERLAP_EFFORT):  # type: ignore[arg-type]
        return array
    return array.copy(order="K")
