"""How much work makes a tile, a task and a thread. These sizes were measured, and no result depends on them."""

import math

from halfmax.backends.cpu.args import Sizes
from halfmax.backends.cpu.geometry import Geometry
from halfmax.backends.cpu.runtime.interface import Workload
from halfmax.backends.cpu.runtime.thread_pool import usable_cores
from halfmax.backends.cpu.scratch import BUFFER_BYTES, KEPT_BYTES, MAX_TILE_ROWS, STAGE_BYTES
from halfmax.backends.cpu.variant import OUT, SECOND, Variant
from halfmax.core.layouts import ceil_div

ROWS_TILE_BYTES = TRANSPOSED_TILE_BYTES = 1 << 13
MAX_TRANSPOSED_TILE_BYTES = 1 << 18
"""A tile that is a whole bundle wide is faster only while its transposed copy is smaller than this."""
LINE_BYTES = 1024
"""Memory is slow unless it is read in stretches of about this size, or twice that if a row is long."""
WHOLE_LINE_BYTES = 4096
"""A column tile that spans the whole inner axis is contiguous, and up to twice as fast. This is its usual limit."""
TRANSPOSED_INPUT_ROWS = 32
"""Enough for the elements of one position to fill a cache line."""
BLOCKS_AT_ONCE = 4
BYTES_PER_TASK, BYTES_PER_THREAD = 1 << 16, 1 << 17
MAX_UNITS_PER_TASK = 8
"""Writing a task's last unit cannot overlap with summing another, so longer tasks are faster."""
CACHE_BYTES = 1 << 23


def divide(variant: Variant, geometry: Geometry) -> tuple[Sizes, Workload]:
    """Divide a call into tiles for the kernel, and into tasks for the thread pool."""
    rows, outer = geometry.across.size, math.prod(axis.size for axis in geometry.outer)
    row_bytes = geometry.length * geometry.fold.size * variant.itemsize
    threads = max(1, outer * rows * row_bytes // BYTES_PER_THREAD)
    blocks_at_once = 1
    if geometry.is_split:
        # A folded tile's lane order depends on how many vectors it has. All tiles must agree, so each gets one.
        vectors = 4 if geometry.fold.size == 1 else 1
        tile_rows, blocks_at_once = 1, BLOCKS_AT_ONCE if geometry.tiling == "rows" else vectors * variant.width
    elif geometry.tiling == "rows":
        tile_rows = _contiguous_rows(variant, geometry)
    elif geometry.tiling == "transposed":
        tile_rows = _transposed_rows(variant, geometry)
    else:
        tile_rows = _column_rows(variant, geometry, outer, min(threads, usable_cores()))
    sizes = Sizes(
        length=geometry.length,
        block=geometry.block,
        parts=ceil_div(geometry.length, geometry.part_length),
        part_length=geometry.part_length,
        blocks_at_once=blocks_at_once,
        rows=rows,
        tile_rows=tile_rows,
        tiles_across=ceil_div(rows, tile_rows),
        along_rank=len(geometry.along),
        outer_rank=len(geometry.outer),
        has_scattered_lines=rows > tile_rows and outer * rows * row_bytes > CACHE_BYTES,
    )
    return sizes, Workload(
        units=outer * sizes.tiles_across,
        units_per_task=ceil_div(BYTES_PER_TASK, min(tile_rows, rows) * row_bytes),
        useful_threads=threads,
        max_units_per_task=MAX_UNITS_PER_TASK,
        parts=sizes.parts,
        parts_per_task=ceil_div(blocks_at_once * geometry.block, geometry.part_length),
    )


def _contiguous_rows(variant: Variant, geometry: Geometry) -> int:
    width, inputs = variant.width, sum(each.itemsize for each in variant.storages[: SECOND + 1] if each)
    fitting = ROWS_TILE_BYTES // (geometry.length * max(variant.itemsize, inputs))
    rows = max(2, fitting) if fitting < width else width * min(4, fitting // width)
    if geometry.has_transposed_input:
        rows = max(rows, TRANSPOSED_INPUT_ROWS)
    kept_bytes = width * ceil_div(geometry.length, width) * variant.itemsize
    return min(rows, KEPT_BYTES // kept_bytes) if variant.keeps_terms else rows


def _transposed_rows(variant: Variant, geometry: Geometry) -> int:
    width, fold = variant.width, geometry.fold.size
    bytes_per_row = min(geometry.length, geometry.block) * fold * variant.itemsize
    whole_bundles = 4 // math.gcd(4, fold) * width
    most = min(MAX_TRANSPOSED_TILE_BYTES // bytes_per_row, MAX_TILE_ROWS // fold, geometry.across.size // 2)
    if whole_bundles > most:
        return width
    fitting = min(TRANSPOSED_TILE_BYTES // bytes_per_row, 32 * width // fold)
    return whole_bundles * max(1, fitting // whole_bundles)


def _column_rows(variant: Variant, geometry: Geometry, outer: int, threads: int) -> int:
    width, itemsize, rows = variant.width, variant.itemsize, geometry.across.size
    sharing = 1 if variant.is_long else threads  # Threads share a long row's parts, but need whole tiles of short ones.
    # With long rows or two inputs, memory is the bottleneck, so the widest tile that fits is best.
    most = BUFFER_BYTES if variant.is_long or variant.storages[SECOND] else WHOLE_LINE_BYTES
    if variant.keeps_terms:
        most = min(most, 2 * STAGE_BYTES // geometry.length)
    padded, is_shared_evenly = width * ceil_div(rows, width), outer % sharing == 0 or outer >= 4 * sharing
    if padded * itemsize <= most and is_shared_evenly and not any(variant.gathered[:OUT]):
        return padded
    return _even_tiles(rows, outer, sharing, LINE_BYTES * (1 + variant.is_long) // itemsize, 4 * width)


def _even_tiles(rows: int, outer: int, threads: int, most: int, bundle: int) -> int:
    """The rows in a tile, so that tiles are about equal and whole bundles. Few tiles are shared out evenly."""
    tiles = ceil_div(rows, most)
    if outer * tiles < 4 * threads:
        tiles = ceil_div(threads * ceil_div(outer * tiles, threads), outer)
    return bundle * ceil_div(rows, bundle * tiles)
