"""The losses as textbook formulas, and below them their error bounds."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments, loss_arguments
from halfmax.core.formats import Array, require_format, widen
from halfmax.core.loss_arguments import LossOptions
from halfmax.reference.bounds import Terms, bound_of
from halfmax.reference.rows import Formats, Rows

MAX_DEPTH = 1024
"""Exceeds -log(p) for every p that is not flushed to zero, in any format."""


class Distribution:
    """p = softmax(z / temperature) of the capped logits z. Its arrays have shape (rows, classes) or (rows, 1)."""

    def __init__(
        self,
        logits: ArrayLike,
        index: ArrayLike | None = None,
        axis: int = -1,
        *,
        temperature: float = 1.0,
        softcap: float | None = None,
        ignore_index: int = -100,
        **formats: Unpack[Formats],
    ) -> None:
        if unknown := formats.keys() - Formats.__annotations__.keys():
            raise TypeError(f"unknown argument {min(unknown)!r}")
        self.axis = loss_arguments.class_axis(axis, loss_arguments.rank_of(logits, "logits"))
        self.rows = rows = Rows(logits, self.axis, formats)
        self.temperature, self.softcap = loss_arguments.divisor(temperature, "temperature"), softcap
        self.x = self.z = rows.take(logits, "logits")
        self.cap_slope: Any = 1
        if softcap is not None:
            angle = widen(self.x) / loss_arguments.divisor(softcap, "softcap")
            self.z, self.cap_slope = (
                rows.compute.round(softcap * np.tanh(angle)),
                rows.compute.round(np.cosh(angle) ** -2),
            )
        self.row_max = rows.max(self.z)
        self.shifted = rows.shifted(self.z, temperature)
        self.log_sum = rows.log_sum(self.shifted)
        self.log_p = self.shifted - self.log_sum
        self.p, self.not_p = np.exp(self.log_p), -np.expm1(self.log_p)
        self.is_target = np.zeros(self.x.shape, bool)
        self.is_counted = np.ones(self.row_max.shape, bool)
        if index is not None:
            self.select(index, "index", ignore_index)

    def select(self, values: ArrayLike, argument: str, ignore_index: int) -> None:
        """Marks each row's target class, and the rows that `ignore_index` leaves out."""
        index = loss_arguments.index_array(values, argument)
        loss_arguments.check_index_shape(argument, index.shape, self.rows.shape, self.axis)
        loss_arguments.check_index_range(index, self.rows.length, loss_arguments.ignored_index(ignore_index))
        self.is_counted = index.reshape(-1, 1) != ignore_index
        self.is_target = (index.reshape(-1, 1) == np.arange(self.rows.length)) & self.is_counted

    def column(self, values: ArrayLike, argument: str) -> Array:
        """`values`, which is one number or one for each row, in shape (rows, 1)."""
        shape = tuple(self.rows.shape[each] for each in self.rows.others)
        return self.rows.compute.round(np.broadcast_to(arguments.real_array(values, argument), shape)).reshape(-1, 1)

    def weighted_sum(self, weights: Array, values: Array) -> Array:
        """sum(weights * values), where 0 * inf counts as 0."""
        return self.rows.sum(np.where((weights == 0) & np.isinf(values), 0, weights * values))

    def log_prob(self) -> Array:
        return self.rows.sum(np.where(self.is_target, self.log_p, 0))

    def entropy(self) -> Array:
        return -self.weighted_sum(self.p, self.log_p)

    def depth(self) -> Array:
        """(max - z) / temperature, or 0 where p is 0."""
        return np.where(self.p == 0, 0, -self.shifted)

    def log_prob_gradient(self) -> Array:
        """The gradient of `log_prob` by z / temperature."""
        return np.where(self.is_target, self.not_p, -self.p)

    def per_row(self, column: Array) -> Array:
        return self.rows.per_row(np.where(self.is_counted, column, 0))

    def by_logits(self, table: Array) -> Array:
        """The gradient by the logits, from `table`, the gradient by z / temperature."""
        return self.rows.per_element(np.where(self.is_counted, table * self.cap_slope / self.temperature, 0))


