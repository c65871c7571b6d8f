"""The linear layer and the losses fused with it, as textbook formulas, and their error bounds."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments, loss_arguments
from halfmax.core.formats import LONG_DOUBLE, Array, require_format, widen
from halfmax.reference import losses
from halfmax.reference.bounds import RECORDS, Terms, bound_of
from halfmax.reference.losses import CrossEntropy, Distribution

PRODUCT = 16
"""A product rounds each term at most 128 times, which is 16 times the E of the compute format."""


@np.errstate(all="ignore")
def linear(
    x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, *, compute: Any = None, dtype: Any = None
) -> Array:
    """x @ weight.T + bias, in the format `compute`, by default long double, and then rounded to `dtype`."""
    wide = LONG_DOUBLE if compute is None else require_format(compute, "compute")
    y = wide.round(arguments.real_array(x, "x")) @ wide.round(arguments.real_array(weight, "weight")).T
    y = wide.round(y if bias is None else y + wide.round(arguments.real_array(bias, "bias")))
    return y if dtype is None else require_format(dtype, "dtype").round(y)


def _magnitudes(values: ArrayLike | None) -> Any:
    return 0.0 if values is None else np.abs(widen(arguments.real_array(values, "the input")))


@bound_of("linear")
def _linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, **formats: Any) -> Terms:
    """The gradients of `linear` are products too, and have this bound."""
    a, b = _magnitudes(x), _magnitudes(weight)
    # Each term may be flushed to zero, and so may either of its factors.
    floor_factor = 1 + (1 + a).sum(-1, keepdims=a.ndim > 1) + b.sum(-1)
    return Terms(linear(x, weight, bias, **formats), 0, floor_factor, PRODUCT * (a @ b.T + _magnitudes(bias)))


class _Layer(NamedTuple):
    """An output layer's factors and logits, and the options that are left for its loss."""

    hidden: Array
    weight: Array
    logits: Array
    logit_scale: Array
    """In shape (rows, 1): the largest error of a row's logits, in units of the compute format's E."""
    options: dict[str, Any]

    def pulled_back(self, by: str, dlogits: Array, are_errors: bool = False) -> Array:
        """The gradient by one argument, from that by the logits; or likewise the size of its error."""
        table, hidden = widen(dlogits).reshape(len(self.logit_scale), len(self.weight)), self.hidden
        hidden, weight = (np.abs(hidden), np.abs(self.weight)) if are_errors else (hidden, self.weight)
        if by == "hidden":
            return (table @ weight).reshape(hidden.shape)
        if by == "linear_weight":
            return table.T @ hidden.reshape(len(table), hidden.shape[-1])
        if by == "linear_bias":
            return table.sum(0)
        raise ValueError(f"by is {by!r}; accepted: 'hidden', 'linear_weight' or 'linear_bias'")


def _layer(hidden: ArrayLike, weight: ArrayLike, index: ArrayLike, options: dict[str, Any]) -> _Layer:
    bias = options.pop("linear_bias", None)
    is_counted = loss_arguments.index_array(index, "the indices") != options.get("ignore_index", -100)
    hidden = np.where(is_counted[..., None], widen(arguments.real_array(hidden, "hidden")), 0)
    terms = _linear(hidden, weight, bias, compute=options.get("compute"))
    scale = np.max(terms.input_scale, axis=-1, initial=0).reshape(-1, 1)
    return _Layer(hidden, widen(arguments.real_array(weight, "linear_weight")), terms.exact, scale, options)


def linear_cross_entropy(hidden: ArrayLike, linear_weight: ArrayLike, target: ArrayLike, **options: Any) -> Array:
    """It takes the options of `halfmax.linear_cross_entropy`, and the reference's formats."""
    layer = _layer(hidden, linear_weight, target, options)
    return losses.cross_entropy(layer.logits, target, **layer.options)


def linear_log_prob_and_entropy(
    hidden: ArrayLike, linear_weight: ArrayLike, index: ArrayLike, **options: Any
) -> tuple[Array, Array]:
    """It takes the options of `halfmax.linear_log_prob`, and the reference's formats."""
    layer = _layer(hidden, linear_weight, index, options)
    return losses.log_prob_and_entropy(layer.logits, index, **layer.options)


def linear_log_prob(hidden: ArrayLike, linear_weight: ArrayLike, index: ArrayLike, **options: Any) -> Array:
    return linear_log_prob_and_entropy(hidden, linear_weight, index, **options)[0]


def _log_p_error(layer: _Layer, dist: Distribution) -> Array:
    """If no logit moves by more than d, log(p) moves by at most 2 * (1 - p) * d / temperature."""
    return 2 * dist.not_p * layer.logit_scale / dist.temperature


def _entropy_error(layer: _Layer, dist: Distribution) -> Array:
    return dist.weighted_sum(dist.p * _log_p_error(layer, dist), 1 - dist.log_p)


def _widened(plain: Terms, by_logits: Array) -> Terms:
    """The terms of a plain loss, with what the logits' errors add."""
    return plain._replace(input_scale=plain.input_scale + by_logits)


