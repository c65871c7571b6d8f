"""Log-sum-exp, with or without weights, and its gradient as textbook formulas, each with its error bound."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.arguments import Axis
from halfmax.core.formats import FLOAT64, Array, widen
from halfmax.reference.bias import logit_errors, softmax_errors, with_bias
from halfmax.reference.bounds import Terms, bound_of
from halfmax.reference.rows import Options, Rows
from halfmax.reference.softmax_ops import divisor_of, gradient_terms


class LogSumExp:
    """The rows of one call: their `logits`, their `weights`, and the `row_max` of the logits whose weight is not 0."""

    def __init__(
        self,
        x: ArrayLike,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        b: ArrayLike | None = None,
        bias: Any = None,
        return_sign: bool = False,
        temperature: float = 1.0,
        **options: Unpack[Options],
    ) -> None:
        x, temperature = with_bias(x, bias, temperature)
        weights = arguments.real_array(1.0 if b is None else b, "b")
        shape = arguments.weighted_shape(x.shape, weights.shape)
        x, weights = np.broadcast_to(x, shape), np.broadcast_to(weights, shape)
        self.rows = rows = Rows(x, axis, options)
        self.z, self.bias = x, bias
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

    def movement(self, errors: Array) -> Array:
        """The most by which the result can move when the logits move by these errors."""
        growth = self.rows.sum(np.abs(self.weights) * np.exp(self.shifted + errors) * -np.expm1(-errors))
        share = growth / np.abs(self.total)
        if_positive = np.fmin(np.log1p(share), self.rows.max(np.where(self.weights == 0, 0, errors)))
        is_signed = (self.weights < 0).any(-1, keepdims=True)
        return np.where(is_signed, -np.log1p(-np.fmin(share, 1)), if_positive)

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
    terms = Terms(call.per_row(call.offset + log_sum), call.per_row(scale), call.rows.length)
    if call.bias is None:
        return terms
    # Kernels hold the logits times the temperature, and that product may be flushed to zero.
    return terms._replace(
        floor_factor=call.rows.length * np.clip(1 / options.get("temperature", 1.0), 1, 2.0**60),
        of_bias=lambda u: call.per_row(call.movement(logit_errors(call.rows, call.logits, call.bias, u))),
    )


@bound_of("logsumexp_gradient")
def _logsumexp_gradient(x: ArrayLike, dy: ArrayLike, by: str = "x", **options: Any) -> Terms:
    """dy * b * exp(x) / sum(b * exp(x)), or with by="b" the same without the first b; in their broadcast shape."""
    call, temperature = LogSumExp(x, **options), options.get("temperature", 1.0)
    divisor = divisor_of(by, temperature, ("x", "b", "bias"))
    rows, upstream = call.rows, arguments.real_array(dy, "dy")
    upstream = rows.compute.round(upstream).reshape(call.total.shape)
    shifted = rows.shifted(call.logits, call.temperature, call.shift)  # Also where b is 0, which has a gradient by b.
    exact = np.where(call.row_max == -np.inf, 0, upstream * (np.exp(shifted) if by == "b" else call.terms) / call.total)
    exact = np.where(call.row_max == np.inf, np.nan, exact)
    scale = np.zeros_like(exact)
    if call.is_weighted:
        # No kernel forms this gradient, so each exponent is rounded, which errs in proportion to its size.
        exponents = np.where(np.isfinite(shifted), 1 + np.abs(shifted) + np.abs(np.log(np.abs(call.total))), 0)
        of_sum = rows.sum(np.abs(call.terms) * exponents) / np.abs(call.total)
        scale = np.where(exact == 0, 0, np.abs(exact) * (exponents + of_sum))

    def of_bias(u: float) -> Array:
        if not call.is_weighted:
            return rows.per_element(np.abs(upstream) * softmax_errors(rows, call.z, call.bias, u)[1] / divisor)
        errors = logit_errors(rows, call.logits, call.bias, u, is_formula=temperature != 1)
        moves = errors + call.movement(errors)
        largest = np.abs(upstream * (1 if by == "b" else call.weights) / call.total) * np.exp(shifted + moves)
        return rows.per_element(np.nan_to_num(largest * -np.expm1(-moves), posinf=np.inf) / divisor)

    terms = gradient_terms(rows, exact, scale, np.abs(upstream), divisor)
    return terms._replace(of_bias=None if call.bias is None else of_bias)
