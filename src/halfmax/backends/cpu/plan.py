"""Turns the description of a call into a compiled kernel and the bytes that tell it what to do."""

import math
import struct
from typing import Any, NamedTuple

from halfmax.backends.cpu import job
from halfmax.backends.cpu.geometry import Geometry, geometry_of
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.job import FIRST, INDEX, OUT, SECOND, Header, Variant
from halfmax.backends.cpu.runtime.interface import FINISH, SUMMARIZE, Plan, Workload, build_plan
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.targets import Target, current_target
from halfmax.backends.cpu.tuning import sizes_for
from halfmax.core.layouts import Axis, ceil_div
from halfmax.core.old_ops import FINISHED_FROM_TERMS, PER_ROW_SECOND, REDUCTIONS
from halfmax.core.scalars import LOG2_E, Scalars, temperature_fields


class Operand(NamedTuple):
    storage: Storage
    strides: tuple[int, ...]
    """In bytes, for each axis of the input; 0 where the operand is broadcast, or is a reduction's result."""


def make_plan(
    op: str,
    shape: tuple[int, ...],
    reduced: tuple[int, ...],
    operands: list[Operand | None],
    scalars: Scalars,
    is_new: bool,
) -> Plan:
    """The plan for an input that is not empty. `operands` are by slot; `is_new` says that we allocate the result."""
    variant, geometry = choose_variant(current_target(), op, shape, reduced, operands, scalars)
    sizes = sizes_for(variant, geometry)
    rates: dict[str, Any] = temperature_fields(scalars.temperature, variant.compute_bits // 8, variant.is_precise)
    out = operands[OUT]
    result_bytes = math.prod(shape) * out.storage.itemsize if out and op not in REDUCTIONS else 0
    workload = Workload(
        units=sizes.units,
        units_per_task=sizes.units_per_task,
        useful_threads=sizes.useful_threads,
        max_units_per_task=sizes.most_units_per_task,
        parts=ceil_div(geometry.length, geometry.part_length),
        parts_per_task=sizes.parts_per_task,
        idle_stages=SUMMARIZE if op == "score_gradient" else 0 if result_bytes else FINISH,
        flushes_subnormals=scalars.are_ordinary,
        new_bytes=result_bytes if is_new and len(operands) == OUT + 1 else 0,
    )
    header = Header(
        parts=workload.parts,
        part_length=geometry.part_length,
        block=geometry.block,
        length=geometry.length,
        rows=geometry.across.size,
        along_rank=len(geometry.along),
        outer_rank=len(geometry.outer),
        alpha=scalars.alpha,
        beta=scalars.beta,
        softcap=scalars.softcap,
        cap_rate=scalars.softcap and 2 * float(LOG2_E) / scalars.softcap,
        keep=scalars.keep,
        spread=scalars.spread,
        ignore_index=scalars.ignore_index,
        **{name: size for name, size in sizes._asdict().items() if name in Header._fields},
        **rates,
    )
    axes = [geometry.across, geometry.fold, *geometry.along, *geometry.outer]
    table = b"".join(struct.pack(f"q{len(each)}q", size, *each).ljust(job.AXIS_BYTES, b"\0") for size, each in axes)
    recipe = Recipe("halfmax.backends.cpu.loops.config.build", variant.target, variant)
    return build_plan(recipe, workload, job.HEADER.pack(*header) + table, range(len(operands)))


def choose_variant(
    target: Target,
    op: str,
    shape: tuple[int, ...],
    reduced: tuple[int, ...],
    operands: list[Operand | None],
    scalars: Scalars,
) -> tuple[Variant, Geometry]:
    storages = tuple(each.storage if each else None for each in operands)
    itemsizes = [each.itemsize if each else 0 for each in storages]
    itemsize = 8 if any(each and each.name == "float64" for each in storages) or not scalars.are_ordinary else 4
    strides = zip(*(each.strides if each else (0,) * len(shape) for each in operands), strict=True)
    width = target.vector_bytes // itemsize
    layout = list(map(Axis, shape, strides))
    # Shorter rows and inner axes are faster transposed, which costs twice as much with two inputs.
    shortest = (2 if itemsizes[SECOND] and not _is_per_row(op, SECOND) else 4) * width
    geometry = geometry_of(layout, reduced, itemsizes[FIRST], width, shortest)

    gathered = [
        size > 0 and not _is_per_row(op, slot) and not geometry.is_packed(slot, size)
        for slot, size in enumerate(itemsizes[:INDEX])
    ]
    block = geometry.block
    room_for_terms = min(block * job.MAX_PARTS, job.KEPT_BYTES // itemsize) if geometry.tiling == "rows" else block
    # Across rows, pairing would also reorder whatever has one value a row.
    has_per_row = any(each and _is_per_row(op, slot) for slot, each in enumerate(storages))
    can_pair = geometry.tiling == "rows" or (geometry.tiling == "columns" and not has_per_row)
    if can_pair and itemsize == 4 and getattr(storages[FIRST], "name", None) == "bfloat16":
        storages = tuple(each and each._replace(is_paired=True) for each in storages)
    variant = Variant(
        target=target,
        op=op,
        tiling=geometry.tiling,
        is_folded=geometry.fold.size > 1,
        is_split=geometry.is_split,
        is_long=geometry.length > block,
        keeps_terms=op in FINISHED_FROM_TERMS and geometry.length <= room_for_terms,
        compute_bits=8 * itemsize,
        storages=_noting_short_nans(storages),
        gathered=tuple(gathered),
        scales=scalars.alpha != 1,
        blends=scalars.beta != 0,
        caps=scalars.softcap != 0,
    )
    return variant, geometry


def _noting_short_nans(storages: tuple[Storage | None, ...]) -> tuple[Storage | None, ...]:
    out = storages[OUT]
    if out is None or any(each and each.name not in ("bfloat16", "bool") for each in storages[:INDEX]):
        return storages
    return (*storages[:OUT], out._replace(has_short_nans=True), *storages[INDEX:])


def _is_per_row(op: str, slot: int) -> bool:
    return slot >= INDEX or (slot == SECOND and op in PER_ROW_SECOND) or (slot == OUT and op in REDUCTIONS)
