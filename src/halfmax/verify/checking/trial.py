"""One call of a kernel, judged against what a sound kernel could have returned."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from halfmax import reference
from halfmax.core.formats import FLOAT32, FLOAT64, LONG_DOUBLE, Array, Format, widen
from halfmax.reference.bounds import ALLOWANCES
from halfmax.verify.checking.ops import Inputs, Op

GROSS = 0.25
"""A relative error that no rounding explains on a short row."""


def working_format(result: Format) -> Format:
    """The format in which a sound kernel computes and sums."""
    return FLOAT64 if result == FLOAT64 else FLOAT32


@dataclass(frozen=True)
class Trial:
    """Results are 2-D throughout: an op with one result a row has one column."""

    op: Op
    format: Format
    inputs: Inputs
    layouts: tuple[str, ...]
    result: Array

    @property
    def width(self) -> int:
        return self.inputs[0].shape[1]

    @cached_property
    def got(self) -> Array:
        return widen(self.result)

    @cached_property
    def exact(self) -> Array:
        compute = LONG_DOUBLE if self.format == FLOAT64 else FLOAT64
        return self.op.exact(*self.inputs, compute=compute).reshape(self.result.shape)

    @cached_property
    def error(self) -> Array:
        return reference.errors(self.result, self.exact)

    @cached_property
    def ulp(self) -> Array:
        return self.format.ulp(self.exact)

    @cached_property
    def sensitivity(self) -> Array:
        return self.op.sensitivity(self.exact, *self._wide_inputs)

    @cached_property
    def allowed(self) -> Array:
        """The bound, which allows one final rounding, an exp with 3 bits to spare, and any order of summation."""
        unit = 2.0 ** -working_format(self.format).precision
        terms = np.abs(self.op.terms(*self._wide_inputs))
        total = terms.sum(axis=-1, keepdims=True)
        # Adding a term costs at most one rounding of the total, and at most the term itself.
        additions = np.fmin(terms / (unit * total), 1).sum(axis=-1, keepdims=True)
        # Online sums round twice a term: once to rescale and once to add.
        roundings = 8 + 2 * additions + 3 * self.op.exponent_size(*self._wide_inputs)
        exponential = 2.0 ** -(self.format.precision + 3)
        allowance = ALLOWANCES[self.format]
        allowed = (
            allowance.ulps * self.ulp
            + (exponential + unit * roundings) * self.sensitivity
            + allowance.floor * np.fmax(total, self.width)
        )
        return np.where(np.isfinite(self.exact), allowed, 0)

    @cached_property
    def wrong(self) -> Array:
        return self.error > self.allowed

    @cached_property
    def gross_error(self) -> Array:
        """A limit far above what truncation, a coarse exp or a narrow sum of a short row can cause."""
        return np.where(np.isfinite(self.exact), self.allowed + 2 * self.ulp + GROSS * self.sensitivity, 0)

    @cached_property
    def grossly_wrong(self) -> Array:
        return self.error > self.gross_error

    @cached_property
    def ratio(self) -> Array:
        """The sum that each result implies, over the true sum."""
        return self.op.sum_ratio(self.got, self.exact, *self._wide_inputs)

    def ratio_range(self, extra_ulps: float = 1.0) -> tuple[Array, Array]:
        """The least and the greatest `ratio` once the bound, and so many more ULPs, are allowed for."""
        margin = self.allowed + extra_ulps * self.ulp
        ends = [self.op.sum_ratio(self.got + each, self.exact, *self._wide_inputs) for each in (margin, -margin)]
        return np.minimum(*ends), np.maximum(*ends)

    def column(self, position: int) -> int:
        """The column of the result that belongs to a position in the row."""
        return 0 if self.op.per_row else position % self.width

    def worst(self) -> tuple[int, int]:
        """The row and column that use most of their bound."""
        share = np.where(self.error == 0, 0, self.error / self.allowed)
        row, column = np.unravel_index(np.argmax(share), share.shape)
        return int(row), int(column)

    def in_ulps(self, row: int, column: int) -> tuple[float, float]:
        """An element's error and bound. Where terms cancel, the ULP is that of the terms."""
        spacing = self.format.ulp(np.fmax(abs(self.exact[row, column]), self.sensitivity[row, column]))
        return float(self.error[row, column] / spacing), float(self.allowed[row, column] / spacing)

    def differs_grossly(self, other: "Trial") -> Array:
        """Where two results for the same values disagree by more than any order of summation explains."""
        return reference.errors(self.result, other.got) > self.gross_error

    @cached_property
    def _wide_inputs(self) -> Inputs:
        return tuple(widen(each) for each in self.op.floats(self.inputs))


def first(mask: Array) -> tuple[int, int]:
    """The row and column of the first True."""
    row, column = np.argwhere(mask)[0]
    return int(row), int(column)


def near(ratio: Array, target: float = 1.0) -> Array:
    """Within a tenth of `target`, which leaves room for a coarse exponential. False for NaN."""
    return np.abs(ratio - target) < target / 10
