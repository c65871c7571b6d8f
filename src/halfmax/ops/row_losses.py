"""Log-probabilities and entropy, and the per-row losses from which cross-entropy is made.

With z = softcap * tanh(logits / softcap), p = softmax(z / temperature) and
q = (confidence * soft + smoothing) * weight, one reading of the logits gives these outputs:

    log_prob     log(p[index])
    entropy      -sum(p * log(p))
    cross        sum(q * log(p))
    logsumexp    of z / temperature

It also gives these statistics, with which the gradient needs no sum of its own:

    row_max      max(z)
    rest         sum(exp((z - row_max) / temperature)) - 1
    mean_depth   sum(p * (row_max - z) / temperature), for entropy
    mass         sum(q), for cross
    mass_below   the part of that sum where z < row_max

half_log_prob and half_cross are half of log_prob and cross, and stay finite where those overflow.

A row whose index is `ignore_index` has results and a gradient of 0. Any other index out of range makes the row's
outputs and `rest` NaN. To the gradient op it only means that the target is not in this row, as on another rank's shard.
"""

import math
from dataclasses import replace
from types import EllipsisType
from typing import Any

from halfmax.core import loss_arguments
from halfmax.core.arguments import alias
from halfmax.core.array_types import ArrayT, Numbers
from halfmax.core.declaration import Op, Operand, declare
from halfmax.core.formulas import Rows, pullback
from halfmax.core.scalars import Scalars
from halfmax.frontends import Frontend, frontend_for
from halfmax.frontends.symbolic import traceable
from halfmax.ops.softmax import normalised


@traceable
def log_prob(
    logits: ArrayT | Numbers,
    index: Any,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    dim: int | EllipsisType = ...,
) -> ArrayT:
    """log_softmax(logits / temperature) at each row's `index`, and 0 where that is `ignore_index`.

    `softcap` applies before `temperature`. The other arguments, the formats and the errors are `cross_entropy`'s.

    >>> hm.log_prob(np.float16([[0, 0], [3, 4]]), [1, -100]).round(3)
    array([-0.693,  0.   ], dtype=float32)
    """
    options = (temperature, softcap, ignore_index, dim)
    return row_losses(frontend_for(logits), ("log_prob",), logits, index, axis, *options)[0]


@traceable
def entropy(
    logits: ArrayT | Numbers,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    dim: int | EllipsisType = ...,
) -> ArrayT:
    """-sum(p * log(p)) for p = softmax(logits / temperature), in nats. A class at -inf adds nothing.

    >>> hm.entropy([[0, 0, -np.inf]])
    array([0.69314718])
    """
    return row_losses(frontend_for(logits), ("entropy",), logits, None, axis, temperature, softcap, -100, dim)[0]


@traceable
def log_prob_and_entropy(
    logits: ArrayT | Numbers,
    index: Any,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    dim: int | EllipsisType = ...,
) -> tuple[ArrayT, ArrayT]:
    """`log_prob` and `entropy` from one reading of the logits. Both are 0 for an ignored row.

    >>> hm.log_prob_and_entropy([[0, 0, 0, 0]], [2])
    (array([-1.38629436]), array([1.38629436]))
    """
    options = (temperature, softcap, ignore_index, dim)
    return row_losses(frontend_for(logits), ("log_prob", "entropy"), logits, index, axis, *options)


def row_losses(
    frontend: Frontend,
    outputs: tuple[str, ...],
    logits: Any,
    index: Any,
    axis: Any,
    temperature: Any = 1.0,
    softcap: Any = None,
    ignore_index: Any = -100,
    dim: Any = ...,
) -> Any:
    """The three functions above, through any front end."""
    logits = frontend.as_floats(logits, "logits", None)
    axis = loss_arguments.class_axis(axis if dim is ... else alias("dim", dim, "axis", axis, -1), logits.ndim)
    scalars = Scalars(
        temperature=loss_arguments.divisor(temperature, "temperature"),
        softcap=0.0 if softcap is None else loss_arguments.divisor(softcap, "softcap"),
        ignore_index=loss_arguments.ignored_index(ignore_index),
    )
    if "log_prob" in outputs:
        index = frontend.as_index(index, "index", logits, axis, scalars.ignore_index)
    op, statistics = (ROW_LOSSES_WITH_ENTROPY, ("mean_depth",)) if "entropy" in outputs else (ROW_LOSSES, ())
    results = frontend.apply(op, (logits, None, None, index), axis, scalars, (*outputs, "row_max", "rest", *statistics))
    return tuple(results[: len(outputs)])


