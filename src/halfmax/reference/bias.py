"""Logits with a bias, and how far a result can move when each of them is rounded once."""

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.formats import LONG_DOUBLE, Array
from halfmax.reference.rows import Rows


def with_bias(x: ArrayLike, bias: ArrayLike | None, temperature: float) -> tuple[Array, float]:
    """Logits and a temperature whose quotient is x / temperature + bias."""
    x, temperature = arguments.real_array(x, "x"), arguments.real_number(temperature, "temperature")
    arguments.check_temperature(temperature)
    if bias is None:
        return x, temperature
    bias = arguments.real_array(bias, "bias")
    arguments.weighted_shape(x.shape, bias.shape, "bias")
    return np.asarray(LONG_DOUBLE.round(x) / temperature + LONG_DOUBLE.round(bias)), 1.0


def logit_errors(rows: Rows, logits: Array, bias: ArrayLike, u: float, is_formula: bool = False) -> Array:
    """The most by which each of the rows' biased `logits` can move, in arithmetic with unit roundoff u.

    Beside u * |logit| there is a second-order term, which matters only where x / temperature and the bias cancel.
    A bias that is a plain number is first rounded itself. A formula with a temperature rounds both addends twice.
    """
    share = u * isinstance(bias, int | float) + 4 * u * u + float(np.finfo(np.longdouble).eps)
    added = rows.take(np.broadcast_to(arguments.real_array(bias, "bias"), rows.shape), "bias")
    addends = 2 * u * is_formula * (np.abs(logits - added) + np.abs(added))
    return np.where(np.isfinite(logits), u * np.abs(logits) + share * np.abs(added) + addends, 0)


def softmax_errors(rows: Rows, z: Array, bias: ArrayLike, u: float) -> tuple[Array, Array]:
    """The most by which log(p) and p can move: when one logit moves one way and all the others the other way."""
    logits = rows.take(z, "x", -np.inf)
    shifted, errors = logits - rows.max(logits), logit_errors(rows, logits, bias, u)
    low, exact, high = (
        -np.logaddexp(0, _logsumexp_of_others(rows, shifted - moves) - (shifted + moves))
        for moves in (-errors, 0, errors)
    )
    of_log = np.maximum(exact - low, high - exact)
    of_p = np.maximum(np.exp(exact) * -np.expm1(low - exact), np.exp(high) * -np.expm1(exact - high))
    return np.where(np.isfinite(shifted), of_log, 0), np.where(np.isfinite(shifted), of_p, 0)


def _logsumexp_of_others(rows: Rows, logits: Array) -> Array:
    """For each i, over j != i. The largest logit's has a shift of its own, or it could underflow."""
    is_largest, largest = rows.is_first_max(logits), rows.max(logits)
    others = np.where(is_largest, -np.inf, logits)
    second = np.nan_to_num(rows.max(others))
    without_largest = second + np.log(rows.sum(np.exp(others - second)))
    return np.where(is_largest, without_largest, largest + np.log(rows.sum_of_others(np.exp(logits - largest))))
