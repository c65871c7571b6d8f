"""Divides a call of attention into units, and lays out the kernel's scratch."""

import math
import struct
from functools import lru_cache
from itertools import accumulate
from typing import Any

from halfmax.backends.cpu.attention.layout import (
    BLOCK,
    MAX_PANEL_BYTES,
    MAX_UNIT_ROWS,
    MAX_UNPACKED_ROWS,
    PACKED_TILE_ROWS,
    SHIFT_VECTORS,
    Operands,
    Scratch,
    Sizes,
    Variant,
)
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.runtime.interface import FINISH, SCRATCH_BYTES, Plan, Workload, build_plan, record_struct
from halfmax.backends.cpu.runtime.thread_pool import usable_cores
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.targets import current_target
from halfmax.core.declaration import Request
from halfmax.core.layouts import ceil_div

# These affect only speed. Work is counted in multiply-adds, and reading a key as three more rows.
WORK_PER_THREAD, WORK_PER_TASK, ROWS_PER_READ = 1 << 16, 1 << 17, 3
UNITS_PER_THREAD = 4
MIN_UNIT_ROWS = 96
"""With fewer, packing the keys and values for each unit costs too much."""
CACHE_LINE = 64

_SIZES, _SCRATCH = record_struct(Sizes), record_struct(Scratch)


def make_plan(request: Request, layouts: dict[str, Any], is_new: bool) -> Plan | None:
    """None for heads so large that a block of keys would not fit in the scratch."""
    dtypes = tuple([layouts.get(name, layouts["query"])[2] for name in ("query", "key", "value", "bias")])
    target, variant = current_target(), _variant(dtypes, request.needs_float64)
    (*batch, heads, queries, value_size), (key_heads, keys, size) = layouts["y"][0], layouts["key"][0][-3:]
    group, outer = heads // key_heads, key_heads * math.prod(batch)
    rows, window = group * queries, min(request.option("window") or keys, keys)
    unit_rows, is_packed = _unit_rows(rows, outer), rows > MAX_UNPACKED_ROWS
    sizes = Sizes(
        group=group,
        queries=queries,
        keys=keys,
        size=size,
        value_size=value_size,
        unit_rows=unit_rows,
        tile_rows=PACKED_TILE_ROWS if is_packed else rows,
        is_packed=is_packed,
        outer_rank=1 + len(batch),
        causal=request.option("causal"),
        window=window,
        has_where="where" in layouts,
        has_bias="bias" in layouts,
        has_statistics="logsumexp" in layouts,
        scale=size**-0.5 if request.option("scales_by_size") else 1.0,
        headroom=keys.bit_length() + 1,
    )
    scratch = _scratch(unit_rows, sizes.tile_rows, size, value_size, variant.compute_bits // 8, target.vector_bytes)
    room = (SCRATCH_BYTES - scratch.summaries) // (unit_rows * scratch.summary_stride)
    if room < 1:
        return None

    blocks, units = ceil_div(keys, BLOCK), outer * ceil_div(rows, unit_rows)
    key_work = (unit_rows + ROWS_PER_READ) * (size + value_size)
    unit_work = key_work * min(keys, window + queries)
    workload = Workload(
        units=units,
        units_per_task=ceil_div(WORK_PER_TASK, unit_work),
        useful_threads=max(1, units * unit_work // WORK_PER_THREAD),
        parts=blocks if blocks <= room and unit_work >= 4 * WORK_PER_TASK else 1,
        parts_per_task=ceil_div(WORK_PER_TASK, key_work * BLOCK),
        idle_stages=FINISH,
        flushes_subnormals=not request.needs_float64,
        new_bytes=math.prod(layouts["y"][0]) * layouts["y"][2].itemsize if len(request.results) == 1 else 0,
    )
    args = _SIZES.pack(*sizes) + _SCRATCH.pack(*scratch) + _axes(layouts, group)
    recipe = Recipe("halfmax.backends.cpu.attention.kernel.build", target, variant)
    return build_plan(recipe, workload, args, map(Operands._fields.index, layouts))


# A growing cache needs a new plan for each token, so the steps that do not depend on its length are cached.
@lru_cache(maxsize=256)
def _variant(dtypes: tuple[Any, ...], needs_float64: bool) -> Variant:
    query, key, value, bias = (Storage(each.type.__name__, each.itemsize, not each.isnative) for each in dtypes)
    itemsize = max(4, *(each.itemsize for each in dtypes))
    return Variant(query, key, value, bias, 64 if needs_float64 else 8 * itemsize, itemsize)


@lru_cache(maxsize=256)
def _unit_rows(rows: int, outer: int) -> int:
    """Rows in each of about equal units: as many as the cache holds, or fewer if the threads need more units."""
    wanted = min(ceil_div(UNITS_PER_THREAD * usable_cores(), outer), rows // MIN_UNIT_ROWS)
    count = max(ceil_div(rows, MAX_UNIT_ROWS), wanted)
    return min(rows, ceil_div(rows, count * PACKED_TILE_ROWS) * PACKED_TILE_ROWS)


@lru_cache(maxsize=256)
def _scratch(rows: int, tile_rows: int, size: int, value_size: int, itemsize: int, vector_bytes: int) -> Scratch:
    def padded(elements: int) -> int:
        return ceil_div(elements * itemsize, MAX_PANEL_BYTES) * MAX_PANEL_BYTES

    # Strides are an odd number of cache lines, so that the rows of a tile fall in different cache sets.
    key_bytes, value_bytes = padded(size), padded(value_size)
    score_stride, query_stride = padded(BLOCK) + CACHE_LINE, key_bytes + CACHE_LINE
    summary_stride = (2 * vector_bytes + value_bytes) | CACHE_LINE
    summaries = rows * summary_stride
    lengths = [
        *(rows * 8 * 8, rows * 2 * 8, rows * 8),  # rows, spans, headrooms
        *(BLOCK, BLOCK * 8, score_stride),  # where, bias, marks
        tile_rows * SHIFT_VECTORS * vector_bytes,
        *(2 * tile_rows * score_stride, rows * query_stride),
        *(BLOCK * key_bytes, BLOCK * value_bytes, BLOCK * value_bytes),  # gathered keys and values, cleaned values
        *(BLOCK * (key_bytes + MAX_PANEL_BYTES), (BLOCK + 1) * value_bytes),  # panels
        *(tile_rows * summary_stride, summaries, summaries),  # section sums, totals, errors
    ]
    offsets = accumulate([ceil_div(each, CACHE_LINE) * CACHE_LINE for each in lengths], initial=0)
    return Scratch._make([*offsets, score_stride, query_stride, summary_stride])


def _axes(layouts: dict[str, Any], group: int) -> bytes:
    """Each axis's strides, with the heads split into a group and the key heads; then the outer axes' sizes."""
    given = [layouts.get(name) for name in Operands._fields]
    shape = layouts["y"][0]
    axes = [[each[1][axis] if each and each[0][axis] > 1 else 0 for each in given] for axis in range(len(shape))][::-1]
    by_key_head = [
        stride if name in ("key", "value") else stride * group
        for name, stride in zip(Operands._fields, axes[2], strict=True)
    ]
    words = [stride for axis in (*axes[:3], by_key_head, *axes[3:]) for stride in axis]
    words += [shape[-3] // group, *reversed(shape[:-3])]
    return struct.pack(f"{len(words)}q", *words)
