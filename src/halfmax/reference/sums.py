"""Sums along the last axis in a chosen format and order, with every addition rounded."""

from typing import Literal, TypeAlias

import numpy as np

from halfmax.core.arguments import as_integer
from halfmax.core.formats import Array, Format

Order: TypeAlias = Literal["serial", "pairwise"] | int
"""First to last; neighbours first; or that many lanes, each serial, and then a halving tree."""


def ordered_sum(terms: Array, accumulate: Format, order: Order) -> Array:
    """The sum along the last axis, which is kept with length 1."""
    terms = accumulate.round(terms)
    if order == "pairwise":
        return _pairwise(terms)
    lanes = 1 if order == "serial" else as_integer(order)
    if lanes is None or lanes < 1:
        raise ValueError(f"order is {order!r}; accepted: 'serial', 'pairwise' or a positive number of lanes")
    # Lanes beyond twice the row's length would only add zeros in the first levels of the tree.
    lanes = min(lanes, _next_power_of_two(terms.shape[-1]))
    steps = max(1, -(-terms.shape[-1] // lanes))
    by_lane = _padded(terms, steps * lanes).reshape(*terms.shape[:-1], steps, lanes)
    return _halving_tree(np.add.accumulate(by_lane, axis=-2, dtype=terms.dtype)[..., -1, :])


def _pairwise(terms: Array) -> Array:
    while (length := terms.shape[-1]) != 1:
        terms = _padded(terms, max(2, length + length % 2))
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms


def _halving_tree(lanes: Array) -> Array:
    lanes = _padded(lanes, _next_power_of_two(lanes.shape[-1]))
    while half := lanes.shape[-1] // 2:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes


def _padded(terms: Array, length: int) -> Array:
    missing = length - terms.shape[-1]
    if not missing:
        return terms
    return np.concatenate([terms, np.zeros((*terms.shape[:-1], missing), terms.dtype)], axis=-1)


def _next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
