"""Cross-entropy: the kernels of `row_losses`, and arithmetic on one number a row.

A row's loss is -(confidence * weight[target] * log_prob + cross) + z_loss * logsumexp**2. The factors and the
reduction are applied in the device's widest format, in an order that overflows only where the result does.
"""

import math
from types import EllipsisType
from typing import Any

from halfmax.core import loss_arguments
from halfmax.core.arguments import alias, format_name
from halfmax.core.array_types import ArrayT, Numbers, Reduction
from halfmax.core.declaration import Op, Operand, declare
from halfmax.core.formulas import Rows, pullback
from halfmax.core.loss_arguments import LARGEST_SCALE, LossOptions
from halfmax.core.scalars import Scalars
from halfmax.frontends import Frontend, frontend_for
from halfmax.frontends.symbolic import traceable
from halfmax.ops.row_losses import (
    INDEX,
    LOGITS,
    ROW_LOSSES,
    ROW_LOSSES_GRADIENT,
    ROW_LOSSES_WITH_CROSS,
    SOFT,
    WEIGHT,
    per_row,
)

OUTPUT_OF_REDUCTION = {"none": "row_loss", "sum": "total_loss", "mean": "mean_loss"}
STATISTICS = ("row_max", "rest", "mass", "mass_below")


@traceable
def cross_entropy(
    logits: ArrayT | Numbers,
    target: Any,
    axis: int = -1,
    *,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    dim: int | EllipsisType = ...,
) -> ArrayT:
    """The cross-entropy of softmax(logits) against `target`, with no temporary of the logits' size.

    Args:
        logits: float16, bfloat16, float32 or float64, in any layout. They are never written.
        target: Class indices of any integer type, in the logits' shape without `axis`; or probabilities, as floats
            in the logits' shape.
        axis: The classes' axis. It is the last by default, where PyTorch's is the second. `dim` is another name.
        weight: One number for each class. With class indices, the mean divides by the targets' total weight.
        ignore_index: A row with this target adds nothing and gets a zero gradient, whatever it holds.
        reduction: "mean", "sum", or "none" for one loss a row.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp**2` to each counted row.
        softcap: First maps the logits to `softcap * tanh(logits / softcap)`.

    Returns:
        float32, or float64 for float64 logits. The mean over no counted rows is NaN.

    Raises:
        IndexError: for a class index out of range. On a GPU or under `jax.jit`, that row's loss is NaN instead.

    >>> print(f"{hm.cross_entropy(np.float16([[8, 0]]), [0]):.4e}")
    3.3541e-04
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    options = LossOptions(ignore_index, reduction, label_smoothing, z_loss, softcap)
    return LossCall(frontend_for(logits), logits, target, axis, weight, options).loss()[0]


@traceable
def cross_entropy_and_grad(
    logits: ArrayT | Numbers,
    target: Any,
    axis: int = -1,
    *,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    grad_scale: Any = 1.0,
    grad_dtype: Any = None,
    dim: int | EllipsisType = ...,
) -> tuple[ArrayT, ArrayT]:
    """`cross_entropy`, and `grad_scale` times its gradient by the logits, with no need for autograd.

    The gradient is scaled before its one rounding to `grad_dtype`, by default the logits' format. With
    `reduction="none"` each row gets the gradient of its own loss, and `grad_scale` may hold one number a row.

    >>> hm.cross_entropy_and_grad(np.float16([[0, 0]]), [1], grad_scale=1024)[1]
    array([[ 512., -512.]], dtype=float16)
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    options = LossOptions(ignore_index, reduction, label_smoothing, z_loss, softcap)
    return LossCall(frontend_for(logits), logits, target, axis, weight, options).loss_and_grad(grad_scale, grad_dtype)


