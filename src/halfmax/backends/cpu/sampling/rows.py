"""Finding a row's operands, and reading its logits block by block in any layout."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.runtime.interface import Task, record_struct
from halfmax.backends.cpu.sampling import layout
from halfmax.backends.cpu.sampling.config import Config
from halfmax.backends.cpu.sampling.layout import LINE_BYTES, WHERE, Sizes, X
from halfmax.backends.cpu.simd.arithmetic import maximum, minimum, splat, where
from halfmax.backends.cpu.simd.lanes import max_of_vectors
from halfmax.backends.cpu.simd.memory import load, load_flags, store, stream
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.simd.selection import copy_item, max_of_lanes, read_item, write_item
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.system import copy_bytes, read_constant
from halfmax.backends.cpu.simd.types import Lanes, Stream, Vec

TABLE_AT = record_struct(Sizes).size
ITEMSIZES, ALONG, OUTER = range(3)
"""The lines of the table: see `Sizes`."""

task_at, _sizes_at = record_reader(Task), record_reader(Sizes, is_constant=True)


class Args(NamedTuple):
    sizes: Sizes
    table: int
    operands: int
    scratch: int


class Row(NamedTuple):
    """The addresses of a row's first logit and first mask element, and their strides in bytes."""

    x: int
    where: int
    x_stride: int
    where_stride: int
    length: int


class Block(NamedTuple):
    """Contiguous logits and their mask. The size is a whole number of bundles, since a short block is padded."""

    x: int
    where: int
    size: int


@kernel
def args_of(task: Task) -> Args:
    return Args(_sizes_at(task.args, 0), task.args + TABLE_AT, task.operands, task.scratch)


@kernel
def table_entry(args: Args, line: int, slot: int) -> int:
    """Slot -1 gives an axis's size."""
    return read_constant(args.table + line * LINE_BYTES + 8 * (1 + slot))


@kernel
def address_of(args: Args, slot: int, row_number: int) -> int:
    address, last = read_constant(args.operands + 8 * slot), OUTER + args.sizes.outer_rank - 1
    for line in range(OUTER, last):
        row_number, index = divmod(row_number, table_entry(args, line, -1))
        address += index * table_entry(args, line, slot)
    return address + row_number * table_entry(args, last, slot)


@kernel
def row_at(config: Config, args: Args, number: int) -> Row:
    x, mask = address_of(args, X, number), address_of(args, WHERE, number) if config.has_mask else 0
    return Row(x, mask, table_entry(args, ALONG, X), table_entry(args, ALONG, WHERE), args.sizes.length)


@kernel
def packed(config: Config, args: Args, row: Row) -> Row:
    """A strided row is gathered once if it fits in scratch. Otherwise each pass gathers its blocks again."""
    if _is_packed(config, row) or row.length > layout.MAX_COPIED_LENGTH:
        return row
    x, mask = args.scratch + layout.COPIED_X_AT, args.scratch + layout.COPIED_WHERE_AT
    _gather(config, row, 0, Block(x, mask, row.length))
    return Row(x, mask, config.x.itemsize, 1, row.length)


@kernel
def _is_packed(config: Config, row: Row) -> bool:
    return row.x_stride == config.x.itemsize and (row.where_stride == 1 or not config.has_mask)


@kernel
def write_index(config: Config, args: Args, address: int, index: int) -> None:
    if table_entry(args, ITEMSIZES, layout.INDICES) == 4:
        write_item(stream(config.int32, address), 0, index)
    else:
        write_item(stream(config.int64, address), 0, index)


@kernel
def read_setting(config: Config, args: Args, slot: int, row_number: int, default: float) -> float:
    """The row's value of a float operand, if the call has that operand."""
    itemsize = table_entry(args, ITEMSIZES, slot)
    if itemsize == 0:
        return default
    address = address_of(args, slot, row_number)
    if itemsize == 4:
        return read_item(stream(config.float32, address), 0)
    return read_item(stream(config.float64, address), 0)


