"""Turns a request and its operands' layouts into the kernels to launch, and their sizes and strides."""

import importlib
import math
from functools import lru_cache
from typing import Any, NamedTuple

from halfmax.backends.gpu import tuning
from halfmax.backends.gpu.args import Sizes, Strides
from halfmax.backends.gpu.config import Config, Operand, Variant, config_of
from halfmax.backends.gpu.geometry import Geometry, geometry_of
from halfmax.backends.gpu.kernels.base import RowKernel
from halfmax.backends.gpu.loops import schedules
from halfmax.core.declaration import Request
from halfmax.core.formats import FLOAT32, FLOAT64
from halfmax.core.layouts import ceil_div


class Layout(NamedTuple):
    """An operand without its data."""

    name: str
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, and not negative."""
    starts_aligned: bool


class Plan(NamedTuple):
    config: Config
    launches: tuple[tuple[Any, int], ...]
    """Each Triton kernel, and its number of programs."""
    strides: tuple[Strides, ...]
    sizes: Sizes
    scratch_size: int
    """In elements of the compute format."""


@lru_cache(maxsize=4096)
def make_plan(request: Request, layouts: tuple[Layout, ...]) -> Plan:
    """`layouts` has the given inputs in declared order, and then the results. None is empty."""
    # The input that is broadcast least chooses the loop, and becomes operand 0.
    candidates = {each.name for each in request.op.inputs if each.per != "row" and each.kind == "float"}
    leader = max([each for each in layouts if each.name in candidates], key=_distinct_elements)
    itemsize, layouts = layouts[0].itemsize, (leader, *(each for each in layouts if each is not leader))
    shape = [max(sizes) for sizes in zip(*(each.shape for each in layouts), strict=True)]
    geometry = geometry_of(shape, [_broadcast_strides(each) for each in layouts], request.axes)
    variant = _choose_variant(request, layouts, geometry, itemsize)
    config, length, rows = config_of(variant), geometry.length, geometry.rows

    part_length = tuning.part_length(variant.tile, length, geometry.is_contiguous)
    tiles_across, parts = ceil_div(rows, config.rows), ceil_div(length, part_length)
    across, along, outer = (tuple(axis.size for axis in axes) for axes in geometry)
    groups, scratch_size = tiles_across * math.prod(outer), 0
    if not config.max_parts:
        launches = [(schedules.whole_rows, groups)]
    elif not config.kernel.sum_count:
        launches = [(schedules.finish_parts, groups * parts)]
    elif tuning.is_streamed(variant.tile, parts, groups, config.has_finish):
        launches = [(schedules.streamed_rows, groups)]
    else:
        finishers = groups * parts if config.has_finish else groups
        launches = [(schedules.summarize_parts, groups * parts), (schedules.finish_parts, finishers)]
        scratch_size = groups * config.summary_fields * config.rows * parts
    sizes = Sizes(length, rows, tiles_across, parts, part_length, across, along, outer)
    return Plan(config, tuple(launches), tuple(map(geometry.strides, range(len(layouts)))), sizes, scratch_size)


def _choose_variant(request: Request, layouts: tuple[Layout, ...], geometry: Geometry, itemsize: int) -> Variant:
    """A vector has as many slots as fit 16 bytes at this `itemsize`."""
    module, name = str(request.op.kernel).split(".")
    kernel: type[RowKernel] = getattr(importlib.import_module(f"{__package__}.kernels.{module}"), name)
    is_double = request.needs_float64 or any(each.dtype == "float64" for each in layouts)
    is_precise = is_double or (request.dtype == "float32" and kernel.is_precise)
    working, has_finish = kernel.values_held * (4 if is_double else 2 if is_precise else 1), hasattr(kernel, "finish")
    held = (working if is_double else kernel.values_held) * (2 if kernel.sum_count > 2 else 1)
    cost = tuning.RegisterCost(held if has_finish and kernel.sum_count else 0, working, has_finish)

    tile = tuning.tile_shape(geometry.length, geometry.is_contiguous, itemsize, cost)
    alignment = math.gcd(geometry.rows, *geometry.other_strides(0)) if geometry.is_packed(0) else 1
    launch = tuning.launch_shape(tile, geometry.is_contiguous, geometry.rows, alignment, cost)
    is_ragged = any(each % tile.slots for each in (geometry.length, *geometry.other_strides(0)))
    is_rotated = is_ragged and tile.max_parts > 0 and layouts[0].starts_aligned

    def operand(index: int, layout: Layout) -> Operand:
        is_packed, vector = geometry.is_packed(index), tile.slots * launch.rows_per_thread
        pairs = zip(geometry.other_strides(index), geometry.other_strides(0), strict=False)
        is_in_phase = not any((own - leading * is_rotated) % vector for own, leading in pairs)
        # A rotated read takes whole vectors. Only those of up to 16 bytes are sure to lie in the array's own pages.
        is_readable = not is_rotated or layout.name in request.results or layout.itemsize <= itemsize
        is_aligned = is_packed and layout.starts_aligned and is_in_phase and is_readable
        return Operand(layout.name, layout.dtype, layout.starts_aligned, is_packed, is_aligned)

    tuples = [*geometry, *(each for index in range(len(layouts)) for each in geometry.strides(index))]
    return Variant(
        kernel=kernel,
        compute=FLOAT64 if is_double else FLOAT32,
        is_precise=is_precise,
        operands=tuple(operand(*each) for each in enumerate(layouts)),
        scalars_used=request.scalars_used,
        is_contiguous=geometry.is_contiguous,
        tile=tile,
        launch=launch,
        has_whole_vectors=geometry.length % tile.slots == 0 and not is_rotated,
        is_rotated=is_rotated,
        ranks=tuple(map(len, tuples)),
    )


def _broadcast_strides(layout: Layout) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(layout.shape, layout.strides, strict=True)]


def _distinct_elements(layout: Layout) -> int:
    return math.prod(size for size, stride in zip(layout.shape, layout.strides, strict=True) if stride)
