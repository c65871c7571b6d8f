"""The front end for NumPy arrays, and for anything that NumPy turns into one."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from halfmax import arguments
from halfmax.arguments import Shape
from halfmax.cpu.geometry import innermost_first
from halfmax.cpu.job import Storage
from halfmax.cpu.loader import builtin_function
from halfmax.cpu.plan import Operand, Scalars, make_plan
from halfmax.cpu.pool import POOL
from halfmax.formats import KERNEL_FORMATS, Array, require_format

Layout: TypeAlias = tuple[Shape, tuple[int, ...], np.dtype[Any]]
"""An array's shape, strides and dtype."""

_DTYPES = frozenset(each.dtype for each in KERNEL_FORMATS)
_OVERLAP_EFFORT = 10_000


class Call(NamedTuple):
    """All that follows from a call's arguments, apart from where the arrays lie."""

    run: Any
    job: bytes | None
    """None if the input is empty."""
    wants_workers: bool
    shape: Shape
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None
    """Of a new result; None for C order."""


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
        first = _float_array(first, "x" if len(inputs) == 1 else "y")
    if out is not None:
        _check_out(out)
        first = _apart_from(out, first)
    second = mask = first  # The kernel ignores the slots that a call does not use.
    second_layout = mask_layout = None
    if len(inputs) == 2:
        second = inputs[1]
        if type(second) is not np.ndarray or second.dtype not in _DTYPES:
            second = _float_array(second, "dy")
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
    run, job, wants_workers, shape, result_dtype, strides = _prepare(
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
    if job is None:
        result[...] = -np.inf  # Only logsumexp has a result for an empty input.
    else:
        if wants_workers and not POOL.is_staffed:
            POOL.staff()
        if run(POOL.address, job, first, second, mask, result):
            raise MemoryError("no memory for the kernel's scratch")
    return result if shape or out is not None else result[()]


@lru_cache(maxsize=4096)
def _prepare(
    op: str,
    first: Layout,
    second: Layout | None,
    mask: Layout | None,
    out: Layout | None,
    axis: Any,
    dtype: np.dtype[Any] | None,
    temperature: float,
    alpha: float,
    beta: float,
    keepdims: bool,
) -> Call:
    shape, strides, _ = first
    reduced = arguments.reduced_axes(axis, len(shape))
    arguments.check_temperature(temperature)
    arguments.check_blend(alpha, beta, out is not None)
    if second:
        arguments.check_same_shape("dy", second[0], shape)
    if out:
        _check_out_layout(out, shape, dtype)

    collapsed = reduced if op == "logsumexp" else ()
    full_shape = tuple(1 if each in collapsed else size for each, size in enumerate(shape))
    dtype = dtype or _common_dtype(first, second)
    result = out or (full_shape, _dense_strides(full_shape, innermost_first(strides), dtype.itemsize), dtype)
    shown = [each for each in range(len(shape)) if keepdims or each not in collapsed]
    result_shape, strides = tuple(full_shape[each] for each in shown), tuple(result[1][each] for each in shown)
    if 0 in shape:
        return Call(None, None, False, result_shape, dtype, None)

    operands = [each and _operand(each, len(shape), op == "logsumexp") for each in (first, second, mask, result)]
    plan = make_plan(op, shape, reduced, operands, Scalars(temperature, alpha, beta))
    is_c_order = strides == _dense_strides(result_shape, reversed(range(len(shown))), dtype.itemsize)
    return Call(
        builtin_function("run_on_arrays"),
        plan.job,
        plan.wants_workers,
        result_shape,
        dtype,
        None if is_c_order else strides,
    )


def _float_array(values: Any, argument: str) -> Array:
    array = arguments.real_array(values, argument)
    require_format(array.dtype, f"the format of {argument}", KERNEL_FORMATS)
    return array


def _common_dtype(first: Layout, second: Layout | None) -> np.dtype[Any]:
    """The narrowest format that holds both inputs, in this machine's byte order."""
    dtypes = {np.dtype(each[2].type) for each in (first, second) if each}
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(f"f{max(4, *(each.itemsize for each in dtypes))}")


def _operand(layout: Layout, ndim: int, keeps_subnormals: bool) -> Operand:
    shape, strides, dtype = layout
    storage = Storage(dtype.type.__name__, dtype.itemsize, not dtype.isnative, keeps_subnormals)
    own = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return Operand(storage, (0,) * (ndim - len(shape)) + own)


def _dense_strides(shape: Shape, order: Iterable[int], itemsize: int) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in order:
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)


def _check_out(out: Any) -> None:
    if type(out) is not np.ndarray:
        arguments.refuse_masked_array(out, "out")
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out is a {type(out).__name__}; accepted: a NumPy array, as the input is one")
    if not out.flags.writeable:
        raise ValueError("out is read-only; accepted: a writeable array")


def _check_out_layout(out: Layout, shape: Shape, dtype: np.dtype[Any] | None) -> None:
    own = require_format(out[2], "the format of out", KERNEL_FORMATS)
    arguments.check_same_shape("out", out[0], shape)
    if dtype is not None and dtype != own.dtype:
        raise ValueError(f"dtype is {dtype.name}, but out is {own.name}; they must agree")
    span = own.itemsize
    for stride, size in sorted(zip(map(abs, out[1]), shape, strict=True)) if 0 not in shape else []:
        if size > 1 and stride < span:
            raise ValueError(f"out has strides {out[1]}, so its elements may share memory; each needs its own")
        span += stride * (size - 1)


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
