"""The widths and layouts to try, within those that a kernel claims to handle."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from halfmax.core.arguments import as_integer

LONGEST = 73728
"""A row of this many ones overflows a float16 sum. It is also a multiple of most block sizes."""

AWKWARD = (
    *(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 100, 127, 128, 129),
    *(255, 256, 257, 384, 512, 513, 840, 1000, 1023, 1024, 1025, 1500, 2048, 2049, 3840, 4096, 4097),
    *(16411, LONGEST),
)
"""Vector and block sizes, their neighbours, primes, and multiples of many lane counts."""


def whole_number(value: Any, argument: str, least: int) -> int:
    number = as_integer(value)
    if number is None or number < least:
        raise (TypeError if number is None else ValueError)(
            f"{argument} is {value!r}; accepted: a whole number, {least} or more"
        )
    return number


def choose_widths(
    widths: Iterable[int] | None,
    min_width: int,
    max_width: int | None,
    multiple_of: int,
    rng: np.random.Generator,
) -> list[int]:
    step = whole_number(multiple_of, "multiple_of", 1)
    low = whole_number(min_width, "min_width", 1)
    high = np.inf if max_width is None else whole_number(max_width, "max_width", low)
    if widths is None:
        wanted = [*AWKWARD, low, *rng.integers(18, 1100, 3).tolist()]
        candidates = {-(-each // step) * step for each in wanted}
        if low > 1:
            candidates |= {-(-low // step) * step + extra * step for extra in range(3)}
        if high <= 4 * LONGEST:
            candidates |= {int(high) // step * step - fewer * step for fewer in range(2)}
    elif isinstance(widths, Iterable) and not isinstance(widths, str):
        candidates = {whole_number(each, "an entry of widths", 1) for each in widths}
    else:
        raise TypeError(f"widths is {widths!r}; accepted: a list of row lengths")
    chosen = sorted(each for each in candidates if low <= each <= high and each % step == 0)
    if not chosen:
        raise ValueError(
            f"no width is left by widths={widths!r}, min_width={min_width}, max_width={max_width} "
            f"and multiple_of={multiple_of}; they must allow at least one"
        )
    return chosen


def choose_layouts(layouts: Iterable[str] | str | None, available: tuple[str, ...]) -> tuple[str, ...]:
    """Packed inputs are always tried, since every probe needs them."""
    if layouts is None:
        return available
    names = list(layouts) if isinstance(layouts, Iterable) and not isinstance(layouts, str) else [layouts]
    for name in names:
        if name not in available:
            raise ValueError(f"layouts holds {name!r}; accepted for this array: {', '.join(available)}")
    return tuple(name for name in available if name == "packed" or name in names)
