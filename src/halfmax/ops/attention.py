"""Scaled dot-product attention. Its formulas are in `attention_blocks`, and its kernel in `backends/cpu/attention`."""

import math
from typing import Any

from halfmax.core.arguments import Shape, as_integer
from halfmax.core.array_types import ArrayT, Numbers
from halfmax.core.declaration import WHERE, Op, Operand, Request, declare
from halfmax.core.formulas import Rows
from halfmax.core.loss_arguments import LARGEST_SCALE, bounded, divisor
from halfmax.core.scalars import DEFAULT_SCALARS, Scalars
from halfmax.frontends import Frontend, frontend_for
from halfmax.ops import attention_blocks

MAX_WINDOW = 2**31 - 1


def attention(
    query: ArrayT | Numbers,
    key: Any,
    value: Any,
    *,
    where: Any = None,
    bias: Any = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> ArrayT:
    """softmax(scale * query @ key.T + bias) @ value, without the score matrix and without rounding it to 16 bits.

    Args:
        query: (..., heads, queries, size), in any format and layout. With two axes, it is one head.
        key, value: (..., key heads, keys, size). The key heads divide the heads, and consecutive heads share one.
            The value's size may differ. The leading axes of all three broadcast.
        where: Booleans that broadcast to (..., heads, queries, keys). False hides a key, whatever it holds.
        bias: Numbers that broadcast likewise, added to the scores. -inf hides a key too.
        causal: Hide later keys. The last query is aligned with the last key, as a cache needs.
        window: With `causal`, keep only this many of the latest keys that a query may see.
        scale: By default 1 / sqrt(size).
        softcap: Replace each score s with softcap * tanh(s / softcap), before the bias.

    Returns:
        (..., heads, queries, value size), in the query's format. A query with no key left gives zeros.

    >>> zeros = np.zeros((2, 4), np.float16)
    >>> hm.attention(zeros, zeros, np.float16([[1], [3]]), causal=True)
    array([[1.],
           [2.]], dtype=float16)
    """
    frontend, scalars = frontend_for(query), DEFAULT_SCALARS
    if scale is not None or softcap is not None:
        scalars = Scalars(
            softcap=0.0 if softcap is None else divisor(softcap, "softcap"),
            scale=1.0 if scale is None else bounded(scale, "scale", -LARGEST_SCALE, LARGEST_SCALE),
        )
    if causal is not True and causal is not False:
        causal = _checked_causal(causal)
    options = (causal, 0 if window is None else _checked_window(window, causal), scale is None)
    inputs, rank = (query, key, value, where, bias), getattr(query, "ndim", 0)
    is_usual = rank > 2 and getattr(key, "ndim", 0) == rank and getattr(value, "ndim", 0) == rank
    for mask in (where, bias):
        is_usual = is_usual and (mask is None or getattr(mask, "ndim", math.inf) <= rank)
    return (_apply if is_usual else _apply_to_any_ranks)(frontend, inputs, scalars, options)


def _apply(frontend: Frontend, inputs: tuple[Any, ...], scalars: Scalars, options: tuple[int, ...]) -> Any:
    query, key, value, results = inputs[0], inputs[1], inputs[2], _RESULT
    if getattr(query, "is_cuda", False):
        from halfmax.frontends.torch.fused_attention import by_vendor

        if (result := by_vendor(inputs, scalars, options)) is not None:
            return result
    elif hasattr(query, "requires_grad") and (
        query.requires_grad or getattr(key, "requires_grad", False) or getattr(value, "requires_grad", False)
    ):
        results = _RESULT_AND_STATISTICS
    return frontend.apply(ATTENTION, inputs, -1, scalars, results, None, None, True, options)[0]


def _apply_to_any_ranks(frontend: Frontend, inputs: tuple[Any, ...], scalars: Scalars, options: tuple[int, ...]) -> Any:
    """Converts lists, checks the numbers of axes, and gives a single head its axis."""
    query = frontend.as_floats(inputs[0], "query", None)
    key, value = frontend.as_floats(inputs[1], "key", query), frontend.as_floats(inputs[2], "value", query)
    where = None if inputs[3] is None else frontend.as_mask(inputs[3], query)
    bias = None if inputs[4] is None else frontend.as_floats(inputs[4], "bias", query)
    for name, each in (("query", query), ("key", key), ("value", value)):
        if each.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(each.shape)}; accepted: (..., heads, length, size), or two axes")
    rank = max(query.ndim, key.ndim, value.ndim)
    for name, each in (("where", where), ("bias", bias)):
        if each is not None and each.ndim > rank:
            raise ValueError(f"{name} has shape {tuple(each.shape)}; it must broadcast to the scores' {rank} axes")
    if rank == 2:
        return _apply(frontend, (query[None], key[None], value[None], where, bias), scalars, options)[0]
    return _apply(frontend, (query, key, value, where, bias), scalars, options)


