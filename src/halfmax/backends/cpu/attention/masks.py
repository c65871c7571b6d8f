"""Which keys of a block a row sees. Scores are handled in bundles, and positions count from the block's first key."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.attention.config import Config
from halfmax.backends.cpu.attention.layout import BLOCK, COLUMN_AXIS, Args
from halfmax.backends.cpu.attention.rows import gathered, row_of, strides
from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.loops.copies import Spaced
from halfmax.backends.cpu.simd.arithmetic import where
from halfmax.backends.cpu.simd.lanes import all_true, first_lanes
from halfmax.backends.cpu.simd.memory import load, load_flags, store_record, stream
from halfmax.backends.cpu.simd.records import record_reader, write_record
from halfmax.backends.cpu.simd.types import Stream, Vec

HIDDEN = -math.inf


class Span(NamedTuple):
    """A range of a block's keys. An empty one is (BLOCK, 0), so that it adds nothing to a union."""

    start: int
    end: int


_span_at = record_reader(Span)


@subroutine
def find_spans(config: Config, args: Args, rows: int, block_start: int) -> Span:
    """Note for each row a span outside of which it sees no key, and return their union."""
    for row in range(rows):
        own = row_of(args, row)
        start, end = max(own.first_key - block_start, 0), min(own.end_key - block_start, BLOCK)
        if start < end and args.sizes.has_where | args.sizes.has_bias:
            start, end = _trimmed(config, args, row, block_start, Span(start, end))
        write_record(args.scratch + args.offsets.spans, row, Span(start, end) if start < end else Span(BLOCK, 0))
    return union_of_spans(config, args, 0, rows)


@kernel
def union_of_spans(config: Config, args: Args, first_row: int, rows: int) -> Span:
    """Its start is rounded down to `config.alignment`, so that a row's order of summation ignores the other rows."""
    start, end = BLOCK, 0
    for row in range(first_row, first_row + rows):
        own = span_of(args, row)
        start, end = min(start, own.start), max(end, own.end)
    return Span(start & -config.alignment, end)


@kernel
def span_of(args: Args, row: int) -> Span:
    record = _span_at(args.scratch + args.offsets.spans, row)
    return Span(record.start, record.end)


@kernel
def apply_masks(config: Config, args: Args, row: int, block_start: int, span: Span, scores: Stream) -> None:
    """In the bundles that cover `span`, add the bias, and replace the score of each hidden key with -inf."""
    bundle, step, own = config.bundle, config.step, span_of(args, row)
    if args.sizes.has_bias:
        biases = _biases(config, args, row, block_start)
        for at in range(own.start & -step, own.end, step):
            bias = load(bundle, biases, at, step)
            _write(scores, at, where(bias == HIDDEN, HIDDEN, load(bundle, scores, at, step) + bias))
    if args.sizes.has_where:
        flags = _flags(config, args, row, block_start)
        for at in range(own.start & -step, own.end, step):
            _write(scores, at, where(load_flags(bundle, flags, at, step), load(bundle, scores, at, step), HIDDEN))
    for at in range(span.start, min(own.start, span.end), step):
        _write(scores, at, where(first_lanes(bundle, own.start - at), HIDDEN, load(bundle, scores, at, step)))
    for at in range(max(own.end & -step, span.start), span.end, step):
        _write(scores, at, where(first_lanes(bundle, own.end - at), load(bundle, scores, at, step), HIDDEN))


@kernel
def _write(scores: Stream, at: int, values: Vec) -> None:
    """LLVM would turn a plain `store` of a select into a masked store, which is slow on AMD's cores."""
    store_record(scores, at, 0, values)


@kernel
def _trimmed(config: Config, args: Args, row: int, block_start: int, span: Span) -> Span:
    """Without the bundles at either end that `where` or the bias hides whole."""
    step, start, end = config.step, span.start, span.end
    flags, biases = _flags(config, args, row, block_start), _biases(config, args, row, block_start)
    while start < end and _is_hidden(config, args, flags, biases, start & -step):
        start = (start & -step) + step
    while start < end and _is_hidden(config, args, flags, biases, (end - 1) & -step):
        end = (end - 1) & -step
    return Span(start, end)


@kernel
def _is_hidden(config: Config, args: Args, flags: Stream, biases: Stream, at: int) -> bool:
    bundle, step = config.bundle, config.step
    if args.sizes.has_where and all_true(where(load_flags(bundle, flags, at, step), 1.0, 0.0) == 0.0):
        return True
    return args.sizes.has_bias != 0 and all_true(load(bundle, biases, at, step) == HIDDEN)


@kernel
def _flags(config: Config, args: Args, row: int, block_start: int) -> Stream:
    source, address = Spaced(row_of(args, row).where, strides(args, COLUMN_AXIS).where), 0
    if args.sizes.has_where:
        address = _in_whole_bundles(config, args, args.offsets.where, source, block_start, 1)
    return stream(config.where, address)


@kernel
def _biases(config: Config, args: Args, row: int, block_start: int) -> Stream:
    source, address = Spaced(row_of(args, row).bias, strides(args, COLUMN_AXIS).bias), 0
    if args.sizes.has_bias:
        address = _in_whole_bundles(config, args, args.offsets.bias, source, block_start, config.bias.itemsize)
    return stream(config.bias, address)


@kernel
def _in_whole_bundles(config: Config, args: Args, buffer: int, row: Spaced, block_start: int, itemsize: int) -> int:
    """The address of a block's share of a row. It is copied if it is strided, or a bundle would reach past its end."""
    source, count = Spaced(row.address + block_start * row.step, row.step), min(args.sizes.keys - block_start, BLOCK)
    if row.step == itemsize and count % config.step == 0:
        return source.address
    return gathered(args.scratch + buffer, source, count, itemsize)
