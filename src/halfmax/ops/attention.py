"""Scaled dot-product attention. Its formulas are in `attention_blocks`, and its kernel in `backends/cpu/attention`."""

from functools import partial
from typing import Any

from halfmax.core.arguments import Shape, as_integer
from halfmax.core.array_types import ArrayT, Numbers
from halfmax.core.declaration import WHERE, Op, Operand, Request, declare
from halfmax.core.formulas import Rows
from halfmax.core.loss_arguments import LARGEST_SCALE, bounded, divisor
from halfmax.core.scalars import DEFAULT_SCALARS, Scalars
from halfmax.core.shapes import broadcast
from halfmax.frontends import Frontend, frontend_for
from halfmax.frontends.symbolic import traceable
from halfmax.ops import attention_blocks

MAX_WINDOW = 2**31 - 1


@traceable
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
    if bias is not None and getattr(getattr(bias, "dtype", None), "itemsize", 0) == 1 and "bool" in str(bias.dtype):
        raise TypeError("bias holds booleans; accepted: numbers to add to the scores. Pass a mask as where=")
    if getattr(query, "ndim", 0) < 3:
        query = frontend.as_floats(query, "query", None)
        key, value = frontend.as_floats(key, "key", query), frontend.as_floats(value, "value", query)
        if query.ndim == key.ndim == value.ndim == 2:
            return _apply(frontend, (query[None], key[None], value[None], where, bias), scalars, options)[0]
    return _apply(frontend, (query, key, value, where, bias), scalars, options)


def _apply(frontend: Frontend, inputs: tuple[Any, ...], scalars: Scalars, options: tuple[int, ...]) -> Any:
    query, key, value = inputs[:3]
    results: tuple[str, ...] = ("y",)
    if getattr(query, "is_cuda", False):
        from halfmax.frontends.torch.fused_attention import by_vendor

        if (result := by_vendor(inputs, scalars, options)) is not None:
            return result
    elif hasattr(query, "requires_grad") and (
        query.requires_grad or getattr(key, "requires_grad", False) or getattr(value, "requires_grad", False)
    ):
        results = ("y", "unrounded", "logsumexp")
    return frontend.apply(ATTENTION, inputs, -1, scalars, results, None, None, True, options)[0]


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


def _check_shapes(*given: Any) -> None:
    query, key, value = [tuple(each) for each in given[:3]]
    where, bias = [None if each is None else tuple(each) for each in given[3:]]
    for name, shape in (("query", query), ("key", key), ("value", value)):
        if len(shape) < 2:
            raise ValueError(f"{name} has shape {shape}; accepted: (..., heads, length, size), or (length, size)")
    heads, key_heads, value_heads = [(1, *each)[-3] for each in (query, key, value)]
    if key[-1] != query[-1]:
        raise ValueError(f"key has shape {key}; its last size must be that of query, which has shape {query}")
    if (value_heads, value[-2]) != (key_heads, key[-2]):
        raise ValueError(f"value has shape {value}; it must have the heads and length of key, which has shape {key}")
    if heads != key_heads and (key_heads == 0 or heads % key_heads != 0):
        raise ValueError(f"key has {key_heads} heads; accepted: a divisor of the query's {heads} heads")
    batch = _broadcast([query[:-3], key[:-3], value[:-3]])
    for name, shape in (("key", key), ("value", value)):
        if not _broadcasts_to(shape[:-3], batch):
            raise ValueError(f"{name} has shape {shape}; its leading axes must broadcast with {batch}")
    scores = (*batch, heads, query[-2], key[-2])
    for name, mask in (("where", where), ("bias", bias)):
        if mask is not None and not _broadcasts_to(mask, scores):
            raise ValueError(f"{name} has shape {mask}; it must broadcast to the scores' shape, {scores}")


def _result_shapes(request: Request, shapes: dict[str, Shape]) -> dict[str, Shape]:
    """The gradient by the bias is summed to the bias's shape as it is made, apart from any axes that `vmap` added."""
    batch, mapped = _broadcast([each[:-3] for each in shapes.values()]), request.batch_axes
    rows = (*batch, *shapes["query"][-3:-1])
    y = (*rows, shapes["value"][-1])
    gradients = {"d" + name: (*batch, *shapes[name][-3:]) for name in ("query", "key", "value")}
    if "bias" in shapes:
        gradients["dbias"] = (*batch[:mapped], *shapes["bias"][mapped:])
    return {"y": y, "unrounded": y, "logsumexp": (*rows, 1), **gradients}


def _broadcast(shapes: list[Shape]) -> Shape:
    """On each axis, the first size that is not 1."""
    full = (1,) * max([len(each) for each in shapes])
    for shape in shapes:
        own = (1,) * (len(full) - len(shape)) + shape
        full = broadcast(full, own)
    return full


def _broadcasts_to(shape: Shape, full: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all([size == 1 or size == other for size, other in pairs])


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
        onnx_formula=partial(attention_blocks.forward, in_blocks=False),
        check=_check_shapes,
        result_shapes=_result_shapes,
    )
)