class LossCall:
    """The checked arguments of a cross-entropy. `classes` is given if the logits hold only some of them."""

    def __init__(
        self,
        frontend: Frontend,
        logits: Any,
        target: Any,
        axis: Any,
        weight: Any,
        options: LossOptions,
        classes: Any = None,
    ) -> None:
        self.frontend, options = frontend, options.checked()
        self.logits = logits = frontend.as_floats(logits, "logits", None)
        self.axis = axis = loss_arguments.class_axis(axis, logits.ndim)
        classes = logits.shape[axis] if classes is None else classes
        index = soft = None
        if loss_arguments.holds_probabilities(target, tuple(logits.shape), axis, options.ignore_index):
            soft = frontend.as_floats(target, "target", logits)
        else:
            index = frontend.as_index(target, "target", logits, axis, options.ignore_index)
        if weight is not None:
            weight = frontend.as_floats(weight, "weight", logits)
            loss_arguments.check_weight_shape(tuple(weight.shape), classes)
        self.inputs = (logits, soft, weight if classes else None, index)
        self.output = OUTPUT_OF_REDUCTION[options.reduction]
        self.statistics = STATISTICS if soft is not None or options.label_smoothing > 0 else STATISTICS[:2]
        if isinstance(classes, type(logits)):  # Under torch.jit.trace a size is a tensor, which divides in float32.
            classes = classes.double()
        self.scalars = Scalars(
            softcap=options.softcap or 0.0,
            confidence=1 - options.label_smoothing,
            smoothing=options.label_smoothing / max(classes, 1),
            z_loss=options.z_loss,
            ignore_index=options.ignore_index,
        )

    def loss(self, dtype: str | None = None) -> list[Any]:
        """The loss, and then the statistics in `dtype`."""
        results = (self.output, *self.statistics)
        loss, *statistics = self.frontend.apply(CROSS_ENTROPY, self.inputs, self.axis, self.scalars, results, dtype)
        if loss.dtype.itemsize == 8 and self.logits.dtype.itemsize < 8:
            loss = self.frontend.FRAMEWORK.cast(loss, self.frontend.FRAMEWORK.xp.float32)
        return [loss, *statistics]

    def loss_and_grad(self, scale: Any, dtype: Any) -> tuple[Any, Any]:
        frontend, logits, axis = self.frontend, self.logits, self.axis
        dtype = format_name(logits.dtype if dtype is None else dtype, "grad_dtype")
        if hasattr(scale, "shape") or isinstance(scale, list | tuple):
            scale = frontend.as_floats(scale, "grad_scale", logits)
            rows = (*logits.shape[:axis], *logits.shape[axis + 1 :]) if self.output == "row_loss" else ()
            loss_arguments.check_grad_scale_shape(tuple(scale.shape), rows)
        else:
            scale = loss_arguments.bounded(scale, "grad_scale", -LARGEST_SCALE, LARGEST_SCALE)
            scale = frontend.number(scale, frontend.FRAMEWORK.widest(logits), logits)
        loss, *statistics = self.loss("float64" if dtype == "float64" else None)
        given = {**dict(zip(self.statistics, statistics, strict=True)), "d" + self.output: scale}
        inputs = (*self.inputs, *[given.get(each.name) for each in CROSS_ENTROPY_GRADIENT.inputs[4:]])
        return loss, frontend.apply(CROSS_ENTROPY_GRADIENT, inputs, axis, self.scalars, ("dlogits",), dtype)[0]


class _Factors:
    """What the rows' losses are multiplied by, and what their sum is divided by.

    The weights are divided by the largest, so that no sum of them overflows. A weighted mean does not depend on
    that scale, and the other reductions get it back through `of_weights`.
    """

    def __init__(self, rows: Rows, output: str, weight: Any, index: Any, dtype: Any) -> None:
        xp, framework, (axis,) = rows.xp, rows.framework, rows.request.axes
        self.summed_axes = () if output == "row_loss" else tuple(range(rows.request.batch_axes, len(rows.shape)))
        self.row_count = math.prod([rows.shape[each] for each in self.summed_axes if each != axis])
        self.count: Any = self.row_count if output == "mean_loss" else 1
        self.kernel_weight: Any = None
        self.target_weight: Any = None
        self.of_weights = self.of_z_loss = 1.0
        if weight is not None:
            weight = framework.cast(weight, rows.widest)
            largest = framework.max(xp.abs(framework.stop_gradient(weight)), (axis,))
            self.of_weights = xp.where(xp.isfinite(largest) & (largest > 0), largest, 1.0)
            weight = weight / self.of_weights
            self.kernel_weight = framework.cast(weight, dtype)
        if index is None:
            return
        shares = index != rows.scalars.ignore_index
        if weight is not None:
            picked = framework.take_along_axis(weight, xp.clip(index, 0, weight.shape[axis] - 1), axis)
            shares = self.target_weight = xp.where(shares, picked, 0.0)
        if output == "mean_loss":
            self.count = framework.sum(shares, self.summed_axes)
            self.of_weights, self.of_z_loss = 1.0, 1 / self.of_weights