def _row_losses(rows: Rows, logits: Any, soft: Any, weight: Any, index: Any) -> dict[str, Any]:
    xp, scalars, wanted, z = rows.xp, rows.scalars, rows.request.results, rows.read(logits)
    (axis,) = rows.request.axes
    if index is not None:
        is_counted = index != scalars.ignore_index
        is_stray = is_counted & ((index < 0) | (index >= z.shape[axis]))
        nan_if_stray = xp.where(is_stray, math.nan, xp.ones_like(index, dtype=rows.dtype))
        z = xp.where(is_counted, z, 0.0) * nan_if_stray  # As a factor, NaN reaches the gradient too.
    if rows.uses("softcap"):
        z = _capped(rows, z)
    softmax = normalised(rows, z)
    half_log_p = softmax.half_log_probabilities(xp)

    values = {}
    if "logsumexp" in wanted:  # Unlike the others, it is -inf and not NaN for a row of nothing but -inf.
        values["logsumexp"] = normalised(rows, z, allow_empty=True).logsumexp
    if index is not None:
        classes = rows.framework.arange(z.shape[axis], z).reshape((-1,) + (1,) * (z.ndim - axis - 1))
        values["half_log_prob"] = rows.sum(xp.where(index == classes, half_log_p, 0.0))
        values["log_prob"] = 2 * values["half_log_prob"]
    if "entropy" in wanted:
        depths = -2 * xp.where(softmax.exps == 0, 0.0, softmax.half_gaps)
        values["entropy"] = xp.log1p(softmax.rest) + rows.sum(softmax.probabilities() * depths)
    if "cross" in wanted or "half_cross" in wanted:
        q = scalars.smoothing if soft is None else scalars.confidence * rows.read(soft) + scalars.smoothing
        q = q if weight is None else q * rows.read(weight)
        values["half_cross"] = rows.sum(q * xp.where((q == 0) & (half_log_p == -math.inf), 0.0, half_log_p))
        values["cross"] = 2 * values["half_cross"]
    if index is None:
        return values
    return {name: xp.where(is_counted, each * nan_if_stray, 0.0) for name, each in values.items()}


def _capped(rows: Rows, x: Any) -> Any:
    """softcap * tanh(x / softcap). Frameworks take the slope as 1 - tanh**2, which cancels where tanh nears 1."""
    xp, softcap = rows.xp, rows.scalars.softcap
    angle = x / softcap
    decay = rows.exp(-2 * xp.abs(angle))
    saturating = xp.sign(angle) * (1 - 2 * decay / (1 + decay))
    return softcap * xp.where(xp.abs(angle) < 1, xp.tanh(angle), saturating)


def per_row(*names: str, optional: bool = False, linear: bool = False) -> tuple[Operand, ...]:
    return tuple([Operand(name, per="row", optional=optional, linear=linear) for name in names])


LOGITS, SOFT = Operand("logits"), Operand("soft", optional=True)
WEIGHT = Operand("weight", per="class", optional=True)
INDEX = Operand("index", per="row", kind="index", optional=True)
SCALARS = ("temperature", "softcap", "confidence", "smoothing", "ignore_index")

ROW_LOSSES_GRADIENT = declare(
    Op(
        "row_losses_gradient",
        inputs=(
            LOGITS,
            SOFT,
            WEIGHT,
            INDEX._replace(kind="unchecked_index"),
            *per_row("row_max", "rest"),
            *per_row("mean_depth", "mass", "mass_below", optional=True),
            *per_row("dlog_prob", "dentropy", "dcross", "dlogsumexp", optional=True, linear=True),
            # `gain` multiplies the result last, so an upstream gradient that would overflow can be divided by it.
            *per_row("gain", optional=True),
        ),
        outputs=(Operand("dlogits"),),
        scalars=SCALARS,
        formula=pullback(_row_losses, "logits", "soft", "weight", "index"),
        kernel="row_losses_gradient.RowLossesGradient",
        has_sums=False,
    )
)
ROW_LOSSES = declare(
    Op(
        "row_losses",
        inputs=(LOGITS, SOFT, WEIGHT, INDEX),
        outputs=per_row("log_prob", "entropy", "cross", "logsumexp"),
        statistics=per_row("half_log_prob", "half_cross", "row_max", "rest", "mean_depth", "mass", "mass_below"),
        scalars=SCALARS,
        formula=_row_losses,
        kernel="row_losses.RowLosses",
        gradient=ROW_LOSSES_GRADIENT,
        widens=True,
    )
)
# Entropy and cross each need further sums, and so a kernel of their own. No call wants both.
ROW_LOSSES_WITH_ENTROPY = declare(
    replace(ROW_LOSSES, name="row_losses_with_entropy", kernel="row_losses.RowLossesWithEntropy")
)
ROW_LOSSES_WITH_CROSS = declare(
    replace(ROW_LOSSES, name="row_losses_with_cross", kernel="row_losses.RowLossesWithCross")
)
