"""Choosing tokens by sorting every row, and the tolerances within which the fast kernels agree."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.formats import Array, widen
from halfmax.reference.bounds import Terms, bound_of
from halfmax.reference.softmax_ops import log_softmax, softmax

TOLERANCE = 2.0**-20
"""A mass or a ratio this near its threshold may fall on either side of it."""


def _logits(x: ArrayLike, axis: int, where: ArrayLike | None) -> Array:
    """In float64, with the classes last, and -inf for those that `where` leaves out."""
    logits = widen(arguments.real_array(x, "logits")).astype(np.float64)
    if where is not None:
        logits = np.where(arguments.mask_array(where, logits.shape), logits, -np.inf)
    return np.moveaxis(logits, axis, -1)


def _column(setting: Any, default: float = 0.0) -> Array:
    return np.asarray(default if setting is None else setting, np.float64)[..., None]


@np.errstate(all="ignore")
def sampling_probabilities(
    logits: ArrayLike,
    axis: int = -1,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    where: ArrayLike | None = None,
    keep_ties: bool = False,
    slack: float = 0.0,
) -> Array:
    """The float64 distribution that `sample` draws from. An invalid row is NaN.

    A positive `slack` loosens `top_p` and `min_p` by that much, and a negative one tightens them.
    """
    x = _logits(logits, axis, where)
    order = np.argsort(-x, axis=-1, kind="stable")
    ranked, ranks = np.take_along_axis(x, order, -1), np.arange(x.shape[-1])
    temperature, k, top_p, min_p = _column(temperature), _column(top_k), _column(top_p, 1.0), _column(min_p)
    weights = np.where(temperature == 0, ranks == 0, np.exp((ranked / 2 - ranked[..., :1] / 2) / (temperature / 2)))

    is_kept = np.broadcast_to((ranks < k) | (k == 0), x.shape)
    if keep_ties:
        is_kept = ranked >= np.where(is_kept, ranked, np.inf).min(-1, keepdims=True)
    weights = weights * is_kept
    mass_before = (np.cumsum(weights, -1) - weights) / weights.sum(-1, keepdims=True)
    is_kept = ((mass_before < top_p + slack) | (top_p == 1)) & ((weights >= min_p - slack) | (min_p == 0))
    weights = weights * (is_kept | (ranks == 0))

    p = np.empty_like(x)
    np.put_along_axis(p, order, weights / weights.sum(-1, keepdims=True), -1)
    return np.moveaxis(np.where(np.isfinite(x.max(-1, keepdims=True)), p, np.nan), -1, axis)


def sample(logits: ArrayLike, axis: int = -1, *, uniform: ArrayLike, **options: Any) -> Array:
    """The first class whose cumulative probability exceeds `uniform`; for an invalid row, the number of classes."""
    cumulative = np.cumsum(np.moveaxis(sampling_probabilities(logits, axis, **options), axis, -1), -1)
    return np.sum(~(cumulative > _column(uniform) * cumulative[..., -1:]), -1)


def wrong_draws(got: ArrayLike, logits: ArrayLike, axis: int = -1, *, uniform: ArrayLike, **options: Any) -> Array:
    """True for each row whose class in `got` is not one that `halfmax.sample` may give."""
    index, u = arguments.plain_array(got, "got")[..., None], _column(uniform)
    fewest, most = (
        np.moveaxis(sampling_probabilities(logits, axis, slack=slack, **options), axis, -1)
        for slack in (-TOLERANCE, TOLERANCE)
    )
    # Any cut between those two is right. In common units, each mass lies between its values under the two.
    fewest, positions = np.where(fewest > 0, most, 0), np.arange(most.shape[-1])

    def mass(p: Array, flags: Array) -> Array:
        return np.sum(p * flags, -1, keepdims=True)

    with np.errstate(all="ignore"):
        start = 1 / (1 + mass(most, positions >= index) / mass(fewest, positions < index))
        end = 1 / (1 + mass(fewest, positions > index) / mass(most, positions <= index))
    is_right = (mass(most, positions == index) > 0) & (start - TOLERANCE <= u) & (u < end + TOLERANCE)
    return ~np.where(np.isnan(most[..., :1]), index == len(positions), is_right)[..., 0]


def topk_softmax(
    x: ArrayLike,
    k: int,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    where: ArrayLike | None = None,
    renormalize: bool = False,
    log: bool = False,
) -> tuple[Array, Array]:
    """The softmax or its logarithm at the first k classes of a stable sort, and those classes."""
    logits = _logits(x, axis, where)
    is_valid = np.isfinite(logits.max(-1, keepdims=True, initial=-np.inf))
    indices = np.argsort(np.where(is_valid, -logits, 0), axis=-1, kind="stable")[..., :k]
    is_included = np.moveaxis(np.broadcast_to(True if where is None else where, np.shape(x)), axis, -1)
    if renormalize:
        is_chosen = np.zeros(logits.shape, bool)
        np.put_along_axis(is_chosen, indices, True, -1)
        logits = np.where(is_chosen | ~is_valid, logits, -np.inf)
    values = (log_softmax if log else softmax)(logits, temperature=temperature, where=is_included)
    return np.moveaxis(np.take_along_axis(values, indices, -1), -1, axis), np.moveaxis(indices, -1, axis)


@bound_of("topk_softmax", is_widened=True)
def _topk_softmax(x: ArrayLike, k: int, axis: int = -1, **options: Any) -> Terms:
    return Terms(topk_softmax(x, k, axis, **options)[0], 0, np.shape(x)[axis])