class CrossEntropy(Distribution):
    """A row's loss is -sum(smoothed * log(p)) + z_loss * logsumexp**2.

    `smoothed` is the target after smoothing and weighting: `hard` at the target class, plus `soft` at every class.
    """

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
        super().__init__(logits, None, axis, softcap=softcap, **formats)
        rows, keep = self.rows, 1 - widen(np.longdouble(options.label_smoothing))
        weights = np.ones(rows.length) if weight is None else arguments.real_array(weight, "weight")
        loss_arguments.check_weight_shape(weights.shape, rows.length)
        self.is_weighted, soft = weight is not None, np.zeros_like(self.x)
        if loss_arguments.holds_probabilities(target, rows.shape, self.axis, options.ignore_index):
            soft, shares = rows.take(target, "target"), np.ones(self.row_max.shape)
        else:
            self.select(target, "target", ignore_index)
            shares = np.where(self.is_target, widen(weights), 0).sum(axis=-1, keepdims=True, dtype=np.longdouble)
        self.hard = rows.compute.round(keep * shares * self.is_target.any(axis=-1, keepdims=True))
        spread = np.longdouble(options.label_smoothing) / max(rows.length, 1)
        self.soft = rows.compute.round((keep * widen(soft) + spread) * widen(weights))
        self.smoothed = self.soft + np.where(self.is_target, self.hard, 0)
        self.count = shares.sum() if reduction == "mean" else 1
        self.logsumexp = self.row_max + self.log_sum

    def row_losses(self) -> Array:
        losses = 0 - self.weighted_sum(self.smoothed, self.log_p)
        return losses + self.options.z_loss * self.logsumexp**2 if self.options.z_loss else losses

    def reduced(self, column: Array) -> Array:
        if self.options.reduction == "none":
            return self.per_row(column)
        total = self.rows.sum(np.where(self.is_counted, column, 0).reshape(1, -1))
        return self.rows.result.round(widen(total).reshape(()) / self.count)

    def upstream(self, grad_scale: ArrayLike) -> Array:
        return self.rows.compute.round(widen(self.column(grad_scale, "grad_scale")) / self.count)

    def gradient(self, grad_scale: ArrayLike) -> Array:
        """p * sum(smoothed) - smoothed, with each class left out of its own sum, so that the winner's cannot cancel."""
        by_z_loss = 2 * self.options.z_loss * self.logsumexp if self.options.z_loss else 0
        table = self.p * (self.rows.sum_of_others(self.smoothed) + by_z_loss) - self.smoothed * self.not_p
        return self.by_logits(self.upstream(grad_scale) * table)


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


@np.errstate(all="ignore")
def log_prob_and_entropy(
    logits: ArrayLike, index: ArrayLike | None, axis: int = -1, **options: Any
) -> tuple[Array, Array]:
    """It takes the options of `halfmax.log_prob`, and the reference's formats; so do the next three."""
    dist = Distribution(logits, index, axis, **options)
    return dist.per_row(dist.log_prob()), dist.per_row(dist.entropy())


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
    dist = Distribution(logits, index, axis, **options)
    entropy_gradient = dist.p * (dist.depth() - dist.rows.sum(dist.p * dist.depth()))
    table = dist.column(by_log_prob, "by_log_prob") * dist.log_prob_gradient()
    return dist.by_logits(table + dist.column(by_entropy, "by_entropy") * entropy_gradient)


def _cap_error(dist: Distribution) -> Array:
    """How far each log(p) moves for each unit of relative error in the capped logits."""
    if dist.softcap is None:
        return np.zeros_like(dist.p)
    return 2 * dist.not_p * _max_magnitude(dist) / dist.temperature


def _max_magnitude(dist: Distribution) -> Array:
    return np.abs(dist.z).max(axis=-1, keepdims=True, initial=0)


def _entropy_cap_error(dist: Distribution) -> Array:
    return dist.weighted_sum(dist.p * _cap_error(dist), 1 - dist.log_p)


def _slope_error(dist: Distribution, exact: Array) -> Array:
    """What rounding costs in the cap's derivative, sech(x / softcap)**2, which multiplies the gradient."""
    if dist.softcap is None:
        return np.zeros_like(exact)
    angle = np.minimum(np.abs(dist.x) / dist.softcap, MAX_DEPTH)
    return np.abs(exact) * dist.rows.per_element(np.nan_to_num(2 + angle))


@bound_of("log_prob", is_widened=True)
def _log_prob(logits: ArrayLike, index: ArrayLike, **options: Any) -> Terms:
    dist = Distribution(logits, index, **options)
    exact, cap_error = dist.per_row(dist.log_prob()), dist.rows.sum(np.where(dist.is_target, _cap_error(dist), 0))
    return Terms(exact, 0, dist.rows.length, dist.per_row(cap_error))


