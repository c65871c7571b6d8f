"""The entry point of every row kernel, and what the compiler builds it from."""

import importlib
from typing import Any

from halfmax.backends.cpu.args import AXES_AT, SCALARS, Args, Rates, Sizes
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.jit.statics import as_config
from halfmax.backends.cpu.loops.columns import Columns
from halfmax.backends.cpu.loops.config import Config
from halfmax.backends.cpu.loops.operands import following, unit_tile
from halfmax.backends.cpu.loops.rows import Rows
from halfmax.backends.cpu.loops.schedules import run_unit
from halfmax.backends.cpu.loops.transposed import Transposed
from halfmax.backends.cpu.runtime.interface import FINISH, Task
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.targets import Target
from halfmax.backends.cpu.variant import Variant
from halfmax.core.scalars import Scalars

TILINGS = {"rows": Rows, "columns": Columns, "transposed": Transposed}
RATES_AT = SCALARS.size

_task_at = record_reader(Task)
_sizes_at, _scalars_at, _rates_at = (record_reader(each, is_constant=True) for each in (Sizes, Scalars, Rates))


def build(variant: Variant, target: Target) -> tuple[list[Any], Config]:
    op = getattr(importlib.import_module(variant.module), variant.kernel.partition(".")[2]).for_variant(variant)
    tiling = TILINGS[variant.tiling]
    # The last pass over a long row reads it again and sums nothing, so it needs no transposing.
    finisher = Rows if variant.is_long and tiling is Transposed and not variant.is_folded else tiling
    return [work], Config(variant, op, tiling, finisher)


@kernel
def work(constants: Config, task_address: int) -> None:
    config, task = as_config(constants), _task_at(task_address, 0)
    rates = _rates_at(task.scalars + RATES_AT, config.compute.itemsize // 8 + 2 * config.has_bias)
    sizes, scalars = _sizes_at(task.args, 0), _scalars_at(task.scalars, 0)
    args = Args(sizes, scalars, rates, task.args + AXES_AT, task.operands, task.scratch, task.shared)
    earlier = unit_tile(config, args, task.first_unit)
    unit, is_earlier_due = earlier, False
    for number in range(task.first_unit + 1, task.end_unit + 1):
        later = unit_tile(config, args, number)
        # A deferred unit's results are written while the next unit is summed, to overlap stores with arithmetic.
        is_deferred = config.overlaps & (number < task.end_unit) & (later.rows == unit.rows)
        stages = task.stages & ~FINISH if is_deferred else task.stages
        run_unit(config, args, following(unit, earlier, is_earlier_due), stages, task.first_part, task.end_part)
        earlier, unit, is_earlier_due = unit, later, is_deferred
