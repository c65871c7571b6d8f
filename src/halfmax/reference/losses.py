"""The losses as textbook formulas."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments, loss_arguments
from halfmax.core.formats import Array, require_format, widen
from halfmax.core.loss_arguments import LossOptions
from halfmax.reference.ops import log_sum, shifted_logits
from halfmax.reference.rows import Formats, Rows


class Distribution:
    """p = softmax(z / temperature) of the capped logits z. Tables have a row for each of theirs."""

    def __init__(self, logits: ArrayLike, axis: int, temperature: float, softcap: Any, formats: Any) -> None:
        if unknown := formats.keys() - Formats.__annotations__.keys():
            raise TypeError(f"unknown argument {min(unknown)!r}")
        self.axis = loss_arguments.class_axis(axis, np.ndim(logits))
        self.rows = rows = Rows(np.shape(logits), self.axis, formats)
        self.temperature, self.softcap = loss_arguments.divisor(temperature, "temperature"), softcap
        self.x = self.z = rows.take(logits, "logits", 0)
        self.slope: Any = 1
        if softcap is not None:
            angle = widen(self.x) / loss_arguments.divisor(softcap, "softcap")
            self.z, self.slope = rows.compute.round(softcap * np.tanh(angle)), rows.compute.round(np.cosh(angle) ** -2)
        self.peak = widen(self.z).max(axis=-1, keepdims=True, initial=-np.inf)
        self.shifted = shifted_logits(rows, self.z, temperature)
        self.log_sum = log_sum(rows, self.shifted)
        self.log_p = self.shifted - self.log_sum
        self.p, self.not_p = np.exp(self.log_p), -np.expm1(self.log_p)
        self.is_target = np.zeros(self.x.shape, bool)
        self.is_counted = np.ones(self.peak.shape, bool)

    def aim(self, values: ArrayLike | None, argument: str, ignore_index: int) -> "Distribution":
        if values is not None:
            index = loss_arguments.index_array(values, argument)
            loss_arguments.check_index_shape(argument, index.shape, self.rows.shape, self.axis)
            loss_arguments.check_index_range(index, self.rows.length, loss_arguments.ignored_index(ignore_index))
            self.is_counted = index.reshape(-1, 1) != ignore_index
            self.is_target = (index.reshape(-1, 1) == np.arange(self.rows.length)) & self.is_counted
        return self

    def column(self, values: ArrayLike, argument: str) -> Array:
        """One number, or one for each row."""
        shape = tuple(self.rows.shape[each] for each in self.rows.others)
        return self.rows.compute.round(np.broadcast_to(arguments.real_array(values, argument), shape)).reshape(-1, 1)

    def weighted_sum(self, weights: Array, values: Array) -> Array:
        """In which no weight times an infinity is 0."""
        return self.rows.sum(np.where((weights == 0) & np.isinf(values), 0, weights * values))

    def log_prob(self) -> Array:
        return self.rows.sum(np.where(self.is_target, self.log_p, 0))

    def entropy(self) -> Array:
        return -self.weighted_sum(self.p, self.log_p)

    def log_prob_slopes(self) -> Array:
        """The gradient of `log_prob` by z / temperature."""
        return np.where(self.is_target, self.not_p, -self.p)

    def per_row(self, column: Array) -> Array:
        return self.rows.per_row(np.where(self.is_counted, column, 0), False)

    def by_logits(self, table: Array) -> Array:
        """From a gradient by z / temperature."""
        return self.rows.per_element(np.where(self.is_counted, table * self.slope / self.temperature, 0), 0)


class CrossEntropy(Distribution):
    """A row's loss is -(hard * log_prob + sum(soft * log(p))) + z_loss * logsumexp**2."""

    def __init__(
        self,
        logits: ArrayLike,
        target: ArrayLike,
        axis: int = -1,
        *,
        weight: ArrayLike | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        **formats: Unpack[Formats],
    ) -> None:
        self.options = options = LossOptions(ignore_index, reduction, label_smoothing, z_loss, softcap).checked()
        super().__init__(logits, axis, 1.0, softcap, formats)
        rows, keep = self.rows, 1 - widen(np.longdouble(options.label_smoothing))
        weights = np.ones(rows.length) if weight is None else arguments.real_array(weight, "weight")
        loss_arguments.check_weight_shape(weights.shape, rows.length)
        self.is_weighted, soft = weight is not None, np.zeros_like(self.x)
        if np.ndim(target) == len(rows.shape):
            loss_arguments.check_soft_target(np.shape(target), rows.shape, self.axis, options.ignore_index)
            soft, shares = rows.take(target, "target", 0), np.ones(self.peak.shape)
        else:
            self.aim(target, "target", ignore_index)
            shares = np.where(self.is_target, widen(weights), 0).sum(axis=-1, keepdims=True, dtype=np.longdouble)
        self.hard = rows.compute.round(keep * shares * self.is_target.any(axis=-1, keepdims=True))
        spread = np.longdouble(options.label_smoothing) / max(rows.length, 1)
        self.soft = rows.compute.round((keep * widen(soft) + spread) * widen(weights))
        self.count = shares.sum() if reduction == "mean" else 1
        self.logsumexp = rows.compute.round(self.peak) + self.log_sum

    def row_losses(self) -> Array:
        losses = 0 - self.weighted_sum(self.soft + np.where(self.is_target, self.hard, 0), self.log_p)
        return losses + self.options.z_loss * self.logsumexp**2 if self.options.z_loss else losses

    def reduced(self, column: Array) -> Array:
        if self.options.reduction == "none":
            return self.per_row(column)
        total = self.rows.sum(np.where(self.is_counted, column, 0).reshape(1, -1))
        return self.rows.result.round(widen(total).reshape(()) / self.count)

    def upstream(self, grad_scale: ArrayLike) -> Array:
        return self.rows.compute.round(widen(self.column(grad_scale, "grad_scale")) / self.count)

    def gradient(self, grad_scale: ArrayLike) -> Array:
        pull = self.rows.sum(self.soft) + (2 * self.options.z_loss * self.logsumexp if self.options.z_loss else 0)
        return self.by_logits(
            self.upstream(grad_scale) * (self.p * pull - self.soft - self.hard * self.log_prob_slopes())
        )


