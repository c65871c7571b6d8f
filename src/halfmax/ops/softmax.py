"""Softmax and log-softmax, with their backward ops and the gradient ops that autograd calls."""

import math
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple

from halfmax.core.arguments import Axis, alias
from halfmax.core.array_types import ArrayT, Numbers
from halfmax.core.declaration import WHERE, Op, Operand, declare
from halfmax.core.formulas import Rows, pullback
from halfmax.core.scalars import row_scalars
from halfmax.frontends import frontend_for
from halfmax.frontends.symbolic import traceable


@traceable
def softmax(
    x: ArrayT | Numbers,
    axis: Axis = -1,
    *,
    where: Any = None,
    bias: Any = None,
    temperature: float = 1.0,
    dtype: Any = None,
    out: ArrayT | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dim: Axis | EllipsisType = ...,
) -> ArrayT:
    """exp(x / temperature + bias), normalised to sum to 1 along `axis`.

    Args:
        x: float16, bfloat16, float32 or float64 logits, in any layout. Lists, integers and booleans are
            computed as float64.
        axis: An int, a tuple of ints, or None for all axes. `dim` is another name for it.
        where: Booleans that broadcast to `x`. False leaves an element out, whatever it holds; its result is 0.
        bias: Numbers that are added after the temperature. `x` and `bias` broadcast with each other, and their sum
            is never stored. It is rounded once, to float32 or wider, which adds to the error.
        temperature: A positive number that divides the logits, at no cost in accuracy.
        dtype: The result's format, as a name or a dtype. By default `out`'s, or else the inputs'.
        out: Where to write. It may be an input, or overlap one.
        alpha, beta: The result is `alpha * softmax + beta * out`. With `beta == 0`, `out` is never read.

    Returns:
        `out`, or a new array in the input's memory order. Each element is within 0.52 ULP of the exact value
        in a 16-bit format and within 6 ULP in a wider one. A row with NaN or +inf, or with nothing but -inf,
        gives NaN.

    >>> hm.softmax(np.float16([0, 0, 7]), where=[True, True, False])
    array([0.5, 0.5, 0. ], dtype=float16)
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    scalars = row_scalars(temperature, alpha, beta)
    return frontend_for(x).apply(SOFTMAX, (x, bias, where), axis, scalars, ("y",), dtype, out)[0]


@traceable
def log_softmax(
    x: ArrayT | Numbers,
    axis: Axis = -1,
    *,
    where: Any = None,
    bias: Any = None,
    temperature: float = 1.0,
    dtype: Any = None,
    out: ArrayT | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dim: Axis | EllipsisType = ...,
) -> ArrayT:
    """The logarithm of `softmax`, with the same arguments and bounds. What `where` leaves out gives -inf.

    The winning class keeps its tiny log-probability:

    >>> print(f"{hm.log_softmax(np.float32([25, 0, 0]))[0]:.5}")
    -2.7776e-11
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    scalars = row_scalars(temperature, alpha, beta)
    return frontend_for(x).apply(LOG_SOFTMAX, (x, bias, where), axis, scalars, ("y",), dtype, out)[0]


@traceable
def softmax_backward(
    y: ArrayT | Numbers,
    dy: Any,
    axis: Axis = -1,
    *,
    where: Any = None,
    dtype: Any = None,
    out: ArrayT | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dim: Axis | EllipsisType = ...,
) -> ArrayT:
    """y * (dy - sum(y * dy)): the gradient by the logits, given `y = softmax(x)` and the gradient `dy` by y.

    The other arguments are those of `softmax`. What `where` leaves out adds nothing and gets 0. If `y` and
    `dy` differ in format, the result has the narrowest that holds both.

    >>> hm.softmax_backward([0.25, 0.75], [1, 0])
    array([ 0.1875, -0.1875])
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    scalars = row_scalars(1.0, alpha, beta)
    return frontend_for(y).apply(SOFTMAX_BACKWARD, (y, dy, where), axis, scalars, ("dx",), dtype, out)[0]


@traceable
def log_softmax_backward(
    y: ArrayT | Numbers,
    dy: Any,
    axis: Axis = -1,
    *,
    where: Any = None,
    dtype: Any = None,
    out: ArrayT | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dim: Axis | EllipsisType = ...,
) -> ArrayT:
    """dy - exp(y) * sum(dy): like `softmax_backward`, given `y = log_softmax(x)`.

    >>> hm.log_softmax_backward(np.log([0.25, 0.75]), [1, 0])
    array([ 0.75, -0.75])
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    scalars = row_scalars(1.0, alpha, beta)
    return frontend_for(y).apply(LOG_SOFTMAX_BACKWARD, (y, dy, where), axis, scalars, ("dx",), dtype, out)[0]


