"""Class indices: which rows are ignored, and reading or writing the one element that each row's index names.

All of a unit's rows are done in one tight loop, so that their cache misses overlap.
"""

from typing import NamedTuple

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.loops.config import Config, Operand
from halfmax.backends.cpu.loops.operands import (
    ACROSS,
    ALONG,
    FOLD,
    Tile,
    fold_size,
    padded_rows,
    per_row_address,
    stride,
)
from halfmax.backends.cpu.scratch import IGNORED_AT, OUTSIDE_AT, TARGET_LOGITS_AT, TARGET_RESULTS_AT, TARGET_WEIGHTS_AT
from halfmax.backends.cpu.simd.lanes import first_lanes
from halfmax.backends.cpu.simd.memory import load, load_flags, store, stream
from halfmax.backends.cpu.simd.system import copy_bytes, read_integer, write_flag
from halfmax.backends.cpu.simd.types import Flags, Vec


class Targets(NamedTuple):
    logit: Vec
    weight: Vec
    ignored: Flags
    outside: Flags
    """Whether the index names no element of the row."""


@kernel
def gather_targets(config: Config, args: Args, unit: Tile) -> None:
    """Copy each row's target logit, its weight and its flags to scratch, where `targets_of` loads them as vectors."""
    if not config.operands.index.is_given:
        return
    logits, weight, scratch = config.operands.logits, config.operands.weight, args.scratch
    for inner in range(fold_size(config, args)):
        first_lane = inner * padded_rows(config, unit)
        indices = per_row_address(config, args, unit, first_lane, config.operands.index.slot)
        for row in range(unit.rows):
            lane, index = first_lane + row, _index(config, args, indices, row)
            is_outside = (index < 0) | (index >= args.sizes.length)
            write_flag(scratch + IGNORED_AT + lane, index == args.scalars.ignore_index)
            write_flag(scratch + OUTSIDE_AT + lane, is_outside)
            index, size = 0 if is_outside else index, logits.itemsize
            copy_bytes(scratch + TARGET_LOGITS_AT + lane * size, _element(args, unit, logits, inner, row, index), size)
            size = 0 if config.has_sums else weight.itemsize  # Only the gradient reads it.
            copy_bytes(scratch + TARGET_WEIGHTS_AT + lane * size, _element(args, unit, weight, inner, row, index), size)


@kernel
def targets_of(config: Config, args: Args, lane: int) -> Targets:
    lanes, given, scratch = config.lanes, config.operands, args.scratch
    has_index = first_lanes(lanes, lanes.width if given.index.is_given else 0)
    return Targets(
        load(lanes, stream(given.logits.storage, scratch + TARGET_LOGITS_AT), lane, lanes.width),
        load(lanes, stream(given.weight.storage, scratch + TARGET_WEIGHTS_AT), lane, lanes.width),
        has_index & load_flags(lanes, stream(config.flag_storage, scratch + IGNORED_AT), lane, lanes.width),
        has_index & load_flags(lanes, stream(config.flag_storage, scratch + OUTSIDE_AT), lane, lanes.width),
    )


@kernel
def store_target_results(config: Config, args: Args, lane: int, values: Vec) -> None:
    store(stream(config.out, args.scratch + TARGET_RESULTS_AT), lane, config.width, values)


@kernel
def scatter_target_results(config: Config, args: Args, tile: Tile) -> None:
    """Copy each row's result from scratch to its target element, if that lies in the tile."""
    out, size = config.operands.dlogits, config.operands.dlogits.itemsize
    for inner in range(fold_size(config, args)):
        first_lane = inner * padded_rows(config, tile)
        indices = per_row_address(config, args, tile, first_lane, config.operands.index.slot)
        results = args.scratch + TARGET_RESULTS_AT + first_lane * size
        for row in range(tile.rows):
            index = _index(config, args, indices, row)
            if tile.start <= index < tile.start + tile.length:
                copy_bytes(_element(args, tile, out, inner, row, index), results + row * size, size)


@kernel
def is_one_ignored_row(config: Config, args: Args, tile: Tile) -> bool:
    if config.operands.index.is_given and tile.rows == 1 and not config.is_folded:
        indices = per_row_address(config, args, tile, 0, config.operands.index.slot)
        return _index(config, args, indices, 0) == args.scalars.ignore_index
    return False


@kernel
def _index(config: Config, args: Args, indices: int, row: int) -> int:
    return read_integer(config.operands.index, indices + row * stride(args, ACROSS, config.operands.index.slot))


@kernel
def _element(args: Args, tile: Tile, operand: Operand, inner: int, row: int, index: int) -> int:
    start = tile.origins[operand.slot] + inner * stride(args, FOLD, operand.slot)
    return start + row * stride(args, ACROSS, operand.slot) + index * stride(args, ALONG, operand.slot)
