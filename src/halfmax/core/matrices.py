"""What the ops that multiply matrices need of a framework, and the loop over blocks of rows for eager ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from halfmax.core.arguments import Shape
from halfmax.core.layouts import ceil_div

Step: TypeAlias = Callable[[Sequence[Any], dict[str, Any]], tuple[dict[str, Any], dict[str, Any]]]
"""From one block of each array and the totals so far, at first none, to the block's results and the new totals."""


class Matrices(NamedTuple):
    native_linear: Callable[[Any, Any, Any], Any]
    """The framework's own `x @ weight.T + bias` where that is faster than ours and as accurate; otherwise None."""
    zeros: Callable[[Shape, Any], Any]
    """In the dtype and on the device of an array."""
    map_rows: Callable[..., tuple[dict[str, Any], dict[str, Any]]]
    """Takes the arguments of `map_rows` below, from `step` on."""


def map_rows(
    xp: Any, zeros: Any, step: Step, arrays: Sequence[Any], axis: int, most: int, is_wanted: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run `step` on blocks of at most `most` rows, and give the results of all rows and the final totals.

    The axes from `axis` up to the last but one count rows, and are one axis in a block. If `is_wanted` has a boolean
    for each row, the others may be skipped, and then have results of 0. A block may be padded with rows of zeros.
    """
    row_shape = tuple(arrays[0].shape[axis:-1])
    if is_wanted is None:
        count, places = math.prod(row_shape), None
        arrays = [each.reshape(*each.shape[:axis], count, each.shape[-1]) for each in arrays]
    else:
        places = xp.where(is_wanted)
        count = len(places[0])
    results: dict[str, Any] = {}
    totals: dict[str, Any] = {}
    size = block_size(count, most)
    for start in range(0, max(count, 1), size):
        span = slice(start, start + size)
        picked = (..., span, slice(None)) if places is None else tuple([each[span] for each in places])
        values, totals = step([each[picked] for each in arrays], totals)
        for name, value in values.items():
            if name not in results:
                results[name] = zeros((*value.shape[:axis], *arrays[0].shape[axis:-1], value.shape[-1]), value)
            results[name][picked] = value
    return {
        name: each.reshape(*each.shape[:axis], *row_shape, each.shape[-1]) for name, each in results.items()
    }, totals


def block_size(count: int, most: int) -> int:
    """The block size that splits `count` rows about equally into the fewest blocks of at most `most`."""
    return ceil_div(count, ceil_div(count, most)) if count else 1