@np.errstate(all="ignore")
def cross_entropy(logits: ArrayLike, target: ArrayLike, axis: int = -1, **options: Any) -> Array:
    """It takes the options of `halfmax.cross_entropy`, and the reference's formats."""
    loss = CrossEntropy(logits, target, axis, **options)
    return loss.reduced(loss.row_losses())


@np.errstate(all="ignore")
def cross_entropy_and_grad(
    logits: ArrayLike,
    target: ArrayLike,
    axis: int = -1,
    *,
    grad_scale: ArrayLike = 1.0,
    grad_dtype: Any = None,
    **options: Any,
) -> tuple[Array, Array]:
    loss = CrossEntropy(logits, target, axis, **options)
    value = loss.reduced(loss.row_losses())
    if grad_dtype is not None:
        loss.rows.result = require_format(grad_dtype, "grad_dtype")
    return value, loss.gradient(grad_scale)


def distribution(
    logits: ArrayLike,
    index: ArrayLike | None = None,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    **formats: Unpack[Formats],
) -> Distribution:
    return Distribution(logits, axis, temperature, softcap, formats).aim(index, "index", ignore_index)


@np.errstate(all="ignore")
def log_prob_and_entropy(
    logits: ArrayLike, index: ArrayLike | None, axis: int = -1, **options: Any
) -> tuple[Array, Array]:
    """It takes the options of `halfmax.log_prob`, and the reference's formats; so do the next three."""
    scored = distribution(logits, index, axis, **options)
    return scored.per_row(scored.log_prob()), scored.per_row(scored.entropy())


def log_prob(logits: ArrayLike, index: ArrayLike, axis: int = -1, **options: Any) -> Array:
    return log_prob_and_entropy(logits, index, axis, **options)[0]


def entropy(logits: ArrayLike, axis: int = -1, **options: Any) -> Array:
    return log_prob_and_entropy(logits, None, axis, **options)[1]


@np.errstate(all="ignore")
def log_prob_and_entropy_backward(
    logits: ArrayLike,
    index: ArrayLike | None,
    by_log_prob: ArrayLike,
    by_entropy: ArrayLike,
    axis: int = -1,
    **options: Any,
) -> Array:
    """The gradient by the logits, given those by each row's log-probability and entropy."""
    scored = distribution(logits, index, axis, **options)
    entropy_slopes = -np.where(scored.p == 0, 0, scored.p * (scored.log_p + scored.entropy()))
    table = scored.column(by_log_prob, "by_log_prob") * scored.log_prob_slopes()
    return scored.by_logits(table + scored.column(by_entropy, "by_entropy") * entropy_slopes)