def _cross_entropy(rows: Rows, logits: Any, soft: Any, weight: Any, index: Any) -> dict[str, Any]:
    xp, scalars, (output, *statistics) = rows.xp, rows.scalars, rows.request.results
    has_cross = soft is not None or rows.uses("smoothing")
    # Differentiating the formula has no `gain` to keep its upstream gradients in range, so it needs the wider format.
    dtype = rows.widest if rows.run is None and (weight is not None or rows.uses("z_loss")) else rows.dtype
    factors = _Factors(rows, output, weight, index, dtype)
    wanted = (
        ("half_log_prob",) * (index is not None) + ("half_cross",) * has_cross + ("logsumexp",) * rows.uses("z_loss")
    )
    values = rows.call(
        ROW_LOSSES_WITH_CROSS if has_cross else ROW_LOSSES,
        (*wanted, *statistics),
        "float32" if dtype == xp.float32 else "float64",
        logits=logits,
        soft=soft,
        weight=factors.kernel_weight if has_cross else None,
        index=index,
    )
    wide = {name: rows.framework.cast(values[name], rows.widest) for name in wanted}

    halves = wide["half_cross" if index is None else "half_log_prob"]
    if index is not None and (has_cross or weight is not None):
        share = scalars.confidence * (1 if weight is None else factors.target_weight)
        halves = share * xp.where((share == 0) & (halves == -math.inf), 0.0, halves) + wide.get("half_cross", 0.0)
    # The mean of huge losses may be finite where their sum is not, so they are scaled down before they are added.
    shrink = 1 / max(factors.row_count, 1) if output == "mean_loss" else 1.0
    losses = halves * (-2 * shrink) if weight is None else halves * (factors.of_weights * shrink) * -2
    if rows.uses("z_loss"):
        losses = losses + ((scalars.z_loss * factors.of_z_loss * shrink) ** 0.5 * wide["logsumexp"]) ** 2
    total = losses + 0.0 if output == "row_loss" else rows.framework.sum(losses, factors.summed_axes)  # Never -0.
    return {**values, output: total / factors.count / shrink if output == "mean_loss" else total}


def _gradient_by_kernel(rows: Rows, logits: Any, soft: Any, weight: Any, index: Any, **saved: Any) -> dict[str, Any]:
    xp, scalars, cast, dtype = rows.xp, rows.scalars, rows.framework.cast, saved["rest"].dtype
    (output,) = [name for name in OUTPUT_OF_REDUCTION.values() if saved["d" + name] is not None]
    has_cross = saved["mass"] is not None
    factors = _Factors(rows, output, weight, index, dtype)
    upstream = cast(saved["d" + output], rows.widest) / factors.count

    # Each upstream gradient of the kernel is `upstream` times the one or two factors here.
    slopes = {"dcross": (-factors.of_weights, None)} if has_cross else {}
    if index is not None:
        slopes["dlog_prob"] = (-factors.of_weights * scalars.confidence, factors.target_weight)
    if rows.uses("z_loss"):
        logsumexp = cast(saved["row_max"], rows.widest) + xp.log1p(cast(saved["rest"], rows.widest))
        slopes["dlogsumexp"] = (2 * scalars.z_loss * factors.of_z_loss, logsumexp)
    inputs = {name: saved[name] for name in STATISTICS}
    if weight is not None or rows.uses("z_loss"):
        # Such a product may overflow where the gradient does not. The excess over 2**120 (in float32) becomes a gain.
        largest = float(xp.finfo(dtype).max)
        small = largest ** (-40 / 128)
        excess = sum(
            [abs(a * small) * abs((1 if b is None else b) * small) * abs(upstream * small) for a, b in slopes.values()]
        )
        inputs["gain"] = cast(xp.where(excess > 1, xp.clip(excess, 1.0, largest), 1.0), dtype)
        upstream = upstream / inputs["gain"]
    inputs |= {name: cast(upstream * a if b is None else upstream * a * b, dtype) for name, (a, b) in slopes.items()}
    inputs |= {"logits": logits, "soft": soft, "weight": factors.kernel_weight if has_cross else None, "index": index}
    return rows.call(ROW_LOSSES_GRADIENT, ("dlogits",), rows.request.dtype, **inputs)


LOSSES = (Operand("row_loss", per="row"), Operand("total_loss", per="call"), Operand("mean_loss", per="call"))
SCALARS = ("softcap", "confidence", "smoothing", "z_loss", "ignore_index")

CROSS_ENTROPY_GRADIENT = declare(
    Op(
        "cross_entropy_gradient",
        inputs=(
            LOGITS,
            SOFT,
            WEIGHT,
            INDEX._replace(kind="unchecked_index"),
            *per_row(*STATISTICS, optional=True),
            *[Operand("d" + each.name, each.per, optional=True, linear=True) for each in LOSSES],
        ),
        outputs=(Operand("dlogits"),),
        scalars=SCALARS,
        formula=pullback(_cross_entropy, "logits", "soft", "weight", "index"),
        kernel=_gradient_by_kernel,
    )
)
CROSS_ENTROPY = declare(
    Op(
        "cross_entropy",
        inputs=(LOGITS, SOFT, WEIGHT, INDEX),
        outputs=LOSSES,
        statistics=per_row(*STATISTICS),
        scalars=SCALARS,
        formula=_cross_entropy,
        kernel=_cross_entropy,
        gradient=CROSS_ENTROPY_GRADIENT,
        widens=True,
    )
)
