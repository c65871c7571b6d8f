"""What the error bounds of the losses are made of. docs/accuracy.md derives them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core.formats import Array
from halfmax.reference.losses import CrossEntropy, Distribution, distribution, log_prob_and_entropy_backward

DEEPEST_TERM = 1024
"""Above -log(p) of any p that is not flushed."""


class Scales(NamedTuple):
    exact: Array
    cancelling: Array
    """The size of the terms that may cancel, or that are rounded more often."""
    blurred: Array
    """How far the result moves for each unit of relative error in the capped logits."""
    flushed: Array
    """What the floor is multiplied by."""


def _blur(scored: Distribution) -> Array:
    """`Scales.blurred` of each log(p)."""
    if scored.softcap is None:
        return np.zeros_like(scored.p)
    return 2 * scored.not_p * _largest(scored) / scored.temperature


def _largest(scored: Distribution) -> Array:
    return np.abs(scored.z).max(axis=-1, keepdims=True, initial=0)


def _entropy_blur(scored: Distribution) -> Array:
    return scored.weighted_sum(scored.p * _blur(scored), 1 - scored.log_p)


def _slope_blur(scored: Distribution, exact: Array) -> Array:
    if scored.softcap is None:
        return np.zeros_like(exact)
    angle = np.minimum(np.abs(scored.x) / scored.softcap, DEEPEST_TERM)
    return np.abs(exact) * scored.rows.per_element(np.nan_to_num(2 + angle), 0)


def _log_prob(logits: ArrayLike, index: ArrayLike, **options: Any) -> Scales:
    scored = distribution(logits, index, **options)
    exact, blur = scored.per_row(scored.log_prob()), scored.rows.sum(np.where(scored.is_target, _blur(scored), 0))
    return Scales(exact, np.zeros_like(exact), scored.per_row(blur), np.array(scored.rows.length))


def _entropy(logits: ArrayLike, index: ArrayLike | None = None, **options: Any) -> Scales:
    scored = distribution(logits, index, **options)
    exact = scored.per_row(scored.entropy())
    return Scales(exact, exact, scored.per_row(_entropy_blur(scored)), np.array(scored.rows.length * DEEPEST_TERM))


def _scores_backward(logits: ArrayLike, index: Any, by_log_prob: Any, by_entropy: Any, **options: Any) -> Scales:
    scored = distribution(logits, index, **options)
    exact = log_prob_and_entropy_backward(logits, index, by_log_prob, by_entropy, **options)
    a, h = np.abs(scored.column(by_log_prob, "by_log_prob")), np.abs(scored.column(by_entropy, "by_entropy"))
    below = np.where(scored.p == 0, 0, -scored.shifted)
    depths = below + scored.rows.sum(scored.p * below)
    terms = np.where(h == 0, 0, 2 * (a * np.abs(scored.log_prob_slopes()) + h * scored.p * depths))
    blur = scored.p * (_blur(scored) * (a + h * (1 + depths)) + h * _entropy_blur(scored))
    flushed = np.maximum((a + h * DEEPEST_TERM) / scored.temperature, 1) * scored.rows.length
    return Scales(
        exact,
        scored.by_logits(terms) + (scored.temperature != 1) * np.abs(exact) / 4,
        scored.by_logits(blur) + _slope_blur(scored, exact),
        scored.rows.per_element(flushed + np.zeros_like(scored.p), 0),
    )


def _logsumexp_size(loss: CrossEntropy) -> Array:
    """With what the cap's rounding adds. 0 without a z-loss."""
    size = np.abs(loss.peak) + loss.log_sum + (0 if loss.softcap is None else _largest(loss))
    return size if loss.options.z_loss else np.zeros_like(size)


def _cross_entropy(logits: ArrayLike, target: ArrayLike, **options: Any) -> Scales:
    loss = CrossEntropy(logits, target, **options)
    weights = np.abs(loss.soft) + np.abs(np.where(loss.is_target, loss.hard, 0))
    size = -loss.weighted_sum(weights, loss.log_p)
    is_plain = not (loss.is_weighted or loss.soft.any() or loss.options.z_loss)
    terms = 4 * loss.options.z_loss * _logsumexp_size(loss) ** 2 + (0 if is_plain else size)
    if loss.options.reduction != "none":  # Each row's own ULPs, and the roundings of their sum.
        terms = terms + 2 * size
    flushed = loss.rows.length * np.maximum(loss.rows.sum(weights), 1)
    columns = (terms, loss.rows.sum(weights * _blur(loss)), flushed)
    return Scales(loss.reduced(loss.row_losses()), *(np.abs(loss.reduced(each)) for each in columns))


def _cross_entropy_grad(logits: ArrayLike, target: ArrayLike, grad_scale: Any = 1.0, **options: Any) -> Scales:
    loss = CrossEntropy(logits, target, **options)
    exact, upstream = loss.gradient(grad_scale), np.abs(loss.upstream(grad_scale))
    pull = loss.rows.sum(np.abs(loss.soft)) + 4 * loss.options.z_loss * _logsumexp_size(loss)
    hard = np.abs(loss.hard)
    terms = np.where(pull == 0, 0, 2 * (loss.p * pull + np.abs(loss.soft) + hard * np.abs(loss.log_prob_slopes())))
    is_rounded = loss.is_weighted or (upstream != upstream.astype(np.float32)).any()
    flushed = np.maximum(np.nan_to_num(upstream * (hard + pull)), 1) * loss.rows.length
    return Scales(
        exact,
        loss.by_logits(upstream * terms) + is_rounded * np.abs(exact) / 2,
        loss.by_logits(upstream * loss.p * _blur(loss) * (hard + pull)) + _slope_blur(loss, exact),
        loss.rows.per_element(flushed + np.zeros_like(loss.p), 0),
    )


LOSSES: dict[str, Callable[..., Scales]] = {
    "cross_entropy": _cross_entropy,
    "cross_entropy_grad": _cross_entropy_grad,
    "log_prob": _log_prob,
    "entropy": _entropy,
    "log_prob_and_entropy_backward": _scores_backward,
}
