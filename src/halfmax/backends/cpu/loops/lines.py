"""Reading, computing and writing the vectors of a line, for every tiling.

A loop takes a *bundle* of four vectors at a time, and then single vectors, the last of which may be partial.
A bundle's instructions come out interleaved, which hides their latency better than unrolling does.
"""

import math
from typing import Any, NamedTuple

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.loops.config import Config
from halfmax.backends.cpu.loops.operands import Line, Upcoming
from halfmax.backends.cpu.simd.arithmetic import fma, where
from halfmax.backends.cpu.simd.lanes import first_lanes
from halfmax.backends.cpu.simd.memory import load, load_flags, prefetch, store
from halfmax.backends.cpu.simd.types import Lanes, Stream, Vec

LOWEST = -math.inf


class Span(NamedTuple):
    """The `size` elements of a line from index `at` on, which make one bundle or vector."""

    line: Line
    at: int
    size: int


@kernel
def sweep(config: Config, args: Args, step: Any, line: Line, length: int, upcoming: Upcoming, given: Any) -> None:
    """Call `step(config, args, lanes, span, given)` for each bundle or vector of a line."""
    index = 0
    while index + config.bundle.width <= length:
        prefetch_bundle(config, args, upcoming, index)
        step(config, args, config.bundle, Span(line, index, config.bundle.width), given)
        index += config.bundle.width
    while index + config.width <= length:
        step(config, args, config.lanes, Span(line, index, config.width), given)
        index += config.width
    if not line.is_staged and index < length:  # Staged lines are padded to whole vectors.
        step(config, args, config.lanes, Span(line, index, length - index), given)


@kernel
def prefetch_bundle(config: Config, args: Args, upcoming: Upcoming, index: int) -> None:
    if config.op.prefetches or (args.sizes.has_scattered_lines and not config.tiling.is_packed_along):
        prefetch(config.bundle, upcoming.first, index)
        prefetch(config.bundle, upcoming.second, index)
        prefetch(config.bundle, upcoming.out, index)


@kernel
def read(config: Config, args: Args, lanes: Lanes, span: Span) -> tuple[Vec, Vec]:
    """Each element's two values, with the kernel's padding in the lanes that are masked or past the end."""
    first, second = _values(config, args, lanes, span)
    is_counted = first_lanes(lanes, span.size) & load_flags(lanes, span.line.mask, span.at, span.size)
    return where(is_counted, first, config.op.padding), where(is_counted, second, config.op.second_padding)


@kernel
def key_at(config: Config, args: Args, lanes: Lanes, span: Span, key: Any, basis: Any) -> Vec:
    first, second = read(config, args, lanes, span)
    return key(config, args, basis, first, second)


@kernel
def terms_at(config: Config, args: Args, lanes: Lanes, span: Span, basis: Any, is_extreme: bool, kept: Stream) -> Any:
    first, second = read(config, args, lanes, span)
    terms = config.op.terms(config, args, basis, is_extreme, first, second)
    if config.keeps_terms:
        store(kept, span.at, lanes.width, terms[0])
    return terms


@kernel
def finish_at(config: Config, args: Args, lanes: Lanes, span: Span, conclusion: Any, kept: Stream) -> None:
    first, second = _values(config, args, lanes, span)
    if config.keeps_terms:
        first = load(lanes, kept, span.at, lanes.width)
    write(config, args, lanes, span, config.op.finish(config, args, conclusion, first, second))


@kernel
def write(config: Config, args: Args, lanes: Lanes, span: Span, result: Vec) -> None:
    line, index, count = span
    result = where(load_flags(lanes, line.mask, index, count), result, config.op.masked_result)
    if config.has_alpha and not line.is_staged:
        result *= args.scalars.alpha
    if config.has_beta and not line.is_staged:
        result = fma(load(lanes, line.out, index, count), args.scalars.beta, result)
    store(line.out, index, count, result)


@kernel
def _values(config: Config, args: Args, lanes: Lanes, span: Span) -> tuple[Vec, Vec]:
    line, index, count = span
    first, second = load(lanes, line.first, index, count), load(lanes, line.second, index, count)
    if line.is_staged:
        return first, second
    return config.op.values(config, args, first, second, load(lanes, line.third, index, count))