@bound_of("entropy", is_widened=True)
def _entropy(logits: ArrayLike, index: ArrayLike | None = None, **options: Any) -> Terms:
    dist = Distribution(logits, index, **options)
    exact = dist.per_row(dist.entropy())
    return Terms(exact, exact, dist.rows.length * MAX_DEPTH, dist.per_row(_entropy_cap_error(dist)))


@bound_of("log_prob_and_entropy_backward")
def _log_prob_and_entropy_backward(
    logits: ArrayLike, index: Any, by_log_prob: Any, by_entropy: Any, **options: Any
) -> Terms:
    dist = Distribution(logits, index, **options)
    exact = log_prob_and_entropy_backward(logits, index, by_log_prob, by_entropy, **options)
    a, h = np.abs(dist.column(by_log_prob, "by_log_prob")), np.abs(dist.column(by_entropy, "by_entropy"))
    depths = dist.depth() + dist.rows.sum(dist.p * dist.depth())
    scale = np.where(h == 0, 0, 2 * (a * np.abs(dist.log_prob_gradient()) + h * dist.p * depths))
    cap_error = dist.p * (_cap_error(dist) * (a + h * (1 + depths)) + h * _entropy_cap_error(dist))
    floor_factor = np.maximum((a + h * MAX_DEPTH) / dist.temperature, 1) * dist.rows.length
    return Terms(
        exact,
        dist.by_logits(scale) + (dist.temperature != 1) * np.abs(exact) / 4,
        dist.rows.per_element(floor_factor),
        dist.by_logits(cap_error) + _slope_error(dist, exact),
    )


def _logsumexp_size(loss: CrossEntropy) -> Array:
    """|max| + log(sum), plus max|z| under a softcap, which rounds z. It is 0 without a z-loss."""
    size = np.abs(loss.row_max) + loss.log_sum + (0 if loss.softcap is None else _max_magnitude(loss))
    return size if loss.options.z_loss else np.zeros_like(size)


@bound_of("cross_entropy", is_widened=True)
def _cross_entropy(logits: ArrayLike, target: ArrayLike, **options: Any) -> Terms:
    loss = CrossEntropy(logits, target, **options)
    weights = np.abs(loss.smoothed)
    size = -loss.weighted_sum(weights, loss.log_p)
    is_plain = not (loss.is_weighted or loss.soft.any() or loss.options.z_loss)
    scale = 4 * loss.options.z_loss * _logsumexp_size(loss) ** 2 + (0 if is_plain else size)
    if loss.options.reduction != "none":  # Each row's own ULPs, and the roundings of their sum.
        scale = scale + 2 * size
    floor_factor = loss.rows.length * np.maximum(loss.rows.sum(weights), 1)
    columns = (scale, floor_factor, loss.rows.sum(weights * _cap_error(loss)))
    scale, floor_factor, input_scale = (np.abs(loss.reduced(each)) for each in columns)
    return Terms(loss.reduced(loss.row_losses()), scale, floor_factor, input_scale)


@bound_of("cross_entropy_grad")
def _cross_entropy_grad(logits: ArrayLike, target: ArrayLike, grad_scale: Any = 1.0, **options: Any) -> Terms:
    loss = CrossEntropy(logits, target, **options)
    exact, upstream = loss.gradient(grad_scale), np.abs(loss.upstream(grad_scale))
    weights, by_z_loss = np.abs(loss.smoothed), 4 * loss.options.z_loss * _logsumexp_size(loss)
    is_plain = loss.rows.sum(np.abs(loss.soft)) + by_z_loss == 0
    scale = np.where(is_plain, 0, weights * loss.not_p + loss.p * (loss.rows.sum_of_others(weights) + 2 * by_z_loss))
    is_rounded = loss.is_weighted or (upstream != upstream.astype(np.float32)).any()
    mass = upstream * (loss.rows.sum(weights) + by_z_loss)
    return Terms(
        exact,
        loss.by_logits(upstream * scale) + is_rounded * np.abs(exact) / 2,
        loss.rows.per_element(np.maximum(np.nan_to_num(mass), 1) * loss.rows.length),
        loss.by_logits(loss.p * _cap_error(loss) * mass) + _slope_error(loss, exact),
    )
