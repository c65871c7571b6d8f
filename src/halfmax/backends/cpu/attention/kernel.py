"""The entry point of the attention kernel."""

from halfmax.backends.cpu.args import SCALARS, Rates
from halfmax.backends.cpu.attention.blocks import summarize
from halfmax.backends.cpu.attention.config import Config
from halfmax.backends.cpu.attention.layout import BLOCK, Args, Scratch, Sizes, Variant
from halfmax.backends.cpu.attention.rows import Unit, prepare_rows, unit_at
from halfmax.backends.cpu.attention.summaries import add_errors, clear, headroom_at, merge, summaries_at, write_results
from halfmax.backends.cpu.jit.functions import Kernel, kernel, subroutine
from halfmax.backends.cpu.jit.statics import as_config
from halfmax.backends.cpu.products import Matrix, below
from halfmax.backends.cpu.runtime.interface import ALL_STAGES, SUMMARIZE, Task
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.simd.system import write_word
from halfmax.backends.cpu.targets import Target
from halfmax.core.scalars import Scalars

RATES_AT, SCRATCH_AT = SCALARS.size, 8 * len(Sizes._fields)
AXES_AT = SCRATCH_AT + 8 * len(Scratch._fields)

_task_at = record_reader(Task)
_sizes_at, _scratch_at, _scalars_at, _rates_at = (
    record_reader(each, is_constant=True) for each in (Sizes, Scratch, Scalars, Rates)
)


def build(variant: Variant, target: Target) -> tuple[list[Kernel], Config]:
    return [work], Config(variant, target)


@kernel
def work(constants: Config, task_address: int) -> None:
    config, task = as_config(constants), _task_at(task_address, 0)
    sizes, offsets = _sizes_at(task.args, 0), _scratch_at(task.args + SCRATCH_AT, 0)
    scalars, rates = _scalars_at(task.scalars, 0), _rates_at(task.scalars + RATES_AT, config.itemsize // 8)
    args = Args(sizes, offsets, scalars, rates, task.args + AXES_AT, task.scratch)
    shared = summaries_at(args, task.shared + offsets.summaries)
    for number in range(task.first_unit, task.end_unit):
        unit = unit_at(args, task.operands, number)
        prepare_rows(config, args, unit)
        for row in range(unit.rows):
            write_word(headroom_at(args, row), 0)
        if task.stages == SUMMARIZE:
            _summarize_blocks(config, args, unit, shared, task.first_part, task.end_part)
            continue
        if task.stages == ALL_STAGES:
            are_finite = _attend(config, args, unit)
        else:
            are_finite = _merge_blocks(config, args, unit, shared)
        if not are_finite:
            _attend(config, args, unit)


@subroutine
def _attend(config: Config, args: Args, unit: Unit) -> bool:
    """Compute a whole unit on one thread. Returns False if a row's sums are not finite: see `write_results`."""
    totals, errors = _totals_and_errors(args)
    summaries, blocks = summaries_at(args, args.scratch + args.offsets.summaries), 0
    for start in range(unit.first_key & -BLOCK, unit.end_key, BLOCK):
        if summarize(config, args, unit, start, summaries if blocks else totals):
            if blocks == 1:
                clear(config, args, errors, unit.rows)
            if blocks:
                merge(config, args, totals, errors, summaries, unit.rows)
            blocks += 1
    if blocks == 0:
        clear(config, args, totals, unit.rows)
    elif blocks > 1:
        add_errors(config, args, totals, errors, unit.rows)
    return write_results(config, args, totals, unit.rows)


@kernel
def _summarize_blocks(config: Config, args: Args, unit: Unit, shared: Matrix, first: int, end: int) -> None:
    for block in range(max(first, unit.first_key // BLOCK), min(end, -(-unit.end_key // BLOCK))):
        summaries = below(shared, block * unit.rows)
        if not summarize(config, args, unit, block * BLOCK, summaries):
            clear(config, args, summaries, unit.rows)


@kernel
def _merge_blocks(config: Config, args: Args, unit: Unit, shared: Matrix) -> bool:
    totals, errors = _totals_and_errors(args)
    clear(config, args, totals, unit.rows)
    clear(config, args, errors, unit.rows)
    for block in range(unit.first_key // BLOCK, -(-unit.end_key // BLOCK)):
        merge(config, args, totals, errors, below(shared, block * unit.rows), unit.rows)
    add_errors(config, args, totals, errors, unit.rows)
    return write_results(config, args, totals, unit.rows)


@kernel
def _totals_and_errors(args: Args) -> tuple[Matrix, Matrix]:
    return summaries_at(args, args.scratch + args.offsets.totals), summaries_at(
        args, args.scratch + args.offsets.errors
    )