def _checked_causal(causal: Any) -> bool:
    if getattr(causal, "ndim", 0) or causal not in (0, 1):
        raise TypeError(f"causal is {causal!r}; accepted: True or False")
    return bool(causal)


def _checked_window(window: Any, causal: bool) -> int:
    count = as_integer(window)
    if count is None or count < 1:
        raise (TypeError if count is None else ValueError)(f"window is {window!r}; accepted: a positive int, or None")
    if not causal:
        raise ValueError(f"window is {window!r}, but causal is False; a window needs causal=True")
    return min(count, MAX_WINDOW)


def _result_shapes(request: Request, shapes: dict[str, Shape]) -> dict[str, Shape]:
    """The shapes are checked here, since the front ends cache this function's verdict along with the plan."""
    query, key, value = shapes["query"], shapes["key"], shapes["value"]
    if key[-1] != query[-1]:
        raise ValueError(f"key has shape {key}; its last size must be that of query, which has shape {query}")
    if value[-3:-1] != key[-3:-1]:
        raise ValueError(f"value has shape {value}; it must have the heads and length of key, which has shape {key}")
    if query[-3] != key[-3] and (key[-3] == 0 or query[-3] % key[-3] != 0):
        raise ValueError(f"key has {key[-3]} heads; accepted: a divisor of the query's {query[-3]} heads")
    batch, mapped = query[:-3], request.batch_axes
    for name, shape in shapes.items():
        # A mask enlarges only the axes that `vmap` has added.
        own = shape[:-3] if name not in ("where", "bias") else (*shape[:mapped], *batch[mapped:])
        if any([size != other and size != 1 and other != 1 for size, other in zip(batch, own, strict=True)]):
            raise ValueError(f"{name} has shape {shape}; its leading axes must broadcast with {batch}")
        batch = tuple([other if size == 1 else size for size, other in zip(batch, own, strict=True)])
    rows = (*batch, *query[-3:-1])
    scores, y = (*rows, key[-2]), (*rows, value[-1])
    for name in ("where", "bias"):
        if any([size != 1 and size != full for size, full in zip(shapes.get(name, scores), scores, strict=True)]):
            raise ValueError(f"{name} has shape {shapes[name]}; it must broadcast to the scores' shape, {scores}")
    return {
        **{"y": y, "unrounded": y, "logsumexp": (*rows, 1)},
        **{"d" + name: (*batch, *shapes[name][-3:]) for name in ("query", "key", "value")},
        "dbias": (*batch[:mapped], *shapes.get("bias", scores)[mapped:]),
    }


def _gradient_kernel(rows: Rows, **inputs: Any) -> dict[str, Any]:
    """PyTorch's fused backward pass where it can express the call, and otherwise the blocks."""
    if inputs["logsumexp"] is not None:
        from halfmax.frontends.torch.fused_attention import fused_gradients

        scale = attention_blocks.scale_of(rows, inputs["query"])
        if (gradients := fused_gradients(rows, scale, **inputs)) is not None:
            return gradients
    return attention_blocks.gradients(rows, **inputs)


_INPUTS = (Operand("query"), Operand("key"), Operand("value"), WHERE, Operand("bias", optional=True))
_OPTIONS = ("causal", "window", "scales_by_size")
"""`window` is 0 for none. With `scales_by_size`, the scale is 1 / sqrt(size)."""
_STATISTICS = (Operand("unrounded", optional=True, wide=True), Operand("logsumexp", optional=True, wide=True))
"""For PyTorch's fused backward pass: the result before its rounding, and each row's normaliser (0 if it has no key)."""
_RESULT, _RESULT_AND_STATISTICS = ("y",), ("y", "unrounded", "logsumexp")

ATTENTION_GRADIENT = declare(
    Op(
        "attention_gradient",
        inputs=(*_INPUTS, *_STATISTICS, Operand("dy", linear=True)),
        outputs=tuple([Operand(name, wide=True) for name in ("dquery", "dkey", "dvalue", "dbias")]),
        scalars=("scale", "softcap"),
        options=_OPTIONS,
        formula=attention_blocks.gradients,
        kernel=_gradient_kernel,
        result_shapes=_result_shapes,
    )
)
ATTENTION = declare(
    Op(
        "attention",
        inputs=_INPUTS,
        outputs=(Operand("y", like="query"),),
        statistics=_STATISTICS,
        scalars=("scale", "softcap"),
        options=_OPTIONS,
        formula=attention_blocks.forward,
        kernel=None,
        planner="halfmax.backends.cpu.attention.plan:make_plan",
        gradient=ATTENTION_GRADIENT,
        result_shapes=_result_shapes,
    )
)
