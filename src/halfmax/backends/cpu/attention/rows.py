"""Where a unit's operands lie. Its rows are ordered by query and then by head, so that neighbours see similar keys."""

from typing import NamedTuple

from halfmax.backends.cpu.attention.config import Config
from halfmax.backends.cpu.attention.layout import BLOCK, COLUMN_AXIS, HEAD_AXIS, OUTER_AXES, ROW_AXIS, Args, Operands
from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.loops.copies import Spaced, copy_spaced, copy_transposed
from halfmax.backends.cpu.products import Matrix, below
from halfmax.backends.cpu.simd.arithmetic import where
from halfmax.backends.cpu.simd.lanes import first_lanes
from halfmax.backends.cpu.simd.memory import CACHE_LINE, load, prefetch, store, stream
from halfmax.backends.cpu.simd.quads import QUAD
from halfmax.backends.cpu.simd.records import record_reader, write_record
from halfmax.backends.cpu.simd.system import read_constant


class Unit(NamedTuple):
    operands: Operands
    """The addresses at its key head."""
    first_row: int
    rows: int
    first_key: int
    end_key: int
    """The keys that `causal` and `window` leave to any of its rows."""
    following: Operands
    """The next unit's addresses, for prefetching."""


class NextBlock(NamedTuple):
    """What a thread will probably read after the current block."""

    keys: Matrix
    values: Matrix
    length: int
    query_distance: int
    y_distance: int
    """From a row's address to that of the same row in the next unit, or 0 if the current unit goes on."""


class Row(NamedTuple):
    """One row's addresses, and the keys that `causal` and `window` leave to it."""

    query: int
    where: int
    bias: int
    y: int
    unrounded: int
    logsumexp: int
    first_key: int
    end_key: int


operands_at, _row_at = record_reader(Operands, is_constant=True), record_reader(Row)
_OPERANDS_BYTES = 8 * len(Operands._fields)


@kernel
def strides(args: Args, axis: int) -> Operands:
    return operands_at(args.axes, axis)


@kernel
def row_of(args: Args, row: int) -> Row:
    return _row_at(args.scratch + args.offsets.rows, row)


@kernel
def scaled_queries(args: Args) -> Matrix:
    return Matrix(args.scratch + args.offsets.queries, args.offsets.query_stride)


