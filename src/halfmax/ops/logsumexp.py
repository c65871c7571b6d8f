"""logsumexp, plain or with weights."""

import math
from types import EllipsisType
from typing import Any, Literal, overload

from halfmax.core.arguments import Axis, alias
from halfmax.core.array_types import ArrayT, Numbers
from halfmax.core.declaration import WHERE, Op, Operand, declare
from halfmax.core.formulas import Rows, pullback
from halfmax.core.scalars import LN2_HIGH, LN2_LOW, row_scalars
from halfmax.frontends import frontend_for
from halfmax.frontends.symbolic import traceable
from halfmax.ops.softmax import BIAS, DBIAS, DX, X, biased, normalised


@overload
def logsumexp(
    x: ArrayT | Numbers, axis: Axis = None, *, return_sign: Literal[False] = False, **options: Any
) -> ArrayT: ...
@overload
def logsumexp(
    x: ArrayT | Numbers, axis: Axis = None, *, return_sign: Literal[True], **options: Any
) -> tuple[ArrayT, ArrayT]: ...
@overload
def logsumexp(x: Any, axis: Axis = None, *, return_sign: bool, **options: Any) -> Any: ...
@traceable  # type: ignore[misc]
def logsumexp(
    x: Any,
    axis: Axis = None,
    *,
    where: Any = None,
    bias: Any = None,
    temperature: float = 1.0,
    keepdims: bool = False,
    dtype: Any = None,
    b: Any = None,
    return_sign: bool = False,
    dim: Axis | EllipsisType = ...,
    keepdim: bool | EllipsisType = ...,
) -> Any:
    """log(sum(exp(x / temperature + bias))) along `axis`, by default over the whole array, with no overflow.

    `keepdims` (or `keepdim`) leaves the reduced axes in the result, with length 1. The other arguments are
    those of `softmax`. A row that is empty, wholly left out or all -inf gives -inf, and a zero gradient.

    With weights `b`, which broadcast with `x`, the sum is of `b * exp(x)`. A zero weight hides any `x`, and a
    negative sum gives NaN. With `return_sign`, the result is the pair (log(abs(sum)), sign(sum)).

    >>> hm.logsumexp(np.zeros(70_000, "float16"))
    np.float16(11.16)

    A matrix product in the log domain:

    >>> a, b = np.log([[1, 2]]), np.log([[3, 4], [5, 6]])
    >>> np.exp(hm.logsumexp(a[:, :, None], 1, bias=b)).round()
    array([[13., 16.]])
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, None)
    keepdims = bool(keepdims if keepdim is ... else alias("keepdim", keepdim, "keepdims", keepdims, False))
    apply, scalars = frontend_for(x).apply, row_scalars(temperature, 1.0, 0.0)
    if b is None and not return_sign:
        return apply(LOGSUMEXP, (x, bias, where), axis, scalars, ("y",), dtype, None, keepdims)[0]
    inputs, results = (x, 1.0 if b is None else b, bias, where), ("log_magnitude", "sign") if return_sign else ("y",)
    values = apply(WEIGHTED_LOGSUMEXP, inputs, axis, scalars, results, dtype, None, keepdims)
    return tuple(values) if return_sign else values[0]


def _logsumexp(rows: Rows, x: Any, bias: Any, where: Any) -> dict[str, Any]:
    return {"y": normalised(rows, rows.read(x), bias, allow_empty=True).logsumexp}


def _weighted_logsumexp(rows: Rows, x: Any, b: Any, bias: Any, where: Any) -> dict[str, Any]:
    """The sum is of b * exp(x - max) / 2**k, where the whole number k brings its largest term near 1."""
    xp, b, (x, temperature) = rows.xp, rows.read(b), biased(rows, rows.read(x), bias)

    def finite_max(values: Any) -> Any:
        largest = rows.max(xp.where(b == 0, -math.inf, values))
        return xp.where(xp.isfinite(largest), largest, 0.0)

    # A zero weight hides any x. Beside a finite x it still has a derivative, which is exp(x - result).
    x = rows.masked(xp.where((b == 0) & ~xp.isfinite(x), -math.inf, x), -math.inf)
    row_max = finite_max(x)
    gaps = (x / 2 - row_max / 2) / (temperature / 2)
    k = xp.round(finite_max(gaps + xp.log(xp.abs(rows.framework.stop_gradient(b)))) / math.log(2))
    exponents = (gaps - k * LN2_HIGH) - k * LN2_LOW
    # The exponential alone may leave the format's range where its product with b does not, so it comes in two factors.
    limit = 0.9 * math.log(float(xp.finfo(rows.dtype).max))
    first = xp.where(exponents > limit, limit, xp.where(exponents < -limit, -limit, exponents))
    second = xp.where((exponents - first > limit) & (b == 0), limit, exponents - first)
    total = rows.sum(b * xp.exp(first) * rows.exp(second))

    def logarithm(value: Any) -> Any:
        fraction = xp.log(xp.where(value == 0, 1.0, value))
        return xp.where(value == 0, -math.inf, row_max / temperature + (k * LN2_HIGH + (k * LN2_LOW + fraction)))

    sign = xp.where(total == total, xp.sign(total), math.nan)
    return {"y": logarithm(total), "log_magnitude": logarithm(xp.abs(total)), "sign": sign}


LOGSUMEXP_GRADIENT = declare(
    Op(
        "logsumexp_gradient",
        inputs=(X, BIAS, WHERE, Operand("dy", per="row", linear=True)),
        outputs=(DX, DBIAS),
        scalars=("temperature",),
        formula=pullback(_logsumexp, "x", "bias", "where"),
        kernel="logsumexp.LogSumExpGradient",
        reuses_terms=True,
    )
)
LOGSUMEXP = declare(
    Op(
        "logsumexp",
        inputs=(X, BIAS, WHERE),
        outputs=(Operand("y", per="row"),),
        scalars=("temperature",),
        formula=_logsumexp,
        kernel="logsumexp.LogSumExp",
        gradient=LOGSUMEXP_GRADIENT,
    )
)
WEIGHTED_LOGSUMEXP = declare(
    Op(
        "weighted_logsumexp",
        inputs=(X, Operand("b", broadcasts=True), BIAS, WHERE),
        outputs=(Operand("y", per="row"), Operand("log_magnitude", per="row"), Operand("sign", per="row")),
        scalars=("temperature",),
        formula=_weighted_logsumexp,
        kernel="logsumexp.WeightedLogSumExp",
    )
)
