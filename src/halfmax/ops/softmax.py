"""The public softmax family, and the thread count."""

from types import EllipsisType
from typing import Any

from halfmax.backends.cpu.runtime.thread_pool import POOL
from halfmax.core.arguments import Axis, alias
from halfmax.frontends import frontend_for


def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    where: Any = None,
    temperature: float = 1.0,
    dtype: Any = None,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dim: Axis | EllipsisType = ...,
) -> Any:
    """exp(x / temperature), normalised to sum to 1 along `axis`.

    Args:
        x: float16, bfloat16, float32 or float64 logits, in any layout. Lists, integers and booleans are
            computed as float64.
        axis: An int, a tuple of ints, or None for all axes. `dim` is another name for it.
        where: Booleans that broadcast to `x`. False leaves an element out, whatever it holds; its result is 0.
        temperature: A positive number that divides the logits, at no cost in time or accuracy.
        dtype: The result's format, as a name or a dtype. By default `out`'s, or else the input's.
        out: Where to write. It may be an input, or overlap one.
        alpha, beta: The result is `alpha * softmax + beta * out`. With `beta == 0`, `out` is never read.

    Returns:
        `out`, or a new array in the input's memory order. Each element is within 0.52 ULP of the exact value
        in a 16-bit format and within 6 ULP in a wider one. A row with NaN or +inf, or with nothing but -inf,
        gives NaN.
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    return frontend_for(x)("softmax", (x,), axis, where, dtype, out, temperature, alpha, beta, True)


def log_softmax(
    x: Any,
    axis: Axis = -1,
    *,
    where: Any = None,
    temperature: float = 1.0,
    dtype: Any = None,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dim: Axis | EllipsisType = ...,
) -> Any:
    """The logarithm of `softmax`, with the same arguments and bounds. What `where` leaves out gives -inf.

    The winning class keeps its tiny log-probability: for float32 [25, 0, 0] it is -2.7775888e-11, not 0.
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    return frontend_for(x)("log_softmax", (x,), axis, where, dtype, out, temperature, alpha, beta, True)


def logsumexp(
    x: Any,
    axis: Axis = None,
    *,
    where: Any = None,
    keepdims: bool = False,
    dtype: Any = None,
    b: Any = None,
    return_sign: bool = False,
    dim: Axis | EllipsisType = ...,
    keepdim: bool | EllipsisType = ...,
) -> Any:
    """log(sum(exp(x))) along `axis`, by default over the whole array, with no overflow on the way.

    `keepdims` (or `keepdim`) leaves the reduced axes in the result, with length 1. The other arguments are
    those of `softmax`. A row that is empty, wholly left out or all -inf gives -inf.

    With weights `b`, which broadcast with `x`, the sum is of `b * exp(x)`. A zero weight hides any `x`, and a
    negative sum gives NaN. With `return_sign`, the result is the pair (log(abs(sum)), sign(sum)).
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, None)
    keepdims = keepdims if keepdim is ... else alias("keepdim", keepdim, "keepdims", keepdims, False)
    apply, options = frontend_for(x), (axis, where, dtype, None, 1.0, 1.0, 0.0, bool(keepdims))
    if b is None:
        value = apply("logsumexp", (x,), *options)
    else:
        value = apply("weighted_log_magnitude" if return_sign else "weighted_logsumexp", (x, b), *options)
    return (value, apply("weighted_sign", (x, 1.0 if b is None else b), *options)) if return_sign else value


def softmax_backward(
    y: Any,
    dy: Any,
    axis: Axis = -1,
    *,
    where: Any = None,
    dtype: Any = None,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dim: Axis | EllipsisType = ...,
) -> Any:
    """y * (dy - sum(y * dy)): the gradient by the logits, given `y = softmax(x)` and the gradient `dy` by y.

    The other arguments are those of `softmax`. What `where` leaves out adds nothing and gets 0. If `y` and
    `dy` differ in format, the result has the narrowest that holds both.
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    return frontend_for(y)("softmax_backward", (y, dy), axis, where, dtype, out, 1.0, alpha, beta, True)


def log_softmax_backward(
    y: Any,
    dy: Any,
    axis: Axis = -1,
    *,
    where: Any = None,
    dtype: Any = None,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dim: Axis | EllipsisType = ...,
) -> Any:
    """dy - exp(y) * sum(dy): like `softmax_backward`, given `y = log_softmax(x)`."""
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    return frontend_for(y)("log_softmax_backward", (y, dy), axis, where, dtype, out, 1.0, alpha, beta, True)


def set_num_threads(n: int) -> None:
    """Let each call use up to `n` threads, its own included. Results do not depend on it."""
    POOL.set_threads(n)


def get_num_threads() -> int:
    """What `set_num_threads` set; by default the cores that this process may use, up to OMP_NUM_THREADS."""
    return POOL.threads
