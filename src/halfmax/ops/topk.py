"""The k most likely classes of each row, with their probabilities."""

import math
from dataclasses import replace
from functools import partial
from types import EllipsisType
from typing import Any

from halfmax.backends.cpu.sampling.layout import MAX_K, MAX_LENGTH
from halfmax.core import arguments, loss_arguments
from halfmax.core.arguments import Shape, alias, format_name
from halfmax.core.array_types import ArrayT, Numbers
from halfmax.core.declaration import WHERE, Op, Operand, Request, declare
from halfmax.core.formulas import Rows
from halfmax.core.scalars import row_scalars
from halfmax.core.shapes import broadcast
from halfmax.frontends import frontend_for
from halfmax.frontends.symbolic import traceable
from halfmax.ops.sampling_formula import by_onnx_topk, by_sort, positions_along
from halfmax.ops.softmax import LOG_SOFTMAX, LOG_SOFTMAX_GRADIENT, SOFTMAX


@traceable
def topk_softmax(
    x: ArrayT | Numbers,
    k: int,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    where: Any = None,
    renormalize: bool = False,
    log: bool = False,
    dim: int | EllipsisType = ...,
) -> tuple[ArrayT, ArrayT]:
    """The k largest values of softmax(x / temperature) in each row, and their indices.

    Args:
        x: float16, bfloat16, float32 or float64 logits, in any layout.
        k: From 0 to the length of a row.
        axis: The axis of the classes. `dim` is another name for it.
        temperature: A positive number that divides the logits.
        where: Booleans that broadcast to `x`. A class with False ranks as -inf and has probability 0.
        renormalize: Takes the softmax over the k classes alone, as an expert router does.
        log: Gives log-probabilities.

    Returns:
        The values and the indices, in the shape of `x` with k along `axis`. They are ordered by falling logit, and
        ties by lower index. The values are differentiable, at least float32, and within `softmax`'s bound. A row with
        NaN or +inf, or with nothing but -inf, gives NaN for its first k classes.

    >>> hm.topk_softmax(np.float16([1, 3, 0, 3]), 2, renormalize=True)
    (array([0.5, 0.5], dtype=float32), array([1, 3]))
    """
    frontend = frontend_for(x)
    logits = frontend.as_floats(x, "x", None)
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    if not (type(axis) is int and -logits.ndim <= axis < logits.ndim):
        axis = loss_arguments.class_axis(axis, logits.ndim)
    count = k if type(k) is int else arguments.as_integer(k)
    if count is None or not 0 <= count <= logits.shape[axis]:
        error = TypeError if count is None else ValueError
        raise error(f"k is {k!r}; accepted: an int from 0 to the length of a row, {logits.shape[axis]}")
    if where is not None:
        where = frontend.as_mask(where, logits)
        arguments.check_broadcasts(tuple(where.shape), tuple(logits.shape))
    scalars, options = row_scalars(temperature, 1.0, 0.0), (count, 1 if renormalize else 0, 1 if log else 0)
    op = TOPK_SOFTMAX if count <= MAX_K and logits.shape[axis] <= MAX_LENGTH else SORTED_SOFTMAX
    values, indices = frontend.apply(op, (logits, where), axis, scalars, ("top", "indices"), None, None, False, options)
    return values, indices


def _with_length(request: Request, shapes: dict[str, Shape], length: int) -> Shape:
    """The shape to which the operands' other axes broadcast, with this length along the classes' axis."""
    shape = list(shapes["x"])
    for own in shapes.values():
        shape = list(broadcast(shape, own))
    shape[request.axes[0]] = length
    return tuple(shape)


def _result_shapes(request: Request, shapes: dict[str, Shape]) -> dict[str, Shape]:
    shape = _with_length(request, shapes, request.option("k"))
    return {"top": shape, "indices": shape}


def _gradient_shapes(request: Request, shapes: dict[str, Shape]) -> dict[str, Shape]:
    return {"dx": _with_length(request, shapes, shapes["x"][request.axes[0]])}