class Normalised(NamedTuple):
    """The pieces of a softmax of z = x / temperature + bias, which the formulas of several ops use."""

    half_gaps: Any
    """(z - max(z)) / 2, which is finite even where the whole difference would overflow."""
    exps: Any
    """exp(z - max(z))."""
    rest: Any
    """sum(exps) - 1."""
    logsumexp: Any

    def probabilities(self) -> Any:
        return self.exps / (1 + self.rest)

    def half_log_probabilities(self, xp: Any) -> Any:
        return self.half_gaps - xp.log1p(self.rest) / 2


def biased(rows: Rows, x: Any, bias: Any) -> tuple[Any, Any]:
    """w and t with w / t = x / temperature + bias. Neither overflows."""
    temperature = rows.temperature()
    if bias is None:
        return x, temperature
    divisor = rows.xp.maximum(temperature, 1) if hasattr(temperature, "dtype") else max(temperature, 1)
    t = temperature / divisor / 2
    return x / divisor / 2 + rows.read(bias) * t, t


def normalised(rows: Rows, x: Any, bias: Any = None, allow_empty: bool = False) -> Normalised:
    """Of logits that `rows.read` gave. A row of nothing but -inf is NaN, unless `allow_empty` is set."""
    x, temperature = biased(rows, x, bias)
    xp, row_max = rows.xp, rows.max(x)
    is_empty = row_max == -math.inf
    is_allowed = is_empty if allow_empty else rows.sum(xp.ones_like(x)) == 0
    # log1p(exp(inf)) is inf, with the NaN derivative that the kernels give for a row with +inf.
    infinity = xp.log1p(xp.exp(rows.sum(xp.where(x == math.inf, x, 0.0))))
    # Multiplying an invalid row by NaN makes its derivatives NaN too. It is computed, since XLA's exp miscompiles a
    # constant NaN.
    x = x * xp.where(is_allowed, 1.0, 1 + (row_max - row_max))
    shift = xp.where(is_empty, 0.0, row_max)

    # If a class has p > 1/2, the shift is its logit (not detached), and its x - shift the constant 0. Its gradient is
    # then minus the sum of the others', and not a difference of two nearly equal terms.
    total = rows.sum(xp.exp((rows.framework.stop_gradient(x) / 2 - shift / 2) / (temperature / 2)))
    has_winner = ~is_empty & (total < 2)
    is_winner = has_winner & (x == row_max)
    shift = xp.where(has_winner, rows.sum(xp.where(is_winner, x, 0.0)), shift)
    half_gaps = xp.where(is_winner, 0.0, x / 2 - shift / 2) / temperature
    exps = rows.exp(rows.masked(2 * half_gaps, -math.inf))
    others = rows.sum(xp.where(is_winner, 0.0, exps))
    rest = xp.where(has_winner | is_empty, others, others - 1)
    logsumexp = xp.where(row_max == math.inf, infinity, shift / temperature + xp.log1p(rest))
    return Normalised(half_gaps, exps, rest, xp.where(is_empty, -math.inf, logsumexp))


def _softmax(rows: Rows, x: Any, bias: Any, where: Any) -> dict[str, Any]:
    return {"y": rows.masked(normalised(rows, rows.read(x), bias).probabilities(), 0.0)}


def _log_softmax(rows: Rows, x: Any, bias: Any, where: Any) -> dict[str, Any]:
    return {"y": rows.masked(2 * normalised(rows, rows.read(x), bias).half_log_probabilities(rows.xp), -math.inf)}


