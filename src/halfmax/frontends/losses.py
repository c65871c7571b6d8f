"""The losses, made of `halfmax.scores` and arithmetic on one number a row. It must stay simple enough for Dynamo."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from halfmax.core import loss_arguments
from halfmax.core.loss_arguments import LossOptions
from halfmax.core.old_scores import ScoreRequest
from halfmax.frontends.formulas import Framework
from halfmax.frontends.requests import format_name


class Scorer(Protocol):
    """What each front end's `scores` module provides."""

    FRAMEWORK: Framework

    def as_floats(self, values: Any, argument: str, logits: Any) -> Any:
        """As an array in one of the kernels' formats, beside the logits."""

    def as_index(self, values: Any, argument: str, logits: Any, classes: int, ignore_index: int) -> Any:
        """As an int32 or int64 array, beside the logits."""

    def widest(self, logits: Any) -> Any:
        """The widest float dtype of their device."""

    def run(self, function: Callable[..., Any], scorer: "Scorer", settings: Any, *arrays: Any) -> Any:
        """function(scorer, settings, *arrays), in the way that suits the library."""

    def scores(self, request: ScoreRequest, inputs: "Inputs") -> Sequence[Any]:
        """`request.results`, of which the scores are differentiable."""

    def gradient(self, request: ScoreRequest, inputs: "Inputs", per_row: Sequence[Any], dtype: str) -> Any:
        """By the logits. `per_row` holds the statistics and then each score's upstream gradient."""


class Inputs(NamedTuple):
    logits: Any
    index: Any
    soft: Any
    weight: Any


class Loss(NamedTuple):
    """A cross-entropy's settings."""

    request: ScoreRequest
    options: LossOptions
    dtype: str
    grad_dtype: str | None


def scores(
    scorer: Scorer,
    wanted: tuple[str, ...],
    logits: Any,
    index: Any,
    axis: Any,
    temperature: Any,
    softcap: Any,
    ignore_index: Any,
) -> tuple[Any, ...]:
    logits = scorer.as_floats(logits, "logits", logits)
    request = _score_request(wanted, logits, axis, temperature, softcap, ignore_index)
    if "log_prob" in wanted:
        index = _checked_index(scorer, request, logits, index, "index", logits.shape[request.axis])
    return scorer.run(_wanted_scores, scorer, request, logits, index)


def cross_entropy(
    scorer: Scorer,
    logits: Any,
    target: Any,
    axis: Any,
    weight: Any,
    options: LossOptions,
    grad: tuple[Any, Any] | None,
    classes: int | None = None,
) -> Any:
    """`grad` is the gradient's scale and dtype, if it is wanted. `classes` is given if the logits hold only some."""
    logits = scorer.as_floats(logits, "logits", logits)
    loss, inputs = _checked_loss(scorer, logits, target, axis, weight, options, classes)
    if grad is None:
        return scorer.run(_loss, scorer, loss, inputs)
    scale, grad_dtype = grad
    grad_dtype = format_name(logits.dtype if grad_dtype is None else grad_dtype, "grad_dtype")
    request = loss.request._replace(dtype="float64") if grad_dtype == "float64" else loss.request
    if hasattr(scale, "shape") or isinstance(scale, list | tuple):
        scale = scorer.as_floats(scale, "grad_scale", logits)
        rows = request.per_row(logits.shape) if options.reduction == "none" else ()
        loss_arguments.check_grad_scale_shape(tuple(scale.shape), rows)
    else:
        scale = loss_arguments.bounded(scale, "grad_scale", -loss_arguments.LARGEST_SCALE, loss_arguments.LARGEST_SCALE)
    return scorer.run(_loss_and_grad, scorer, Loss(request, loss.options, loss.dtype, grad_dtype), inputs, scale)


def _score_request(
    wanted: tuple[str, ...], logits: Any, axis: Any, temperature: Any, softcap: Any, ignore_index: Any
) -> ScoreRequest:
    return ScoreRequest(
        loss_arguments.class_axis(axis, logits.ndim),
        wanted,
        loss_arguments.divisor(temperature, "temperature"),
        0.0 if softcap is None else loss_arguments.divisor(softcap, "softcap"),
        loss_arguments.ignored_index(ignore_index),
        1.0,
        0.0,
        _wide_format(logits),
    )


def _checked_index(scorer: Scorer, request: ScoreRequest, logits: Any, values: Any, argument: str, classes: int) -> Any:
    index = scorer.as_index(values, argument, logits, classes, request.ignore_index)
    loss_arguments.check_index_shape(argument, tuple(index.shape), tuple(logits.shape), request.axis)
    return index


