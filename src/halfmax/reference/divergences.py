"""The KL and JS divergences and their gradients, each with its error bound. docs/divergences.md derives the bounds."""

import math
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.arguments import Axis
from halfmax.core.formats import Array, widen
from halfmax.reference.bounds import Terms, bound_of
from halfmax.reference.rows import Options, Rows


class Pair:
    """The rows of one call: the probabilities `p` and `q`, `d` = log(q / p), and `difference` = q - p.

    Even in long double the textbook formulas cancel too much to judge a float64 result, so these avoid that.
    """

    def __init__(
        self,
        p_logits: ArrayLike,
        q_logits: ArrayLike,
        axis: Axis = -1,
        *,
        temperature: float = 1.0,
        **options: Unpack[Options],
    ) -> None:
        self.rows = rows = Rows(p_logits, axis, options)
        self.temperature = temperature
        self.is_double = any(arguments.real_array(each, "logits").itemsize >= 8 for each in (p_logits, q_logits))
        x, y = rows.take(p_logits, "p_logits", -np.inf), rows.take(q_logits, "q_logits", -np.inf)
        is_empty = np.all((x == -np.inf) & (y == -np.inf), axis=-1, keepdims=True)
        x, y = np.where(is_empty, 0, x), np.where(is_empty, 0, y)  # Two rows with no class are equal.
        (gap, gap_error), (max_gap, max_gap_error) = _exact_gap(x, y), _exact_gap(rows.max(x), rows.max(y))
        gap = rows.shifted((gap - max_gap) + (gap_error - max_gap_error), temperature, np.zeros_like(gap))
        self.max_gap, self.has_p = np.abs(max_gap) / temperature, x != -np.inf
        x, y = rows.shifted(x, temperature), rows.shifted(y, temperature)
        p_log_sum, q_log_sum = rows.log_sum(x), rows.log_sum(y)
        nan = 0 * (p_log_sum + q_log_sum)  # Unless both sides have a softmax.
        self.p, self.q = np.exp(x - p_log_sum) + nan, np.exp(y - q_log_sum) + nan
        self.log_sum_ratio = q_log_sum - p_log_sum
        self.d = gap - self.log_sum_ratio
        self.d = self.d - np.log1p(rows.sum(self.difference))  # Removes the error that all of a row's d share.

    @property
    def difference(self) -> Array:
        return np.where(np.abs(self.d) < 1, self.p * np.expm1(self.d), self.q - self.p)

    @property
    def p_times_d(self) -> Array:
        return np.where(self.has_p, np.where(self.d == -np.inf, -np.inf, self.p * self.d), 0 * self.p)

    def kl(self) -> Array:
        return self.rows.sum(_terms(self.p, self.difference, self.d, self.p_times_d))

    def from_mixture(self, side: str, weight: float) -> tuple[Array, Array, Array]:
        """For the side "p" or "q": its weighted probabilities, log(m / own), and KL(own, m)."""
        if not 0 < arguments.real_number(weight, "weight") < 1:
            raise ValueError(f"weight is {weight!r}; accepted: more than 0 and less than 1")
        p_weight = self.rows.compute.round(weight)
        q_weight = 1 - p_weight
        own, own_weight, share = (self.p, p_weight, q_weight) if side == "p" else (self.q, q_weight, -p_weight)
        mixture, change = p_weight * self.p + q_weight * self.q, share * self.difference
        log_ratio = np.where(np.abs(change) < own / 2, np.log1p(change / own), np.log(mixture) - np.log(own))
        log_ratio = np.where((own == 0) | (mixture == 0), 1, log_ratio)
        return own_weight * own, log_ratio, self.rows.sum(_terms(own, change, log_ratio, own * log_ratio))

    def js(self, weight: float) -> Array:
        p_weight = self.rows.compute.round(weight)
        return p_weight * self.from_mixture("p", weight)[2] + (1 - p_weight) * self.from_mixture("q", weight)[2]

    def value_terms(self, value: Array) -> Terms:
        relative, absolute = (1e-12, 1e-26) if self.is_double else (1e-4, 1e-10)
        exact = self.rows.per_row(value)
        return Terms(exact, 0.0, 0.0, inherited=relative * np.abs(exact) + absolute)

    def error_of_d(self) -> Array:
        """The scale of the error in d that is not in proportion to d. It vanishes as the two sides converge."""
        rounding = 2.0**-50 if self.is_double else 2.0**-17
        second_order = rounding * (1 + self.max_gap) * (self.rows.sum_of_others(self.p + self.q))
        return self.rows.sum(np.abs(self.difference)) + np.abs(self.log_sum_ratio) + second_order

    def gradient_terms(self, exact: Array, scale: Array, dy: ArrayLike, magnifier: Array | float = 0.0) -> Terms:
        """From those of the gradient by logits / temperature. `magnifier` multiplies a probability that underflows."""
        factor = self.rows.compute.round(arguments.real_array(dy, "dy")).reshape(-1, 1) / self.temperature
        floor_factor = (2**10 + magnifier) * np.maximum(np.abs(factor), max(1 / self.temperature, 1))
        exact, scale = self.rows.per_element(exact * factor), self.rows.per_element(4 * scale * np.abs(factor))
        return Terms(exact, scale, self.rows.per_element(floor_factor))