def _for_onnx(is_log: bool, rows: Rows, x: Any, bias: Any, where: Any) -> dict[str, Any]:
    """ONNX's Softmax and LogSoftmax operators take one axis."""
    if len(rows.request.axes) != 1:
        return (_log_softmax if is_log else _softmax)(rows, x, bias, where)
    z = rows.read(x) / rows.temperature() if rows.uses("temperature") else rows.read(x)
    z = rows.masked(z if bias is None else z + rows.read(bias), -math.inf)
    y = (rows.xp.log_softmax if is_log else rows.xp.softmax)(z, rows.request.axes[0])
    return {"y": rows.masked(y, -math.inf if is_log else 0.0)}


def _softmax_backward(rows: Rows, y: Any, dy: Any, where: Any) -> dict[str, Any]:
    y, dy = rows.read(y), rows.read(dy)
    return {"dx": rows.masked(y * (dy - rows.sum(y * dy)), 0.0)}


def _log_softmax_backward(rows: Rows, y: Any, dy: Any, where: Any) -> dict[str, Any]:
    y, dy = rows.read(y), rows.read(dy)
    return {"dx": rows.masked(dy - rows.xp.exp(y) * rows.sum(dy), 0.0)}


def _softmax_gradient(rows: Rows, y: Any, dy: Any, where: Any) -> dict[str, Any]:
    """Subtracts the dominant class's dy from every dy. That leaves the gradient the same, but avoids cancellation."""
    xp, dy = rows.xp, rows.read(dy)
    is_winner = rows.read(y) > 0.6  # Not 0.5, which two rounded probabilities could both exceed.
    centred = xp.where(is_winner, 0.0, dy - rows.sum(xp.where(is_winner, dy, 0.0)))
    by_z = _softmax_backward(rows, y, centred, where)["dx"]
    return {"dx": by_z / rows.temperature(), "dbias": by_z}


X, Y, DY = Operand("x"), Operand("y"), Operand("dy", linear=True)
BIAS = Operand("bias", optional=True, broadcasts=True)
DX, DBIAS = Operand("dx"), Operand("dbias")

SOFTMAX_GRADIENT = declare(
    Op(
        "softmax_gradient",
        inputs=(Y, DY, WHERE),
        outputs=(DX, DBIAS),
        scalars=("temperature",),
        formula=_softmax_gradient,
        kernel="softmax.SoftmaxGradient",
    )
)
SOFTMAX = declare(
    Op(
        "softmax",
        inputs=(X, BIAS, WHERE),
        outputs=(Y,),
        scalars=("temperature", "alpha"),
        formula=_softmax,
        onnx_formula=partial(_for_onnx, False),
        kernel="softmax.Softmax",
        reuses_terms=True,
        gradient=SOFTMAX_GRADIENT,
    )
)

# This op recomputes p from x, since the exp of a log-probability that was rounded to bfloat16 can be 6% off.
LOG_SOFTMAX_GRADIENT = declare(
    Op(
        "log_softmax_gradient",
        inputs=(X, DY, BIAS, WHERE),
        outputs=(DX, DBIAS),
        scalars=("temperature",),
        formula=pullback(_log_softmax, "x", "bias", "where"),
        kernel="softmax.LogSoftmaxGradient",
        reuses_terms=True,
    )
)
LOG_SOFTMAX = declare(
    Op(
        "log_softmax",
        inputs=(X, BIAS, WHERE),
        outputs=(Y,),
        scalars=("temperature", "alpha"),
        formula=_log_softmax,
        onnx_formula=partial(_for_onnx, True),
        kernel="softmax.LogSoftmax",
        gradient=LOG_SOFTMAX_GRADIENT,
    )
)

SOFTMAX_BACKWARD = declare(
    Op(
        "softmax_backward",
        inputs=(Y, DY, WHERE),
        outputs=(DX,),
        scalars=("alpha",),
        formula=_softmax_backward,
        kernel="softmax.SoftmaxBackward",
    )
)
LOG_SOFTMAX_BACKWARD = declare(
    Op(
        "log_softmax_backward",
        inputs=(Y, DY, WHERE),
        outputs=(DX,),
        scalars=("alpha",),
        formula=_log_softmax_backward,
        kernel="softmax.LogSoftmaxBackward",
    )
)
