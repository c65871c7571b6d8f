"""`check`: choose the widths and layouts that the kernel claims, run the probes in order and gather the verdict."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from halfmax.core.arguments import as_integer
from halfmax.core.formats import KERNEL_FORMATS, require_format
from halfmax.verify.checking.inquiry import Inquiry
from halfmax.verify.checking.libraries import LIBRARIES
from halfmax.verify.checking.ops import OPS
from halfmax.verify.checking.probes import PROBES, READING_THE_SUM
from halfmax.verify.checking.subject import Refused, Subject
from halfmax.verify.checking.verdict import FIXES, Verdict

Entry = TypeVar("Entry")

LONG_ROW = 73728
"""A row of this many ones overflows a float16 sum. It is also a multiple of most block sizes."""

DEFAULT_WIDTHS = (
    *(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 100, 127, 128, 129),
    *(255, 256, 257, 384, 512, 513, 840, 1000, 1023, 1024, 1025, 1500, 2048, 2049, 3840, 4096, 4097),
    *(16411, LONG_ROW),
)
"""Vector and block sizes, their neighbours, primes, and multiples of many lane counts."""


def check(
    kernel: Callable[..., Any],
    op: str = "softmax",
    dtype: Any = "float16",
    *,
    array: str = "numpy",
    device: Any = None,
    seed: int = 0,
    widths: Iterable[int] | None = None,
    min_width: int = 1,
    max_width: int | None = None,
    multiple_of: int = 1,
    layouts: Iterable[str] | str | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Verdict:
    """Run `kernel` on inputs designed to expose each known fault, and say which it has.

    Args:
        kernel: works along the last axis of 2-D arrays: `kernel(x)`; `kernel(y, dy)` for a backward op; or
            `kernel(logits, target)`, with one result a row, for "cross_entropy" and "log_prob".
        op: the name of the halfmax function that the kernel implements.
        dtype: the inputs' format, in which results are judged: float16, bfloat16, float32 or float64.
        array: the library of the arrays that the kernel takes: "numpy", "torch" or "jax".
        device: where those arrays live.
        seed: fixes every input.
        widths: the row lengths to try, in place of the built-in ones.
        min_width, max_width, multiple_of: restrict the row lengths to those that the kernel claims.
        layouts: those to try besides "packed": "sliced", "strided", "transposed", "reversed", "broadcast".
            Default: all that the library has.
        progress: called before each probe with its name, the number done and the total.

    Returns:
        A verdict: `.ok`, `.findings` with the most specific first, `.notes` and `.accumulator`. Print it.

    >>> hm.check(lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), dtype="float32", widths=[8]).findings[0].cause
    'no-max-shift'
    """
    if not callable(kernel):
        raise TypeError(f"kernel is {kernel!r}; accepted: a function of 2-D arrays")
    operation = _look_up(OPS, op, "op")
    stored = require_format(dtype, "dtype", KERNEL_FORMATS)
    seed = _whole_number(seed, "seed", 0)
    rng = np.random.default_rng(seed)
    lengths = _choose_widths(widths, min_width, max_width, multiple_of, rng)
    library = _look_up(LIBRARIES, array, "array")(device)
    subject = Subject(kernel, operation, stored, library)
    inquiry = Inquiry(subject, lengths, _choose_layouts(layouts, library.layouts), rng)

    _run_probes(inquiry, progress)

    return Verdict(
        kernel=getattr(kernel, "__name__", type(kernel).__name__),
        op=op,
        dtype=stored.name,
        array=array,
        seed=seed,
        findings=tuple(inquiry.findings[cause] for cause in FIXES if cause in inquiry.findings),
        notes=tuple(inquiry.notes),
        accumulator=inquiry.accumulator,
        layouts=inquiry.layouts,
        errors=tuple(inquiry.errors),
    )


@np.errstate(all="ignore")
def _run_probes(inquiry: Inquiry, progress: Callable[[str, int, int], None] | None) -> None:
    probes = {name: probe for name, probe in PROBES.items() if inquiry.op.shows_sum or name not in READING_THE_SUM}
    if not inquiry.op.shows_sum:
        inquiry.notes.append(f"{inquiry.op.name} does not show its sum, so faults in that are named wrong-values")
    for done, (name, probe) in enumerate(probes.items()):
        if not inquiry.widths:
            inquiry.notes.append("the fault spoils every width, so some probes did not run; fix it and rerun")
            break
        if progress:
            progress(name, done, len(probes))
        try:
            probe(inquiry)
        except Refused as refusal:
            inquiry.add(refusal.finding)
    if inquiry.subject.modification:
        inquiry.add(inquiry.subject.modification)


def _look_up(table: Mapping[str, Entry], name: Any, argument: str) -> Entry:
    if not isinstance(name, str) or name not in table:
        raise ValueError(f"{argument} is {name!r}; accepted: {', '.join(table)}")
    return table[name]


def _whole_number(value: Any, argument: str, least: int) -> int:
    number = as_integer(value)
    if number is None or number < least:
        raise (TypeError if number is None else ValueError)(
            f"{argument} is {value!r}; accepted: a whole number, {least} or more"
        )
    return number


def _choose_widths(
    widths: Iterable[int] | None,
    min_width: int,
    max_width: int | None,
    multiple_of: int,
    rng: np.random.Generator,
) -> list[int]:
    step = _whole_number(multiple_of, "multiple_of", 1)
    low = _whole_number(min_width, "min_width", 1)
    high = np.inf if max_width is None else _whole_number(max_width, "max_width", low)
    if widths is None:
        wanted = [*DEFAULT_WIDTHS, low, *rng.integers(18, 1100, 3).tolist()]
        candidates = {-(-each // step) * step for each in wanted}
        if low > 1:
            candidates |= {-(-low // step) * step + extra * step for extra in range(3)}
        if high <= 4 * LONG_ROW:
            candidates |= {int(high) // step * step - fewer * step for fewer in range(2)}
    elif isinstance(widths, Iterable) and not isinstance(widths, str):
        candidates = {_whole_number(each, "an entry of widths", 1) for each in widths}
    else:
        raise TypeError(f"widths is {widths!r}; accepted: a list of row lengths")
    chosen = sorted(each for each in candidates if low <= each <= high and each % step == 0)
    if not chosen:
        raise ValueError(
            f"no width is left by widths={widths!r}, min_width={min_width}, max_width={max_width} "
            f"and multiple_of={multiple_of}; they must allow at least one"
        )
    return chosen


def _choose_layouts(layouts: Iterable[str] | str | None, available: tuple[str, ...]) -> tuple[str, ...]:
    """Packed inputs are always tried, since every probe needs them."""
    if layouts is None:
        return available
    names = list(layouts) if isinstance(layouts, Iterable) and not isinstance(layouts, str) else [layouts]
    for name in names:
        if name not in available:
            raise ValueError(f"layouts holds {name!r}; accepted for this array: {', '.join(available)}")
    return tuple(name for name in available if name == "packed" or name in names)