def _exact_gap(x: Array, y: Array) -> tuple[Array, Array]:
    """y - x, and what rounding it lost."""
    gap = y - x
    lost = np.where(np.abs(y) > np.abs(x), (y - gap) - x, y - (gap + x))
    return gap, np.where(np.isfinite(gap), lost, 0)


def _terms(p: Array, difference: Array, d: Array, p_times_d: Array) -> Array:
    """q - p - p * d, which for a small d is p * (d**2 / 2! + d**3 / 3! + ...)."""
    series = np.zeros_like(widen(d))
    for k in range(14, 1, -1):
        series = series * d + np.ones((), series.dtype) / math.factorial(k)
    return np.where(np.abs(d) < 0.125, (p * series * d * d).astype(p.dtype), difference - p_times_d)


def _side_of(by: str) -> str:
    if by not in ("p_logits", "q_logits"):
        raise ValueError(f"by is {by!r}; accepted: 'p_logits' or 'q_logits'")
    return by[0]


@np.errstate(all="ignore")
def kl_divergence(p_logits: ArrayLike, q_logits: ArrayLike, axis: Axis = -1, **options: Any) -> Array:
    """sum(p * log(p / q)). It takes the options of `halfmax.kl_divergence`, and the reference's formats."""
    pair = Pair(p_logits, q_logits, axis, **options)
    return pair.rows.per_row(pair.kl())


@np.errstate(all="ignore")
def js_divergence(
    p_logits: ArrayLike, q_logits: ArrayLike, axis: Axis = -1, *, weight: float = 0.5, **options: Any
) -> Array:
    """weight * KL(p, m) + (1 - weight) * KL(q, m), for m = weight * p + (1 - weight) * q."""
    pair = Pair(p_logits, q_logits, axis, **options)
    return pair.rows.per_row(pair.js(weight))


@bound_of("kl_divergence", is_widened=True)
def _kl_divergence(p_logits: ArrayLike, q_logits: ArrayLike, **options: Any) -> Terms:
    pair = Pair(p_logits, q_logits, **options)
    return pair.value_terms(pair.kl())


@bound_of("js_divergence", is_widened=True)
def _js_divergence(p_logits: ArrayLike, q_logits: ArrayLike, weight: float = 0.5, **options: Any) -> Terms:
    pair = Pair(p_logits, q_logits, **options)
    return pair.value_terms(pair.js(weight))


@bound_of("kl_divergence_gradient")
def _kl_gradient(p_logits: ArrayLike, q_logits: ArrayLike, dy: ArrayLike, by: str, **options: Any) -> Terms:
    """By q's logits, q - p. By p's, -p * (d + KL), or NaN if KL is infinite."""
    pair = Pair(p_logits, q_logits, **options)
    if _side_of(by) == "q":
        return pair.gradient_terms(pair.difference, np.abs(pair.difference) + pair.q * pair.error_of_d(), dy)
    kl = pair.kl()
    scale = np.abs(pair.p_times_d) + pair.p * (2 * kl + pair.error_of_d())
    exact = -(pair.p_times_d + pair.p * kl) + (kl - kl)
    return pair.gradient_terms(exact, scale, dy, kl)


@bound_of("js_divergence_gradient")
def _js_gradient(
    p_logits: ArrayLike, q_logits: ArrayLike, dy: ArrayLike, by: str, weight: float = 0.5, **options: Any
) -> Terms:
    """By p's logits, -weight * p * (log(m / p) + KL(p, m)), and likewise by q's."""
    pair = Pair(p_logits, q_logits, **options)
    weighted, log_ratio, kl = pair.from_mixture(_side_of(by), weight)
    # The slope of log(m / own) in d is the other side's share of m.
    shares = weight * pair.p, (1 - weight) * pair.q
    slope = np.nan_to_num(shares[by == "p_logits"] / (shares[0] + shares[1]))
    scale = weighted * (np.abs(log_ratio) + 2 * kl + slope * pair.error_of_d())
    return pair.gradient_terms(-weighted * (log_ratio + kl), scale, dy)