@subroutine
def unit_at(args: Args, addresses: int, number: int) -> Unit:
    sizes, rows = args.sizes, args.sizes.group * args.sizes.queries
    units_per_head = -(-rows // sizes.unit_rows)
    head, place = divmod(number, units_per_head)
    first_row = place * sizes.unit_rows
    count = min(sizes.unit_rows, rows - first_row)
    first_key, end_key = (
        _seen(args, first_row // sizes.group)[0],
        _seen(args, (first_row + count - 1) // sizes.group)[1],
    )
    own, following = _key_head(args, addresses, head), _key_head(args, addresses, (number + 1) // units_per_head)
    return Unit(own, first_row, count, first_key, end_key, following)


@kernel
def next_block(args: Args, unit: Unit, start: int) -> NextBlock:
    own, operands, first, down = unit.operands, unit.operands, start + BLOCK, strides(args, ROW_AXIS)
    if first >= unit.end_key:
        operands, first = unit.following, unit.first_key & -BLOCK
    keys, values = below(Matrix(operands.key, down.key), first), below(Matrix(operands.value, down.value), first)
    return NextBlock(keys, values, min(BLOCK, args.sizes.keys - first), operands.query - own.query, operands.y - own.y)


@kernel
def prefetch_share(config: Config, args: Args, upcoming: NextBlock, row: int) -> None:
    """One row's share of the next block, so that packing it need not wait for memory."""
    sizes = args.sizes
    for key in range(row, upcoming.length, sizes.unit_rows):
        _prefetch(config, below(upcoming.keys, key).address, sizes.size * config.key.storage.itemsize)
        _prefetch(config, below(upcoming.values, key).address, sizes.value_size * config.value.storage.itemsize)
    if upcoming.y_distance:
        _prefetch(config, row_of(args, row).query + upcoming.query_distance, sizes.size * config.y.itemsize)
        _prefetch(config, row_of(args, row).y + upcoming.y_distance, sizes.value_size * config.y.itemsize)


@subroutine
def prepare_rows(config: Config, args: Args, unit: Unit) -> None:
    """Fill the table of rows, and widen and scale the queries."""
    sizes, width, itemsize = args.sizes, config.width, config.query.itemsize
    (query, head), scale = divmod(unit.first_row, sizes.group), args.scalars.scale * sizes.scale
    step = strides(args, COLUMN_AXIS).query
    for row in range(unit.rows):
        own = _moved(_moved(unit.operands, strides(args, HEAD_AXIS), head), strides(args, ROW_AXIS), query)
        first_key, end_key = _seen(args, query)
        record = Row(own.query, own.where, own.bias, own.y, own.unrounded, own.logsumexp, first_key, end_key)
        write_record(args.scratch + args.offsets.rows, row, record)
        source, to = own.query, below(scaled_queries(args), row).address
        if step != itemsize:
            source = gathered(args.scratch + args.offsets.gathered_keys, Spaced(source, step), sizes.size, itemsize)
        stored, scaled, whole = stream(config.query, source), stream(config.compute, to), sizes.size & -width
        for at in range(0, whole, width):
            store(scaled, at, width, load(config.lanes, stored, at, width) * scale)
        if whole < sizes.size:  # The products need zeros up to a whole vector.
            rest = load(config.lanes, stored, whole, sizes.size - whole) * scale
            store(scaled, whole, width, where(first_lanes(config.lanes, sizes.size - whole), rest, 0.0))
        head += 1
        if head == sizes.group:
            query, head = query + 1, 0


@kernel
def gathered(buffer: int, source: Spaced, count: int, itemsize: int) -> int:
    copy_spaced(Spaced(buffer, itemsize), source, count, itemsize, True)
    return buffer


@subroutine
def contiguous_rows(buffer: int, source: Matrix, step: int, rows: int, length: int, itemsize: int) -> Matrix:
    """Rows whose elements are `step` bytes apart, as a matrix: in place if they are contiguous, or else copied."""
    if step == itemsize or length == 1:
        return source
    copy = Matrix(buffer, length * itemsize)
    if source.stride == itemsize and min(rows, length) >= QUAD:
        copy_transposed(Spaced(buffer, copy.stride), Spaced(source.address, step), rows, length, itemsize)
    else:
        for row in range(rows):
            gathered(below(copy, row).address, Spaced(below(source, row).address, step), length, itemsize)
    return copy


@kernel
def _key_head(args: Args, addresses: int, number: int) -> Operands:
    first, rank = operands_at(addresses, 0), args.sizes.outer_rank
    operands = _moved(first, first, 0)
    for axis in range(rank):
        number, index = divmod(number, read_constant(args.axes + (OUTER_AXES + rank) * _OPERANDS_BYTES + 8 * axis))
        operands = _moved(operands, strides(args, OUTER_AXES + axis), index)
    return operands


@kernel
def _prefetch(config: Config, address: int, size: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        prefetch(config.lanes, stream(config.compute, address + offset), 0)


@kernel
def _seen(args: Args, query: int) -> tuple[int, int]:
    sizes = args.sizes
    end = max(query + 1 + sizes.keys - sizes.queries, 0) if sizes.causal else sizes.keys
    return max(end - sizes.window, 0), end


@kernel
def _moved(start: Operands, step: Operands, count: int) -> Operands:
    return Operands(
        start.query + count * step.query,
        start.key + count * step.key,
        start.value + count * step.value,
        start.where + count * step.where,
        start.bias + count * step.bias,
        start.y + count * step.y,
        start.unrounded + count * step.unrounded,
        start.logsumexp + count * step.logsumexp,
    )
