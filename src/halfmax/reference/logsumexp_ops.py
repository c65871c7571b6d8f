"""Log-sum-exp, with or without weights, and its gradient as textbook formulas, each with its error bound."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.arguments import Axis
from halfmax.core.formats import FLOAT64, Array, widen
from halfmax.reference.bounds import Terms, bound_of
from halfmax.reference.rows import Options, Rows
from halfmax.reference.softmax_ops import gradient_terms


class LogSumExp:
    """The rows of one call: their `logits`, their `weights`, and the `row_max` of the logits whose weight is not 0."""

    def __init__(
        self,
        x: ArrayLike,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        b: ArrayLike | None = None,
        return_sign: bool = False,
        temperature: float = 1.0,
        **options: Unpack[Options],
    ) -> None:
        x, weights = arguments.real_array(x, "x"), arguments.real_array(1.0 if b is None else b, "b")
        shape = arguments.weighted_shape(x.shape, weights.shape)
        x, weights = np.broadcast_to(x, shape), np.broadcast_to(weights, shape)
        self.rows = rows = Rows(x, axis, options)
        self.keepdims, self.is_weighted, self.return_sign = keepdims, b is not None, return_sign
        self.temperature, self.weights, self.logits = temperature, rows.take(weights, "b"), rows.take(x, "x", -np.inf)
        counted = np.where(self.weights == 0, rows.compute.round(-np.inf), self.logits)
        largest = rows.compute.round(min(rows.compute.largest, FLOAT64.largest))
        self.row_max = rows.max(counted)
        # A finite shift, so that infinite terms keep their signs.
        self.shift = np.maximum(np.minimum(self.row_max, largest), -largest)
        self.shifted = rows.shifted(counted, temperature, self.shift)
        self.terms = self.weights * np.exp(self.shifted)
        self.total = rows.sum(self.terms)
        self.offset = rows.compute.round(widen(self.shift) / temperature)

    def log_sum(self) -> Array:
        """The result, less `offset`."""
        if self.is_weighted or self.return_sign:
            return np.log(np.abs(self.total) if self.return_sign else self.total)
        return np.where(np.isfinite(self.row_max), self.rows.log_sum(self.shifted), self.row_max)

    def per_row(self, column: Array) -> Array:
        return self.rows.per_row(column, self.keepdims)


@np.errstate(all="ignore")
def logsumexp(x: ArrayLike, axis: Axis = None, **options: Any) -> Any:
    """max + log(sum(b * exp(x - max))). It takes the options of `halfmax.logsumexp`, and the reference's formats."""
    call = LogSumExp(x, axis, **options)
    value = call.per_row(call.offset + call.log_sum())
    return (value, call.per_row(np.sign(call.total))) if call.return_sign else value


@bound_of("logsumexp")
def _logsumexp(x: ArrayLike, **options: Any) -> Terms:
    call = LogSumExp(x, **options)
    log_sum, condition = call.log_sum(), call.rows.sum(np.abs(call.terms)) / np.abs(call.total)
    scale = np.abs(call.offset) + np.abs(log_sum) + (condition if call.is_weighted else 0)
    return Terms(call.per_row(call.offset + log_sum), call.per_row(scale), call.rows.length)


@bound_of("logsumexp_gradient")
def _logsumexp_gradient(x: ArrayLike, dy: ArrayLike, by: str = "x", **options: Any) -> Terms:
    """dy * b * exp(x) / sum(b * exp(x)), or with by="b" the same without the first b; in their broadcast shape."""
    if by not in ("x", "b"):
        raise ValueError(f"by is {by!r}; accepted: 'x' or 'b'")
    call = LogSumExp(x, **options)
    rows, upstream = call.rows, arguments.real_array(dy, "dy")
    upstream = rows.compute.round(upstream).reshape(call.total.shape)
    shifted = rows.shifted(call.logits, call.temperature, call.shift)  # Also where b is 0, which has a gradient by b.
    exact = np.where(call.row_max == -np.inf, 0, upstream * (call.terms if by == "x" else np.exp(shifted)) / call.total)
    exact = np.where(call.row_max == np.inf, np.nan, exact)
    scale = np.zeros_like(exact)
    if call.is_weighted:
        # No kernel forms this gradient, so each exponent is rounded, which errs in proportion to its size.
        exponents = np.where(np.isfinite(shifted), 1 + np.abs(shifted) + np.abs(np.log(np.abs(call.total))), 0)
        of_sum = rows.sum(np.abs(call.terms) * exponents) / np.abs(call.total)
        scale = np.where(exact == 0, 0, np.abs(exact) * (exponents + of_sum))
    return gradient_terms(rows, exact, scale, np.abs(upstream), call.temperature if by == "x" else 1.0)
