"""How much work makes a tile, a task and a thread. These were measured, and no result depends on them."""

import math
from typing import NamedTuple

from halfmax.backends.cpu.geometry import Geometry
from halfmax.backends.cpu.job import BUFFER_BYTES, KEPT_BYTES, MAX_TILE_ROWS, OUT, SECOND, STAGE_BYTES, Variant
from halfmax.backends.cpu.runtime.thread_pool import usable_cores
from halfmax.core.layouts import ceil_div

ROWS_TILE_BYTES = 1 << 13
TRANSPOSED_TILE_BYTES = 1 << 13
LARGEST_TRANSPOSED_TILE_BYTES = 1 << 18
"""Beyond this, a smaller stage is worth more than lines of whole bundles."""
LINE_BYTES = 1024
"""Memory is slow unless it is read in stretches of about this size, or twice that if a row is long."""
WHOLE_LINE_BYTES = 4096
"""A tile of whole lines is one stretch, and up to twice as fast. Where memory is the limit, any that fits is taken."""
TRANSPOSED_INPUT_ROWS = 32
"""Enough for the elements of one position to fill a cache line."""
BLOCKS_AT_ONCE = 4
BYTES_PER_TASK = 1 << 16
BYTES_PER_THREAD = 1 << 17
UNITS_THAT_OVERLAP = 8
"""A task's last unit is finished alone, so longer tasks are faster."""
CACHED_BYTES = 1 << 23


class Sizes(NamedTuple):
    """Each is a field of the job's `Header`."""

    useful_threads: int
    has_scattered_lines: bool
    units: int
    units_per_task: int
    most_units_per_task: int
    parts_per_task: int
    blocks_at_once: int
    tile_rows: int
    tiles_across: int


def sizes_for(variant: Variant, geometry: Geometry) -> Sizes:
    itemsize, rows = variant.compute_bits // 8, geometry.across.size
    outer = math.prod(axis.size for axis in geometry.outer)
    width, row_elements = variant.target.vector_bytes // itemsize, geometry.length * geometry.fold.size
    elements = outer * rows * row_elements
    threads = max(1, elements * itemsize // BYTES_PER_THREAD)
    blocks_at_once = 1
    if geometry.is_split:
        vectors = 4 if geometry.fold.size == 1 else 1  # With a fold, the table's layout needs whole tiles alike.
        tile_rows, blocks_at_once = 1, BLOCKS_AT_ONCE if geometry.tiling == "rows" else vectors * width
    elif geometry.tiling == "rows":
        tile_rows = _contiguous_rows(variant, geometry, width, itemsize)
    elif geometry.tiling == "transposed":
        tile_rows = _transposed_rows(geometry, width, itemsize)
    else:
        tile_rows = _column_rows(variant, geometry, outer, min(threads, usable_cores()))
    tiles_across = ceil_div(rows, tile_rows)
    return Sizes(
        useful_threads=threads,
        has_scattered_lines=tiles_across > 1 and elements * itemsize > CACHED_BYTES,
        units=outer * tiles_across,
        units_per_task=ceil_div(BYTES_PER_TASK, min(tile_rows, rows) * row_elements * itemsize),
        most_units_per_task=UNITS_THAT_OVERLAP,
        parts_per_task=ceil_div(blocks_at_once * geometry.block, geometry.part_length),
        blocks_at_once=blocks_at_once,
        tile_rows=tile_rows,
        tiles_across=tiles_across,
    )


def _contiguous_rows(variant: Variant, geometry: Geometry, width: int, itemsize: int) -> int:
    inputs = sum(each.itemsize for each in variant.storages[: SECOND + 1] if each)
    fitting = ROWS_TILE_BYTES // (geometry.length * max(itemsize, inputs))
    rows = max(2, fitting) if fitting < width else width * min(4, fitting // width)
    if geometry.has_transposed_input:
        rows = max(rows, TRANSPOSED_INPUT_ROWS)
    padded_length = width * ceil_div(geometry.length, width)
    return min(rows, KEPT_BYTES // (padded_length * itemsize)) if variant.keeps_terms else rows


def _transposed_rows(geometry: Geometry, width: int, itemsize: int) -> int:
    fold = geometry.fold.size
    bytes_per_row = min(geometry.length, geometry.block) * fold * itemsize
    whole_bundles = 4 // math.gcd(4, fold) * width
    most = min(LARGEST_TRANSPOSED_TILE_BYTES // bytes_per_row, MAX_TILE_ROWS // fold, geometry.across.size // 2)
    if whole_bundles > most:
        return width
    fitting = min(TRANSPOSED_TILE_BYTES // bytes_per_row, 32 * width // fold)
    return whole_bundles * max(1, fitting // whole_bundles)


def _column_rows(variant: Variant, geometry: Geometry, outer: int, threads: int) -> int:
    itemsize, rows = variant.compute_bits // 8, geometry.across.size
    width = variant.target.vector_bytes // itemsize
    sharing = 1 if variant.is_long else threads  # Threads share a long row's parts, but need whole tiles of short ones.
    most = BUFFER_BYTES if variant.is_long or variant.storages[SECOND] else WHOLE_LINE_BYTES
    if variant.keeps_terms:
        most = min(most, 2 * STAGE_BYTES // geometry.length)
    padded, is_shared_evenly = width * ceil_div(rows, width), outer % sharing == 0 or outer >= 4 * sharing
    if padded * itemsize <= most and is_shared_evenly and not any(variant.gathered[:OUT]):
        return padded
    return _even_tiles(rows, outer, sharing, LINE_BYTES * (1 + variant.is_long) // itemsize, 4 * width)


def _even_tiles(rows: int, outer: int, threads: int, most: int, bundle: int) -> int:
    """The rows in tiles of about equal size, in whole bundles. If they are few, each thread gets as many."""
    tiles = ceil_div(rows, most)
    if outer * tiles < 4 * threads:
        tiles = ceil_div(threads * ceil_div(outer * tiles, threads), outer)
    return bundle * ceil_div(rows, bundle * tiles)