@bound_of("linear_log_prob", is_widened=True)
def _linear_log_prob(hidden: ArrayLike, linear_weight: ArrayLike, index: ArrayLike, **options: Any) -> Terms:
    layer = _layer(hidden, linear_weight, index, options)
    dist = Distribution(layer.logits, index, **options)
    error = dist.rows.sum(np.where(dist.is_target, _log_p_error(layer, dist), 0))
    return _widened(RECORDS["log_prob"].terms(layer.logits, index, **options), dist.per_row(error))


@bound_of("linear_entropy", is_widened=True)
def _linear_entropy(hidden: ArrayLike, linear_weight: ArrayLike, index: ArrayLike, **options: Any) -> Terms:
    layer = _layer(hidden, linear_weight, index, options)
    dist = Distribution(layer.logits, index, **options)
    return _widened(RECORDS["entropy"].terms(layer.logits, index, **options), dist.per_row(_entropy_error(layer, dist)))


def _z_loss_slope(loss: CrossEntropy) -> Array:
    return 2 * loss.options.z_loss * (np.abs(loss.row_max) + loss.log_sum)


@bound_of("linear_cross_entropy", is_widened=True)
def _linear_cross_entropy(hidden: ArrayLike, linear_weight: ArrayLike, target: ArrayLike, **options: Any) -> Terms:
    layer = _layer(hidden, linear_weight, target, options)
    loss = CrossEntropy(layer.logits, target, **options)
    error = loss.rows.sum(np.abs(loss.smoothed) * _log_p_error(layer, loss)) + _z_loss_slope(loss) * layer.logit_scale
    return _widened(RECORDS["cross_entropy"].terms(layer.logits, target, **options), np.abs(loss.reduced(error)))


def _gradient_terms(layer: _Layer, dist: Distribution, by: str, plain: Terms, by_logits: Array) -> Terms:
    """From the terms of the gradient by the logits, and the table of what the logits' errors add to that."""
    rows, classes = dist.p.shape
    size = np.abs(plain.exact)
    # The cap's slope, sech(x / softcap)**2, changes by at most 2 / softcap of itself for each unit of x.
    by_slope = 0 if dist.softcap is None else 2 / dist.softcap * layer.logit_scale.reshape(*size.shape[:-1], 1)
    # Beside the product's roundings are the 6 ULP of the logits' gradient, and those of the upstream gradient.
    roundings: float = PRODUCT + 2
    if by != "hidden":
        # Each block is added with one rounding, which is E / 8. The bias's sum may round 256 times within a block.
        roundings += (1 + rows * max(2**-6, classes * 2**-20)) / 8 + PRODUCT * (by == "linear_bias")
    errors = size * (roundings + by_slope) + plain.scale + plain.input_scale + dist.by_logits(by_logits)
    floor_factor = np.broadcast_to(plain.floor_factor, size.shape)
    floor_factor = layer.pulled_back(by, floor_factor, True) + (floor_factor + size).sum()
    return Terms(layer.pulled_back(by, plain.exact), 0, floor_factor, layer.pulled_back(by, errors, True))


@bound_of("linear_cross_entropy_grad")
def _linear_cross_entropy_grad(
    hidden: ArrayLike, linear_weight: ArrayLike, target: ArrayLike, by: str, grad_scale: Any = 1.0, **options: Any
) -> Terms:
    """The gradient `by` "hidden", "linear_weight" or "linear_bias", for the upstream gradient `grad_scale`."""
    layer = _layer(hidden, linear_weight, target, options)
    loss = CrossEntropy(layer.logits, target, **options)
    mass = loss.rows.sum(np.abs(loss.smoothed)) + _z_loss_slope(loss)
    error = loss.p * (_log_p_error(layer, loss) * mass + 2 * loss.options.z_loss * layer.logit_scale)
    plain = RECORDS["cross_entropy_grad"].terms(layer.logits, target, grad_scale, **options)
    return _gradient_terms(layer, loss, by, plain, np.abs(loss.upstream(grad_scale)) * error)


@bound_of("linear_log_prob_and_entropy_backward")
def _linear_log_prob_and_entropy_backward(
    hidden: ArrayLike, linear_weight: ArrayLike, index: Any, by_log_prob: Any, by_entropy: Any, by: str, **options: Any
) -> Terms:
    layer = _layer(hidden, linear_weight, index, options)
    dist = Distribution(layer.logits, index, **options)
    a, h = np.abs(dist.column(by_log_prob, "by_log_prob")), np.abs(dist.column(by_entropy, "by_entropy"))
    depths = dist.depth() + dist.rows.sum(dist.p * dist.depth())
    error = dist.p * (_log_p_error(layer, dist) * (a + h * (1 + depths)) + h * _entropy_error(layer, dist))
    plain = RECORDS["log_prob_and_entropy_backward"].terms(layer.logits, index, by_log_prob, by_entropy, **options)
    return _gradient_terms(layer, dist, by, plain, error)
