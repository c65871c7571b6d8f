"""The ops as textbook formulas. By default they give the exact values that kernels are judged by."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.arguments import Axis
from halfmax.core.formats import FLOAT64, Array, widen
from halfmax.reference.rows import Options, Rows


@np.errstate(all="ignore")
def softmax(x: ArrayLike, axis: Axis = -1, *, temperature: float = 1.0, **options: Unpack[Options]) -> Array:
    """exp(x - max) / sum(exp(x - max))."""
    rows = Rows(np.shape(x), axis, options)
    exps = np.exp(shifted_logits(rows, rows.take(x, "x", -np.inf), temperature))
    return rows.per_element(exps / rows.sum(exps), 0)


@np.errstate(all="ignore")
def log_softmax(x: ArrayLike, axis: Axis = -1, *, temperature: float = 1.0, **options: Unpack[Options]) -> Array:
    """x - max - log(sum(exp(x - max)))."""
    rows = Rows(np.shape(x), axis, options)
    shifted = shifted_logits(rows, rows.take(x, "x", -np.inf), temperature)
    return rows.per_element(shifted - log_sum(rows, shifted), -np.inf)


@np.errstate(all="ignore")
def logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    b: ArrayLike | None = None,
    return_sign: bool = False,
    **options: Unpack[Options],
) -> Any:
    """max + log(sum(b * exp(x - max))); with `return_sign`, that of the sum's magnitude, and its sign."""
    x, weights = broadcast_weights(x, b)
    rows = Rows(x.shape, axis, options)
    logits = rows.take(x, "x", -np.inf)
    peak = _peak(rows, logits)
    if b is None and not return_sign:
        return rows.per_row(np.where(np.isfinite(peak), peak + log_sum(rows, logits - peak), peak), keepdims)
    largest = rows.compute.round(min(rows.compute.largest, FLOAT64.largest))
    shift = np.maximum(np.minimum(peak, largest), -largest)  # Finite, so that infinite terms keep their signs.
    total = rows.sum(rows.take(weights, "b", 0) * np.exp(logits - shift))
    value = rows.per_row(shift + np.log(np.abs(total) if return_sign else total), keepdims)
    return (value, rows.per_row(np.sign(total), keepdims)) if return_sign else value


def broadcast_weights(x: ArrayLike, b: ArrayLike | None) -> tuple[Array, Array]:
    """`x` and its weights in one shape, with -inf in place of whatever has no weight."""
    logits, weights = arguments.real_array(x, "x"), arguments.real_array(1.0 if b is None else b, "b")
    weights = np.broadcast_to(weights, arguments.weighted_shape(logits.shape, weights.shape))
    return logits if b is None else np.where(weights == 0, -np.inf, widen(logits)), weights


@np.errstate(all="ignore")
def softmax_backward(y: ArrayLike, dy: ArrayLike, axis: Axis = -1, **options: Unpack[Options]) -> Array:
    """y * (dy - sum(y * dy))."""
    rows = Rows(np.shape(y), axis, options)
    probabilities, upstream = rows.take(y, "y", 0), rows.take(dy, "dy", 0)
    return rows.per_element(probabilities * (upstream - rows.sum(probabilities * upstream)), 0)


@np.errstate(all="ignore")
def log_softmax_backward(y: ArrayLike, dy: ArrayLike, axis: Axis = -1, **options: Unpack[Options]) -> Array:
    """dy - exp(y) * sum(dy)."""
    rows = Rows(np.shape(y), axis, options)
    upstream = rows.take(dy, "dy", 0)
    return rows.per_element(upstream - np.exp(rows.take(y, "y", 0)) * rows.sum(upstream), 0)


def _peak(rows: Rows, logits: Array) -> Array:
    return rows.compute.round(widen(logits).max(axis=-1, keepdims=True, initial=-np.inf))


def shifted_logits(rows: Rows, logits: Array, temperature: float) -> Array:
    temperature = arguments.real_number(temperature, "temperature")
    arguments.check_temperature(temperature)
    shifted = logits - _peak(rows, logits)
    return shifted if temperature == 1 else rows.compute.round(widen(shifted) / temperature)


def log_sum(rows: Rows, shifted: Array) -> Array:
    exps = np.exp(shifted)
    if rows.emulates_accumulator:
        return np.log(rows.sum(exps))
    # The maximum's own term is exactly 1. Leaving it out keeps a tiny sum of the others from rounding away.
    is_peak = shifted == 0
    exps[is_peak & (np.cumsum(is_peak, axis=-1) == 1)] = 0
    return np.log1p(rows.sum(exps))
