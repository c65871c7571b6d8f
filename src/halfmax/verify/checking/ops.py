"""One record for each op that `check` knows.

Every op computes one sum over each row, and then its results from that sum. A probe chooses the sum's terms, and
infers from the result what sum the kernel got. So the same probe serves every op.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from halfmax import reference
from halfmax.core.formats import Array, Format

Inputs: TypeAlias = tuple[Array, ...]

GRADIENT_SCALE = 64.0
"""Multiplies the probes' upstream gradients, so that the results are not subnormal in float16."""


@dataclass(frozen=True)
class Op:
    name: str
    arguments: tuple[str, ...]
    from_logits: Callable[[Array, Array], Inputs]
    """The inputs that go with these logits and this upstream gradient."""
    from_terms: Callable[[Array], Inputs]
    """Inputs whose sum has terms in proportion to these."""
    terms: Callable[..., Array]
    """(*inputs) -> the terms of the sum, up to a factor."""
    sum_ratio: Callable[..., Array]
    """(result, exact, *inputs) -> the sum that would give this result, over the true sum."""
    sensitivity: Callable[..., Array]
    """(exact, *inputs) -> how far the result moves for each unit of relative error in the terms."""
    exponent_size: Callable[..., Array]
    """(*inputs) -> the magnitude of the exponents, which scales the cost of rounding them."""
    exp_column: int | None
    """The column of the result that best shows an error in exp(x[1]); None if the op takes no exponential."""
    takes_logits: bool = True
    per_row: bool = False
    shows_sum: bool = True
    """False if the result depends on more than one sum, so that `sum_ratio` cannot recover the kernel's."""
    has_target: bool = False
    """Whether the last input holds a class index for each row. No function above is given it."""
    options: Mapping[str, str] = field(default_factory=dict)
    """Passed to the reference function."""

    def exact(self, *inputs: Array, compute: Format) -> Array:
        return getattr(reference, self.name)(*inputs, axis=-1, compute=compute, **self.options)

    def floats(self, inputs: Inputs) -> Inputs:
        return inputs[:-1] if self.has_target else inputs


def _row_max(x: Array) -> Array:
    return x.max(axis=-1, keepdims=True)


def _total(terms: Array) -> Array:
    return terms.sum(axis=-1, keepdims=True)


def _bulk(terms: Array) -> Array:
    """The sum of the large terms. Dividing by it leaves a lone large term at exactly 1."""
    return _total(np.where(terms >= _row_max(terms) / 8, terms, 0))


def _finite_size(x: Array) -> Array:
    return np.where(np.isfinite(x), np.abs(x), 0)


def _row_exponent_size(x: Array) -> Array:
    return 2 * (np.abs(_row_max(x)) + np.log(x.shape[-1]))


def _forward(
    name: str,
    sum_ratio: Callable[..., Array],
    sensitivity: Callable[..., Array] = lambda exact, x: np.ones_like(exact),
    exp_column: int = 0,
    per_row: bool = False,
) -> Op:
    return Op(
        name,
        arguments=("x",),
        from_logits=lambda logits, upstream: (logits,),
        from_terms=lambda terms: (np.log(terms),),
        terms=lambda x: np.exp(x - _row_max(x)),
        sum_ratio=sum_ratio,
        sensitivity=sensitivity,
        exponent_size=lambda x: _row_exponent_size(x) + (0 if per_row else _finite_size(x)),
        exp_column=exp_column,
        per_row=per_row,
    )


def _with_target(op: Op, argument: str, **options: str) -> Op:
    """Each row's target is its largest logit, whose loss is the most sensitive to an error in the sum."""
    return replace(
        op,
        arguments=("logits", argument),
        from_logits=lambda logits, upstream: (logits, logits.argmax(axis=-1)),
        from_terms=lambda terms: (np.log(terms), terms.argmax(axis=-1)),
        has_target=True,
        options=options,
    )


def _probability_terms(terms: Array) -> Inputs:
    bulk = _bulk(terms)
    return terms / bulk, np.broadcast_to(np.minimum(GRADIENT_SCALE * bulk, 2.0**14), terms.shape)


_LOGSUMEXP = _forward("logsumexp", lambda got, exact, x: np.exp(got - exact), per_row=True)
_TABLE = (
    _forward("softmax", lambda got, exact, x: exact / np.maximum(got, 0), lambda exact, x: exact, 1),
    _forward("log_softmax", lambda got, exact, x: np.exp(exact - got)),
    _LOGSUMEXP,
    _with_target(replace(_LOGSUMEXP, name="cross_entropy"), "target", reduction="none"),
    _with_target(_forward("log_prob", lambda got, exact, x: np.exp(exact - got), per_row=True), "index"),
    replace(
        _forward("entropy", lambda got, exact, x: np.exp(got - exact), lambda exact, x: 1 + exact, per_row=True),
        shows_sum=False,
    ),
    Op(
        "softmax_backward",
        arguments=("y", "dy"),
        from_logits=lambda logits, dy: (reference.softmax(logits, compute="float64"), dy),
        from_terms=_probability_terms,
        terms=lambda y, dy: y * dy,
        sum_ratio=lambda got, exact, y, dy: 1 + (exact - got) / (y * _total(y * dy)),
        sensitivity=lambda exact, y, dy: np.abs(y) * (np.abs(dy) + _total(np.abs(y * dy))),
        exponent_size=lambda y, dy: np.zeros(()),
        exp_column=None,
        takes_logits=False,
    ),
    Op(
        "log_softmax_backward",
        arguments=("y", "dy"),
        from_logits=lambda logits, dy: (reference.log_softmax(logits, compute="float64"), dy),
        from_terms=lambda terms: (np.log(terms / _bulk(terms)), GRADIENT_SCALE * terms),
        terms=lambda y, dy: dy,
        sum_ratio=lambda got, exact, y, dy: 1 + (exact - got) / (np.exp(y) * _total(dy)),
        sensitivity=lambda exact, y, dy: np.abs(dy) + np.exp(y) * _total(np.abs(dy)),
        exponent_size=lambda y, dy: _finite_size(y),
        exp_column=1,
        takes_logits=False,
    ),
)

OPS = {op.name: op for op in _TABLE}
