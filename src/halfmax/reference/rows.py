"""One reference call as a 2-d table of rows, so that each op can be written as its textbook formula."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.arguments import Axis
from halfmax.core.formats import LONG_DOUBLE, Array, require_format, widen
from halfmax.reference.sums import Order, ordered_sum


class Formats(TypedDict, total=False):
    """What every reference function accepts."""

    compute: Any
    """The format of every operation but the sum. Default: long double."""
    accumulate: Any
    """The format of the sum. Default: `compute`."""
    order: Order
    """The order of the sum. Default: pairwise."""
    dtype: Any
    """The format of the result. Default: `compute`."""


class Options(Formats, total=False):
    """What the softmax family accepts."""

    where: ArrayLike | None
    alpha: float
    beta: float
    prior: ArrayLike | None
    """What the destination held, for `beta`. It is not written."""


class Rows:
    """Moves the reduced axes into one last axis and back, and holds the call's formats."""

    def __init__(self, like: ArrayLike, axis: Axis, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unknown argument {min(unknown)!r}; accepted: {', '.join(Options.__annotations__)}")
        self.shape = shape = arguments.plain_array(like, "the input").shape
        self.axes = arguments.reduced_axes(axis, len(shape))
        self.others = tuple(each for each in range(len(shape)) if each not in self.axes)
        self.length = math.prod(shape[each] for each in self.axes)

        def chosen(argument: str, default: Any) -> Any:
            spec = options.get(argument)
            return default if spec is None else require_format(spec, argument)

        self.compute = chosen("compute", LONG_DOUBLE)
        self.accumulate = chosen("accumulate", self.compute)
        self.result = chosen("dtype", self.compute)
        self.emulates_accumulator = options.get("accumulate") is not None or "order" in options
        self.order = options.get("order", "pairwise")

        where = options.get("where")
        mask = np.True_ if where is None else arguments.mask_array(where, shape)
        self.included = self._as_table(np.broadcast_to(mask, shape))

        self.alpha = arguments.real_number(options.get("alpha", 1.0), "alpha")
        self.beta = arguments.real_number(options.get("beta", 0.0), "beta")
        self.prior = options.get("prior")
        arguments.check_blend(self.alpha, self.beta, self.prior is not None, "prior")

    def take(self, values: ArrayLike, argument: str, left_out: float = 0) -> Array:
        """An input as rows in the compute format, with `left_out` in place of what `where` excludes."""
        array = arguments.real_array(values, argument)
        arguments.check_same_shape(argument, array.shape, self.shape)
        return np.where(self.included, self.compute.round(self._as_table(array)), self.compute.round(left_out))

    def sum(self, terms: Array) -> Array:
        return self.compute.round(ordered_sum(terms, self.accumulate, self.order))

    def sum_of_others(self, terms: Array) -> Array:
        """For each i, the sum over j != i. The largest term is left out, since subtracting it would cancel."""
        is_largest = self.is_first_max(np.abs(terms))
        return np.where(is_largest, self.sum(np.where(is_largest, 0, terms)), self.sum(terms) - terms)

    def max(self, table: Array) -> Array:
        return self.compute.round(widen(table).max(axis=-1, keepdims=True, initial=-np.inf))

    def shifted(self, logits: Array, temperature: float, shift: Array | None = None) -> Array:
        """(logits - shift) / temperature, where the shift is by default each row's maximum."""
        temperature = arguments.real_number(temperature, "temperature")
        arguments.check_temperature(temperature)
        shifted = logits - (self.max(logits) if shift is None else shift)
        return shifted if temperature == 1 else self.compute.round(widen(shifted) / temperature)

    def log_sum(self, shifted: Array) -> Array:
        """log(sum(exp(shifted))), for rows whose maximum is 0."""
        exps = np.exp(shifted)
        if self.emulates_accumulator:
            return np.log(self.sum(exps))
        # The maximum's own term is exactly 1. Leaving it out keeps a tiny sum of the others from rounding away.
        exps[self.is_first_max(shifted)] = 0
        return np.log1p(self.sum(exps))

    def log_softmax(self, x: ArrayLike, temperature: float) -> Array:
        shifted = self.shifted(self.take(x, "x", -np.inf), temperature)
        return shifted - self.log_sum(shifted)

    def per_element(self, table: Array, left_out: float = 0) -> Array:
        """The result of an op that keeps its input's shape: masked, blended and rounded."""
        table = np.where(self.included, table, self.compute.round(left_out))
        moved = self.others + self.axes
        values = table.reshape([self.shape[each] for each in moved]).transpose(np.argsort(moved))
        return self._finish(values)

    def per_row(self, column: Array, keepdims: bool = False) -> Array:
        """The result of a reduction, blended and rounded."""
        values = column.reshape([self.shape[each] for each in self.others])
        return self._finish(np.expand_dims(values, self.axes) if keepdims else values)

    def _finish(self, values: Array) -> Array:
        values = self.compute.round(self.alpha * widen(values)) if self.alpha != 1 else values
        if self.beta != 0:
            prior = arguments.real_array(self.prior, "prior")
            arguments.check_same_shape("prior", prior.shape, values.shape)
            values = values + self.compute.round(self.beta * widen(self.compute.round(prior)))
        return self.result.round(values)

    def is_first_max(self, table: Array) -> Array:
        is_max = table == self.max(table)
        return is_max & (np.cumsum(is_max, axis=-1) == 1)

    def _as_table(self, array: Array) -> Array:
        count = math.prod(self.shape[each] for each in self.others)
        return array.transpose(self.others + self.axes).reshape(count, self.length)
