"""The front end for NumPy arrays, and for anything that NumPy turns into one."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import call, itemgetter
from typing import Any

import numpy as np

from halfmax.backends.cpu.plan import pack_scalars
from halfmax.backends.cpu.runtime.launch import run_on_arrays
from halfmax.core import arguments, formulas, loss_arguments
from halfmax.core.declaration import Op, Request
from halfmax.core.formats import KERNEL_FORMATS, Array, require_format
from halfmax.core.matrices import Matrices, map_rows
from halfmax.core.scalars import Scalars
from halfmax.frontends.layouts import plan_for_cpu
from halfmax.frontends.randomness import Uniform, uniform_on_host
from halfmax.frontends.requests import as_arrays, checked_request, need_conversion, plain_axis


def _zeros(shape: tuple[int, ...], like: Array) -> Array:
    return np.zeros(shape, like.dtype)


FRAMEWORK = formulas.Framework(
    xp=np,
    cast=lambda values, dtype: np.asarray(values, dtype),
    sum=lambda values, axes: values.sum(axes, keepdims=True),
    max=lambda values, axes: values.max(axes, keepdims=True),
    take_along_axis=np.take_along_axis,
    scatter=None,
    arange=lambda count, _: np.arange(count),
    widest=lambda _: np.float64,
    stop_gradient=lambda values: values,
    vjp=None,
    matrices=Matrices(
        native_linear=lambda x, weight, bias: None,
        zeros=_zeros,
        map_rows=partial(map_rows, np, _zeros),
    ),
    matmul=lambda a, b, dtype=None: np.asarray(a, dtype) @ np.asarray(b, dtype),
)

_DTYPES = frozenset(each.dtype for each in KERNEL_FORMATS)
_OVERLAP_EFFORT = 10_000
"""A limit on NumPy's exact test for shared memory, which can take exponential time."""
_SELF = sys.modules[__name__]


_Launcher = Callable[[Sequence[Any], Array | None], list[Array]]
"""Takes the inputs and `out`. It holds all that follows from a call's arguments, apart from where its arrays lie."""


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
    """On small arrays this function's overhead dominates, so the checks and the plan are cached by layout."""
    if type(axis) is not int and axis is not None:
        axis = plain_axis(axis)
    if dtype is not None:
        dtype = require_format(dtype, "dtype", KERNEL_FORMATS).name
    out_layout = None
    if out is not None:
        out_layout = _layout_of_out(out)
        inputs = tuple([_apart_from(out, each) if type(each) is np.ndarray else each for each in inputs])
    launch = _checked_launcher(op, _layouts(inputs), axis, scalars, results, dtype, out_layout, keepdims, options)
    if launch is None:
        arrays, dtype = as_arrays(_SELF, op, inputs, dtype, out)
        return apply(op, tuple(arrays), axis, scalars, results, dtype, out, keepdims, options)
    values = launch(inputs, out)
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


def extremes(array: Any) -> tuple[float, float] | None:
    if array.ndim == 1 and array.dtype.kind == "i" and 0 < len(array) < 32:  # Quicker than NumPy's reductions.
        values = array.tolist()
        return min(values), max(values)
    return (array.min().item(), array.max().item()) if array.size else None


def from_host(values: Array, first: Array) -> Array:
    return np.asarray(values, np.float64)


def random_uniform(rng: Any, shape: tuple[int, ...], first: Array) -> Uniform:
    return uniform_on_host(rng, shape), None, None


def _layouts(inputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """None unless all the given inputs are plain arrays."""
    layouts: tuple[Any, ...] = ()
    for each in inputs:
        if each is None:
            layouts += (None,)
        elif type(each) is np.ndarray:
            layouts += ((each.shape, each.strides, each.dtype),)
        else:
            return None
    return layouts


def _layout_of_out(out: Any) -> tuple[Any, ...]:
    if type(out) is not np.ndarray:
        arguments.refuse_masked_array(out, "out")
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out is a {type(out).__name__}; accepted: a NumPy array, as the input is one")
    if not out.flags.writeable:
        raise ValueError("out is read-only; accepted: a writeable array")
    return out.shape, out.strides, out.dtype


@lru_cache(maxsize=4096)
def _checked_launcher(
    op: Op, inputs: Any, axis: Any, scalars: Scalars, results: Any, dtype: Any, out: Any, keepdims: bool, options: Any
) -> _Launcher | None:
    """None if the inputs must be converted first."""
    if inputs is None or need_conversion(op, [each and each[2] for each in inputs]):
        return None
    request = checked_request(op, inputs, axis, scalars, results, dtype, out, keepdims, options)
    return _launcher(request, scalars, inputs, out)


_planned = lru_cache(maxsize=4096)(plan_for_cpu)
"""Plans are cached separately from launchers, since a new temperature needs a new launcher but no new plan."""


@lru_cache(maxsize=4096)
def _launcher(request: Request, scalars: Scalars, layouts: Any, out_layout: Any) -> _Launcher:
    plan: Any
    plan, results = _planned(request, layouts, out_layout)
    packed_scalars = pack_scalars(scalars)
    allocators = [partial(np.ndarray, shape, dtype, None, 0, strides) for shape, strides, dtype in results]
    places = [place for place, each in enumerate(layouts) if each]
    given = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))

    def by_kernel(inputs: Sequence[Any], out: Array | None) -> list[Array]:
        if out is not None:
            run_on_arrays(plan, packed_scalars, *given(inputs), out)
            return [out]
        results: list[Array] = [*map(call, allocators)]
        run_on_arrays(plan, packed_scalars, *given(inputs), *results)
        return results

    @np.errstate(all="ignore")
    def by_formula(inputs: Sequence[Any], out: Array | None) -> list[Array]:
        """For an op that is made of others, an empty input, or a call that the op's planner declined."""
        if callable(request.op.kernel):
            return formulas.evaluate(FRAMEWORK, request, scalars, inputs, _run)
        results: list[Array] = [*map(call, allocators)] if out is None else [out]
        if any(each.size for each in results):
            for result, value in zip(results, formulas.evaluate(FRAMEWORK, request, scalars, inputs), strict=True):
                result[...] = value
        return results

    return by_formula if plan is None else by_kernel


def _run(request: Request, scalars: Scalars, inputs: Sequence[Any], out: Array | None = None) -> list[Array]:
    """Launch a call from one op to another. Its arguments have already been checked."""
    arrays = [None if each is None else np.asarray(each) for each in inputs]
    return _launcher(request, scalars, _layouts(arrays), None if out is None else _layout_of_out(out))(arrays, out)


def _apart_from(out: Array, array: Array) -> Array:
    """`array`, or a copy if writing `out` could change an element of it that is still to be read."""
    if array is out or not np.may_share_memory(array, out):
        return array
    own, other = (
        (each.__array_interface__["data"][0], each.shape, each.strides, each.itemsize) for each in (array, out)
    )
    if own == other or not np.may_share_memory(array, out, max_work=_OVERLAP_EFFORT):  # type: ignore[arg-type]
        return array
    return array.copy(order="K")
