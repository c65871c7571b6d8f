"""Chooses a product's method and blocks from its operands' layouts."""

import math
from typing import Any

from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.linear.layout import (
    MAX_BLOCK_ELEMENTS,
    MAX_FEW_ROWS,
    PACKED_DEPTH,
    Args,
    BatchAxis,
    Method,
    Operands,
    Variant,
)
from halfmax.backends.cpu.runtime.interface import Plan, Workload, build_plan, record_struct
from halfmax.backends.cpu.runtime.thread_pool import usable_cores
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.targets import current_target
from halfmax.core.declaration import Request
from halfmax.core.layouts import Axis, ceil_div, merged

# These sizes were measured, and no result depends on them.
PACKED_BYTES = 192 << 10
"""A block of packed weights stays in the L2 cache."""
MAX_BLOCK_COLUMNS = 2048
MAX_COMBINATIONS = 24
COMBINED_ROWS, COMBINED_BYTES = 64, 96 << 10
"""The rows of weights that are being combined, and as many that are being prefetched, stay in the L2 cache."""
STREAMED_TASK_BYTES = 1 << 18
PRODUCTS_PER_THREAD = 1 << 17
ROWS_AS_SLOW_AS_MEMORY = 4
"""Reading a weight takes as long as multiplying it by about this many rows."""
COLUMN_MULTIPLE, COMBINED_MULTIPLE, ROW_MULTIPLE = 16, 64, 24

_ARGS, _BATCH_AXIS = record_struct(Args), record_struct(BatchAxis)


def make_plan(request: Request, layouts: dict[str, Any], is_new: bool) -> Plan:
    options = dict(zip(request.op.options, request.options, strict=True))
    (y_shape, _, y_dtype), has_bias = layouts["y"], "bias" in layouts
    x, weight = (_strides(layouts[name], options.get(f"transposes_{name}", False)) for name in ("x", "weight"))
    bias = _strides(layouts["bias"], False) if has_bias else [0] * len(y_shape)
    columns, depth = y_shape[-1], layouts["x"][0][-2 if options.get("transposes_x") else -1]

    # The innermost axes that share a weight are the rows of one product.
    leading = zip(y_shape[:-1], x, [*weight[:-2], 0], bias, strict=False)
    batch = merged([Axis(size, tuple(strides)) for size, *strides in leading][::-1], 3)
    rows, (x_row_stride, _, bias_row_stride) = batch.pop(0) if batch[0].strides[1] == 0 else Axis(1, (0, 0, 0))
    count = math.prod([axis.size for axis in batch])

    dtypes = [layouts.get(name, layouts["y"])[2] for name in Operands._fields]
    method: Method = "packed" if options.get("packs") else _method(rows, weight, dtypes[1].itemsize)
    x_storage, weight_storage, bias_storage, y_storage = map(_storage, dtypes)
    y_storage = y_storage._replace(has_short_nans=all(each.name == "bfloat16" for each in dtypes))
    bits = 64 if any(each.itemsize == 8 for each in dtypes) else 32
    variant = Variant(method, x_storage, weight_storage, bias_storage, y_storage, bits)

    threads = max(1, count * (rows + ROWS_AS_SLOW_AS_MEMORY) * columns * depth // PRODUCTS_PER_THREAD)
    block_rows, block_columns = _block(variant, rows, columns, depth, ceil_div(min(threads, usable_cores()), count))
    workload = Workload(
        units=count * ceil_div(rows, block_rows) * ceil_div(columns, block_columns),
        units_per_task=ceil_div(PRODUCTS_PER_THREAD // 4, block_rows * block_columns * depth),
        useful_threads=threads,
        new_bytes=math.prod(y_shape) * y_dtype.itemsize if is_new else 0,
    )
    strides = (x_row_stride, x[-1], weight[-2], weight[-1], has_bias, bias_row_stride, bias[-1])
    args = _ARGS.pack(rows, columns, depth, block_rows, block_columns, *strides, len(batch))
    table = b"".join(_BATCH_AXIS.pack(axis.size, *axis.strides) for axis in batch)
    recipe = Recipe("halfmax.backends.cpu.linear.kernel.build", current_target(), variant)
    return build_plan(recipe, workload, args + table, map(Operands._fields.index, layouts))


def _strides(layout: Any, is_transposed: int) -> list[int]:
    """A broadcast leading axis has stride 0."""
    shape, strides, _ = layout
    own = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return [*own[:-2], own[-1], own[-2]] if is_transposed else own


def _method(rows: int, weight_strides: list[int], itemsize: int) -> Method:
    if weight_strides[-1] == itemsize and rows <= MAX_FEW_ROWS:
        return "inner_products"
    return "row_combinations" if weight_strides[-2] == itemsize and rows <= MAX_COMBINATIONS else "packed"


def _storage(dtype: Any) -> Storage:
    return Storage(dtype.type.__name__, dtype.itemsize, swapped=not dtype.isnative)


def _block(variant: Variant, rows: int, columns: int, depth: int, threads: int) -> tuple[int, int]:
    """The rows and columns of a unit of work, such that `threads` get equal shares of one product."""
    if variant.method == "row_combinations":
        most = COMBINED_BYTES // (min(depth, COMBINED_ROWS) * variant.weight.itemsize)
        return rows, _even_part(columns, min(most, MAX_BLOCK_COLUMNS), COMBINED_MULTIPLE, threads)
    if variant.method == "inner_products":
        most = STREAMED_TASK_BYTES // (depth * variant.weight.itemsize)
        return rows, _even_part(columns, min(max(most, 16 * rows), MAX_BLOCK_COLUMNS), COLUMN_MULTIPLE, threads)
    most = min(PACKED_BYTES // (min(depth, PACKED_DEPTH) * variant.compute_bits // 8), MAX_BLOCK_COLUMNS)
    # Threads that share the columns each widen all of x, and threads that share the rows each pack all the weights.
    panel = current_target().vector_bytes // 2
    block_columns = _even_part(columns, most, panel, threads if columns > rows else 1)
    column_blocks = ceil_div(columns, block_columns)
    sharing = 1 if column_blocks >= 8 * threads else threads // math.gcd(threads, column_blocks)
    return _even_part(rows, MAX_BLOCK_ELEMENTS // max(most, block_columns), ROW_MULTIPLE, sharing), block_columns


def _even_part(size: int, most: int, multiple: int, threads: int) -> int:
    """A multiple of `multiple` that cuts `size` into about equal parts of at most `most`, as many for each thread."""
    parts = threads * ceil_div(size, threads * max(multiple, most - most % multiple))
    return min(size, multiple * ceil_div(size, parts * multiple))
