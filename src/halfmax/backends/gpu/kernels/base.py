"""What the loops ask of an op's kernel class."""

from collections.abc import Callable
from typing import Any

import triton.language as tl


class RowKernel:
    """The methods are `triton.jit` functions. Each takes `config` and `args`, and then the arguments shown here."""

    read: Callable[..., tl.tuple]
    """(tile) -> the values that `max_keys`, `terms` and `finish` need, loaded from the inputs."""
    max_keys: Callable[..., tl.tensor]
    """(values) -> the numbers whose maximum is `row_max`."""
    terms: Callable[..., tl.tuple]
    """(row_max, values) -> a tensor of terms for each sum. Booleans are counted."""
    rebased: Callable[..., tl.tuple]
    """(summary, row_max) -> the summary's sums as they would be with this larger maximum."""
    conclude: Callable[..., Any]
    """(rows, summary) -> the per-row numbers that `finish` needs. It stores any per-row results."""
    finish: Callable[..., tl.tensor]
    """(tile, values, row) -> the per-element result, where `row` came from `conclude`. A reduction has none."""
    prepare: Callable[..., Any]
    """Optional. (rows) -> per-row numbers, computed before the loops. Other methods find them in `rows.prepared`."""

    sum_count = 0
    values_held = 1
    """The registers that an element's values take. It decides the size of a tile."""
    masked_result = 0.0
    """The result for an element that `where` leaves out."""
    has_compensated_max = False
    """Whether the keys, and so `row_max`, are `Compensated` numbers."""
    is_precise = True
    """If False, a float32 result gets the shorter arithmetic of a 16-bit one."""