@kernel
def in_scratch(config: Config, args: Args, offset: int) -> Stream:
    """An array in the compute format."""
    return stream(config.compute, args.scratch + offset)


@kernel
def block_table(config: Config, args: Args, offset: int) -> Stream:
    """A float64 for each block."""
    return stream(config.float64, args.scratch + offset)


@kernel
def staging(args: Args, size: int) -> Block:
    return Block(args.scratch + layout.STAGED_X_AT, args.scratch + layout.STAGED_WHERE_AT, size)


@kernel
def block_count(config: Config, row: Row) -> int:
    return (row.length + config.block_length - 1) // config.block_length


@kernel
def block_at(config: Config, args: Args, row: Row, number: int) -> Block:
    """One of the row's blocks: where it lies if vectors can load it there, and otherwise copied to scratch."""
    first = number * config.block_length
    count = min(config.block_length, row.length - first)
    if _is_packed(config, row) and count % config.bundle_width == 0:
        return Block(row.x + first * config.x.itemsize, row.where + first, count)
    return staged(config, args, row, first, count, 0)


@subroutine
def staged(config: Config, args: Args, row: Row, first: int, count: int, place: int) -> Block:
    """Copy part of a row to the staging area, from element `place` on, and pad it with -inf."""
    area = staging(args, (count + config.bundle_width - 1) & -config.bundle_width)
    block = Block(area.x + place * config.x.itemsize, area.where + place, area.size)
    _gather(config, row, first, Block(block.x, block.where, count))
    for index in range(count, block.size, config.width):
        store(stream(config.x, block.x), index, config.width, splat(config.lanes, -math.inf))
    return block


@kernel
def _gather(config: Config, row: Row, first: int, destination: Block) -> None:
    _copy(config.x, destination.x, row.x, row.x_stride, first, destination.size)
    if config.has_mask:
        _copy(config.mask, destination.where, row.where, row.where_stride, first, destination.size)


@kernel
def _copy(storage: Storage, destination: int, source: int, stride: int, first: int, count: int) -> None:
    if stride == storage.itemsize:
        copy_bytes(destination, source + first * stride, count * stride)
    else:
        for index in range(count):
            copy_item(storage, destination + index * storage.itemsize, source + (first + index) * stride)


@kernel
def logits(config: Config, lanes: Lanes, block: Block, index: int) -> Vec:
    """What `where` leaves out reads as -inf. A single vector is in index order, but a bundle need not be."""
    x = load(lanes, stream(config.x, block.x), index, lanes.width)
    if config.has_mask:
        return where(load_flags(lanes, stream(config.mask, block.where), index, lanes.width), x, -math.inf)
    return x


@subroutine
def find_maxima(config: Config, args: Args, row: Row) -> float:
    """The row's maximum, or +inf if it has a NaN. For each block, a vector of lane-wise maxima goes to scratch."""
    maxima, row_max = in_scratch(config, args, layout.MAXIMA_AT), splat(config.lanes, -math.inf)
    blocks = block_count(config, row)
    for number in range(blocks):
        block, largest = block_at(config, args, row, number), splat(config.bundle, -math.inf)
        for index in range(0, block.size, config.bundle_width):
            largest = maximum(minimum(logits(config, config.bundle, block, index), math.inf), largest)
        store(maxima, number * config.width, config.width, max_of_vectors(largest))
        row_max = maximum(max_of_vectors(largest), row_max)
    pad(config, maxima, blocks * config.width)
    return max_of_lanes(row_max)


@kernel
def block_maxima(config: Config, args: Args, number: int) -> Vec:
    return load(config.lanes, in_scratch(config, args, layout.MAXIMA_AT), number * config.width, config.width)


@kernel
def pad(config: Config, values: Stream, count: int) -> None:
    """Let a list in scratch be read in whole bundles."""
    store(values, count, config.bundle_width, splat(config.bundle, -math.inf))
