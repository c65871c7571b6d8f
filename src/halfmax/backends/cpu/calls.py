"""From the layouts of a call's arrays to its plan and its result's layout, whichever library holds them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from halfmax.backends.cpu.plan import Operand, Plan, make_plan
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.core import arguments
from halfmax.core.arguments import Shape
from halfmax.core.formats import KERNEL_FORMATS, common_name, require_format
from halfmax.core.layouts import innermost_first
from halfmax.core.old_ops import REDUCTIONS
from halfmax.core.scalars import Scalars

Layout: TypeAlias = tuple[Shape, tuple[int, ...], np.dtype[Any]]
"""An array's shape, strides in bytes and dtype."""


class Call(NamedTuple):
    """All that follows from a call's arguments, apart from where the arrays lie."""

    plan: Plan | None
    """None if the input is empty."""
    shape: Shape
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None
    """Of a new result; None for C order."""


@lru_cache(maxsize=4096)
def prepare(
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
    """Check and plan a call. Its arguments key a cache, so they must be plain: ints, floats and tuples of them."""
    shape, strides, _ = first
    reduced = arguments.reduced_axes(axis, len(shape))
    arguments.check_scalars(temperature, alpha, beta, out is not None)
    if second and op.endswith("_backward"):
        arguments.check_same_shape("dy", second[0], shape)
    if out:
        _check_out(out, shape, dtype)

    collapsed = reduced if op in REDUCTIONS else ()
    full_shape = tuple([1 if each in collapsed else size for each, size in enumerate(shape)])
    dtype = dtype or np.dtype(common_name(first[2].type.__name__, (second or first)[2].type.__name__))
    result = out or (full_shape, dense_strides(full_shape, innermost_first(strides), dtype.itemsize), dtype)
    shown = [each for each in range(len(shape)) if keepdims or each not in collapsed]
    result_shape, strides = tuple([full_shape[each] for each in shown]), tuple([result[1][each] for each in shown])
    if 0 in shape:
        return Call(None, result_shape, dtype, None)

    operands = [each and operand_of(each, len(shape), op in REDUCTIONS) for each in (first, second, mask, result)]
    plan = make_plan(op, shape, reduced, operands, Scalars(temperature, alpha, beta), is_new=out is None)
    return Call(plan, result_shape, dtype, None if strides == c_strides(result_shape, dtype.itemsize) else strides)


def c_strides(shape: Shape, itemsize: int) -> tuple[int, ...]:
    return dense_strides(shape, reversed(range(len(shape))), itemsize)


def dense_strides(shape: Shape, order: Iterable[int], itemsize: int) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in order:
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)


def operand_of(layout: Layout, ndim: int, keeps_subnormals: bool = False) -> Operand:
    shape, strides, dtype = layout
    storage = Storage(dtype.type.__name__, dtype.itemsize, not dtype.isnative, keeps_subnormals)
    own = tuple([stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)])
    return Operand(storage, (0,) * (ndim - len(shape)) + own)


def _check_out(out: Layout, shape: Shape, dtype: np.dtype[Any] | None) -> None:
    own = require_format(out[2], "the format of out", KERNEL_FORMATS)
    arguments.check_out(out[0], own.name, shape, dtype and dtype.name)
    arguments.check_own_memory(shape, out[1], own.itemsize)
