"""Turns a request and its operands' layouts into a compiled kernel and its arguments."""

import math
import struct
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from halfmax.backends.cpu import scratch
from halfmax.backends.cpu.args import AXIS_BYTES, RATES, SCALARS, SIZES, Rates
from halfmax.backends.cpu.geometry import Geometry, geometry_of
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.jit.rounding import rounding_to_nearest
from halfmax.backends.cpu.runtime.interface import FINISH, SUMMARIZE, Plan, build_plan
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.targets import Target, current_target
from halfmax.backends.cpu.tuning import divide
from halfmax.backends.cpu.variant import FIRST, MASK, OUT, PER_ROW, SECOND, Variant
from halfmax.core.declaration import Op, Request
from halfmax.core.layouts import Axis
from halfmax.core.scalars import LOG2_E, Scalars, fields_with_bias, temperature_fields

Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]
"""An array's shape, strides in bytes and dtype."""


def make_plan(request: Request, layouts: dict[str, Layout], is_new: bool) -> Plan:
    """`layouts` has the given inputs and then the results, none empty. `is_new` says that halfmax allocates those."""
    variant, geometry = choose_variant(current_target(), request, layouts)
    sizes, workload = divide(variant, geometry)
    out = layouts.get(variant.names[OUT])
    workload = workload._replace(
        idle_stages=FINISH if not out else 0 if variant.has_sums else SUMMARIZE,
        flushes_subnormals=not request.needs_float64,
        new_bytes=math.prod(out[0]) * out[2].itemsize if out and is_new else 0,
    )
    axes = [geometry.across, geometry.fold, *geometry.along, *geometry.outer]
    table = b"".join(struct.pack(f"q{len(each)}q", size, *each).ljust(AXIS_BYTES, b"\0") for size, each in axes)
    return build_plan(recipe_of(variant), workload, SIZES.pack(*sizes) + table, map(variant.names.index, layouts))


def recipe_of(variant: Variant) -> Recipe:
    return Recipe("halfmax.backends.cpu.loops.entry.build", variant.target, variant, (variant.module,))


@lru_cache(maxsize=256)
@rounding_to_nearest()
def pack_scalars(scalars: Scalars) -> bytes:
    """The scalars, followed by their `Rates` for float32 and for float64, and then those for a call with a bias."""
    in_float32 = Scalars() if scalars.need_float64() else scalars  # No float32 kernel will read them.
    plain = [temperature_fields(in_float32.temperature, 4, True), temperature_fields(scalars.temperature, 8, True)]
    cap_rate = scalars.softcap and 2 * float(LOG2_E) / scalars.softcap
    rates = [Rates(**fields, cap_rate=cap_rate) for fields in (*plain, *map(fields_with_bias, plain))]
    return SCALARS.pack(*scalars) + b"".join(RATES.pack(*each) for each in rates)


def choose_variant(target: Target, request: Request, layouts: dict[str, Layout]) -> tuple[Variant, Geometry]:
    names = _names_by_slot(request.op, layouts)
    given = [layouts.get(name) for name in names]
    shape = np.broadcast_shapes(*(each[0] for each in layouts.values()))
    axes = [
        Axis(size, tuple(each[1][axis] if each and each[0][axis] > 1 else 0 for each in given))
        for axis, size in enumerate(shape)
    ]
    itemsizes = [each[2].itemsize if each else 0 for each in given]
    has_float64 = any(each[2].type is np.float64 for each in layouts.values())
    itemsize = 8 if has_float64 or request.needs_float64 else 4
    width = target.vector_bytes // itemsize

    # Rows and inner axes under this length are faster transposed. Transposing two inputs costs twice as much.
    shortest = (2 if names[SECOND] else 4) * width
    # The loops follow the first input's memory order. If that is broadcast, they take the order that gathers least.
    leads = [FIRST] if layouts[names[FIRST]][0] == shape else [slot for slot in range(MASK) if names[slot]]
    geometries = {slot: geometry_of(axes, request.axes, slot, itemsizes[slot], width, shortest) for slot in leads}
    lead = min(leads, key=lambda slot: sum(geometries[slot].gathered(itemsizes)))
    geometry = geometries[lead]

    most_terms = geometry.block
    if geometry.tiling == "rows":
        most_terms = min(geometry.block * scratch.MAX_PARTS, scratch.KEPT_BYTES // itemsize)
    # `Storage.is_paired` permutes the lanes. Where lanes are rows, they would no longer match the per-row operands.
    can_pair = geometry.tiling == "rows" or (geometry.tiling == "columns" and len(names) == PER_ROW)
    is_paired = can_pair and itemsize == 4 and layouts[names[lead]][2].type.__name__ == "bfloat16"
    variant = Variant(
        target=target,
        kernel=str(request.op.kernel),
        names=names,
        storages=_storages([each and each[2] for each in given], geometry, is_paired),
        gathered=geometry.gathered(itemsizes),
        itemsize=itemsize,
        result_itemsize=np.dtype(request.dtype).itemsize,
        tiling=geometry.tiling,
        is_folded=geometry.fold.size > 1,
        is_split=geometry.is_split,
        is_long=geometry.length > geometry.block,
        has_sums=request.op.has_sums,
        keeps_terms=request.op.reuses_terms and geometry.length <= most_terms,
        has_alpha="alpha" in request.scalars_used,
        has_beta="beta" in request.scalars_used,
        has_softcap="softcap" in request.scalars_used,
        scales_bias="bias" in names and "temperature" in request.scalars_used,
    )
    return variant, geometry


def _names_by_slot(op: Op, layouts: dict[str, Layout]) -> tuple[str, ...]:
    results = [each for each in op.outputs + op.statistics if each.name in layouts]
    floats = [each.name for each in op.inputs if each.per != "row" and each.kind == "float"]
    mask = [each.name for each in op.inputs if each.kind == "mask"]
    out = [each.name for each in results if each.per != "row"]
    per_row = [each.name for each in (*op.inputs, *results) if each.per == "row" and each.name in layouts]
    by_slot = [*(floats + [""] * MASK)[:MASK], *(mask or [""]), *(out or [""]), *per_row]
    return tuple(name if name in layouts else "" for name in by_slot)


def _storages(dtypes: list[Any], geometry: Geometry, is_paired: bool) -> tuple[Storage | None, ...]:
    has_short_nans = all(each is None or each.type.__name__ == "bfloat16" for each in dtypes[:MASK])
    return tuple(
        None
        if dtype is None
        else Storage(
            name=dtype.type.__name__,
            itemsize=dtype.itemsize,
            swapped=not dtype.isnative,
            keeps_subnormals=slot >= PER_ROW,
            is_paired=is_paired,
            has_short_nans=has_short_nans and slot == OUT,
            is_broadcast=geometry.is_broadcast(slot),
        )
        for slot, dtype in enumerate(dtypes)
    )