def _taken(rows: Rows, array: Any, indices: Any) -> Any:
    if array is None:
        return None
    return rows.framework.take_along_axis(rows.xp.broadcast_to(array, rows.shape), indices, rows.request.axes[0])


def _topk_softmax(rank: Any, rows: Rows, x: Any, where: Any) -> dict[str, Any]:
    xp, option = rows.xp, rows.request.option
    x, dtype = rows.read(x), format_name(rows.dtype, "dtype")
    logits = rows.masked(rows.framework.stop_gradient(x), -math.inf)
    is_valid = xp.isfinite(rows.max(logits)) & (rows.sum(xp.isnan(logits)) == 0)
    indices, op = rank(rows, logits, option("k")), LOG_SOFTMAX if option("log") else SOFTMAX
    indices = xp.where(is_valid, indices, positions_along(rows, indices))
    if not option("renormalize"):
        return {"top": _taken(rows, rows.call(op, ("y",), dtype, x=x, where=where)["y"], indices), "indices": indices}
    chosen = xp.where(is_valid, _taken(rows, x, indices), math.nan)
    return {"top": rows.call(op, ("y",), dtype, x=chosen, where=_taken(rows, where, indices))["y"], "indices": indices}


def _gradient(rows: Rows, x: Any, where: Any, top: Any, indices: Any, dtop: Any) -> dict[str, Any]:
    """Log-softmax's gradient, for an upstream that is 0 outside the k classes. d(p) is p * d(log(p))."""
    xp, cast, (axis,), option = rows.xp, rows.framework.cast, rows.request.axes, rows.request.option
    upstream, dtype = cast(dtop, rows.dtype) * (1 if option("log") else top), rows.request.dtype
    shape = list(rows.shape)
    shape[axis] = option("k")
    indices, upstream = xp.broadcast_to(indices, shape), xp.broadcast_to(upstream, shape)
    x = xp.broadcast_to(x, rows.shape)

    def scattered(values: Any) -> Any:
        return rows.framework.scatter(xp.zeros_like(x, dtype=values.dtype), indices, values, axis)

    if not option("renormalize"):
        return rows.call(LOG_SOFTMAX_GRADIENT, ("dx",), dtype, x=x, dy=scattered(upstream), where=where)
    chosen = {"x": _taken(rows, x, indices), "where": _taken(rows, where, indices)}
    return {"dx": scattered(rows.call(LOG_SOFTMAX_GRADIENT, ("dx",), dtype, dy=upstream, **chosen)["dx"])}


_X, _TOP, _INDICES = Operand("x"), Operand("top"), Operand("indices", kind="unchecked_index")
_OPTIONS = ("k", "renormalize", "log")

TOPK_SOFTMAX_GRADIENT = declare(
    Op(
        "topk_softmax_gradient",
        inputs=(_X, WHERE, _TOP, _INDICES, Operand("dtop", linear=True)),
        outputs=(Operand("dx"),),
        scalars=("temperature",),
        options=_OPTIONS,
        formula=_gradient,
        kernel=_gradient,
        result_shapes=_gradient_shapes,
    )
)
TOPK_SOFTMAX = declare(
    Op(
        "topk_softmax",
        inputs=(_X, WHERE),
        outputs=(_TOP,),
        statistics=(_INDICES,),
        scalars=("temperature",),
        options=_OPTIONS,
        widens=True,
        formula=partial(_topk_softmax, by_sort),
        onnx_formula=partial(_topk_softmax, by_onnx_topk),
        kernel=None,
        planner="halfmax.backends.cpu.sampling.plan:plan_topk",
        result_shapes=_result_shapes,
        gradient=TOPK_SOFTMAX_GRADIENT,
    )
)
SORTED_SOFTMAX = declare(replace(TOPK_SOFTMAX, name="sorted_softmax", planner=None, kernel=TOPK_SOFTMAX.formula))
"""Past the kernels' limits, the framework sorts and softmax's own kernel gives the values."""