def _checked_loss(
    scorer: Scorer, logits: Any, target: Any, axis: Any, weight: Any, options: LossOptions, classes: int | None
) -> tuple[Loss, Inputs]:
    options = options.checked()
    request = _score_request((), logits, axis, 1.0, options.softcap, options.ignore_index)
    classes = logits.shape[request.axis] if classes is None else classes
    index = soft = None
    if loss_arguments.rank_of(target, "target") == logits.ndim:
        soft = scorer.as_floats(target, "target", logits)
        loss_arguments.check_soft_target(tuple(soft.shape), tuple(logits.shape), request.axis, request.ignore_index)
    else:
        index = _checked_index(scorer, request, logits, target, "target", classes)
    if weight is not None:
        weight = scorer.as_floats(weight, "weight", logits)
        loss_arguments.check_weight_shape(tuple(weight.shape), classes)
    smoothing = options.label_smoothing
    wanted: tuple[str, ...] = ("log_prob",) if soft is None else ()
    if soft is not None or smoothing > 0:
        wanted += ("cross",)
    if options.z_loss != 0:
        wanted += ("logsumexp",)
    dtype = request.dtype if soft is None or request.dtype == "float64" else _wide_format(soft)
    full = request._replace(wanted=wanted, keep=1 - smoothing, spread=smoothing / max(classes, 1), dtype=dtype)
    return Loss(full, options, request.dtype, None), Inputs(logits, index, soft, weight if classes else None)


class RowLosses:
    """How a row's scores make up its loss, and the rows' losses the result."""

    def __init__(self, scorer: Scorer, loss: Loss, inputs: Inputs) -> None:
        xp, self.cast = scorer.FRAMEWORK.xp, scorer.FRAMEWORK.cast
        self.xp, self.loss, self.wide = xp, loss, scorer.widest(inputs.logits)
        self.dtype = getattr(xp, loss.request.dtype)
        self.shape = loss.request.per_row(inputs.logits.shape)
        index, weight = inputs.index, None if inputs.weight is None else self.cast(inputs.weight, self.dtype)
        self.inputs = Inputs(inputs.logits, index, inputs.soft, weight if "cross" in loss.request.wanted else None)
        self.target_weight = None
        if index is not None and weight is not None:
            in_range = xp.clip(index, 0, weight.shape[0] - 1)
            self.target_weight = xp.where(
                index == loss.request.ignore_index, 0.0, weight[in_range.reshape(-1)].reshape(self.shape)
            )
        self.count = self._count() if loss.options.reduction == "mean" else 1

    def value(self, scores: Sequence[Any]) -> Any:
        gain = None
        for name, score in zip(self.loss.request.wanted, scores, strict=False):
            term = self._gain(name, score)
            gain = term if gain is None else gain + term
        return self.cast(0.0 - self._reduced(gain), getattr(self.xp, self.loss.dtype))

    def upstreams(self, scores: Sequence[Any], scale: Any) -> list[Any]:
        """The derivatives of `scale * value` by each score."""
        xp, request = self.xp, self.loss.request
        # A wide 0 on the scores' device, made without reading them.
        zero = xp.zeros_like(scores[0][..., :0].sum() if self.shape else scores[0], dtype=self.wide)
        by_gain = (zero - (self.cast(scale, self.wide) if hasattr(scale, "shape") else scale)) / self.count
        upstreams = []
        for name, score in zip(request.wanted, scores, strict=False):
            upstream = by_gain * request.keep if name == "log_prob" else by_gain
            if name == "log_prob" and self.target_weight is not None:
                upstream = upstream * self.target_weight
            if name == "logsumexp":
                upstream = upstream * (-2 * self.loss.options.z_loss) * score
            upstreams.append(xp.broadcast_to(self.cast(upstream, self.dtype), self.shape))
        return upstreams

    def _count(self) -> Any:
        if self.target_weight is not None:
            return self.target_weight.sum(dtype=self.wide)
        if self.inputs.index is None:
            return math.prod(self.shape)
        return self.xp.count_nonzero(self.inputs.index != self.loss.request.ignore_index)

    def _gain(self, name: str, score: Any) -> Any:
        """A score's share of minus the loss."""
        keep = self.loss.request.keep
        if name == "logsumexp":
            return -self.loss.options.z_loss * score * score
        if name == "cross" or (keep == 1 and self.target_weight is None):
            return score
        factor = keep if self.target_weight is None else keep * self.target_weight
        return factor * self.xp.where((factor == 0) & (score == -math.inf), 0.0, score)

    def _reduced(self, rows: Any) -> Any:
        if self.loss.options.reduction == "none":
            return rows
        if self.wide == self.dtype and 0 not in self.shape:  # With nothing wider to sum in, the sum could overflow.
            return (rows / self.count).sum()
        return rows.sum(dtype=self.wide) / self.count


def _wanted_scores(scorer: Scorer, request: ScoreRequest, logits: Any, index: Any) -> tuple[Any, ...]:
    return tuple(scorer.scores(request, Inputs(logits, index, None, None))[: len(request.wanted)])


def _loss(scorer: Scorer, loss: Loss, inputs: Inputs) -> Any:
    rows = RowLosses(scorer, loss, inputs)
    return rows.value(scorer.scores(loss.request, rows.inputs))


def _loss_and_grad(scorer: Scorer, loss: Loss, inputs: Inputs, scale: Any) -> tuple[Any, Any]:
    rows = RowLosses(scorer, loss, inputs)
    results = scorer.scores(loss.request, rows.inputs)
    per_row = [*results[len(loss.request.wanted) :], *rows.upstreams(results, scale)]
    return rows.value(results), scorer.gradient(loss.request, rows.inputs, per_row, str(loss.grad_dtype))


def _wide_format(array: Any) -> str:
    return "float64" if array.dtype.itemsize == 8 else "float32"
