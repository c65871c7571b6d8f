"""The kernel of `linear`. It widens x, multiplies in scratch by one of three methods, adds the bias and rounds once.

One running sum would round a term as many times as there are terms. Here a sum has three levels: a *chain* of
products in a register, the subtotal of the chains in one *span* of the depth, and a compensated total of the spans.
So no term is rounded more than 128 times, which is the bound's 2**-17 in float32.
"""

from halfmax.backends.cpu.jit.functions import Kernel, kernel
from halfmax.backends.cpu.linear.layout import (
    BIAS_AT,
    HIGH_AT,
    LOW_AT,
    STRIP_ROWS,
    SUMS_AT,
    X_AT,
    Args,
    BatchAxis,
    Block,
    Operands,
    Variant,
)
from halfmax.backends.cpu.linear.matrices import add_to_totals, clear, padded, widen_rows, write_sum
from halfmax.backends.cpu.linear.methods import METHODS, Place
from halfmax.backends.cpu.products import Matrix, Products, below, beside
from halfmax.backends.cpu.runtime.interface import Task
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.simd.types import Lanes
from halfmax.backends.cpu.targets import Target

_task_at, _args_at, _operands_at, _batch_axis_at = map(record_reader, (Task, Args, Operands, BatchAxis))
_ARGS_BYTES = 8 * len(Args._fields)


class Config:
    def __init__(self, variant: Variant, target: Target) -> None:
        lanes = Lanes(target, variant.compute_bits)
        self.x, self.weight = Products(lanes, variant.x), Products(lanes, variant.weight, has_tall_tiles=True)
        self.bias, self.y = Products(lanes, variant.bias), Products(lanes, variant.y)
        self.bundle = lanes._replace(vectors=4)
        self.itemsize = variant.compute_bits // 8
        method = METHODS[variant.method]
        self.span, self.step, self.prepare, self.multiply = method.span, method.step, method.prepare, method.multiply


def build(variant: Variant, target: Target) -> tuple[list[Kernel], Config]:
    return [work], Config(variant, target)


@kernel
def work(config: Config, task_address: int) -> None:
    task = _task_at(task_address, 0)
    args, scratch = _args_at(task.args, 0), task.scratch
    for unit in range(task.first_unit, task.end_unit):
        block = _block_of(config, task, unit)
        for start in range(0, block.depth, config.step):
            part = _terms_of(args, block, start, config.step)
            config.prepare(config, args, scratch, part)
            for row in range(0, block.rows, STRIP_ROWS):
                strip = _rows_of(config, args, part, row)
                x = padded(config.x, scratch + X_AT, strip.depth)
                source = Matrix(strip.x, args.x_row_stride)
                widen_rows(config.x, x, source, args.x_depth_stride, strip.rows, strip.depth)
                # If the sums are complete after one step, every strip can use the same, cached, rows of scratch.
                sums = below(padded(config.x, scratch + SUMS_AT, block.columns), row * (block.depth > config.step))
                config.multiply(config, args, scratch, sums, x, strip, Place(block, row, start))
                _settle(config, args, scratch, sums, strip, start + strip.depth)


@kernel
def _settle(config: Config, args: Args, scratch: int, sums: Matrix, strip: Block, done: int) -> None:
    """After `done` terms, add a complete span to the totals, and write a complete sum."""
    if args.depth > config.span and (done % config.span == 0 or done == args.depth):
        high, low = beside(sums, HIGH_AT - SUMS_AT), beside(sums, LOW_AT - SUMS_AT)
        if done == config.span:
            clear(config.x, high, strip.rows, strip.columns)
            clear(config.x, low, strip.rows, strip.columns)
        add_to_totals(config.x, high, low, sums, strip.rows, strip.columns)
    if done == args.depth:
        bias = Matrix(scratch + BIAS_AT, sums.stride if args.bias_row_stride else 0)
        if args.has_bias:
            source, rows = Matrix(strip.bias, args.bias_row_stride), strip.rows if bias.stride else 1
            widen_rows(config.bias, bias, source, args.bias_column_stride, rows, strip.columns)
        else:
            clear(config.x, bias, 1, strip.columns)
        y = Matrix(strip.y, args.columns * config.y.storage.itemsize)
        write_sum(config.y, config.bundle, y, sums, bias, strip.rows, strip.columns)


@kernel
def _block_of(config: Config, task: Task, unit: int) -> Block:
    args, operands = _args_at(task.args, 0), _operands_at(task.operands, 0)
    row_blocks, column_blocks = -(-args.rows // args.block_rows), -(-args.columns // args.block_columns)
    batch, place = divmod(unit, row_blocks * column_blocks)
    row, column = place // column_blocks * args.block_rows, place % column_blocks * args.block_columns
    x, weight = operands.x + row * args.x_row_stride, operands.weight + column * args.weight_column_stride
    bias = operands.bias + row * args.bias_row_stride + column * args.bias_column_stride
    y = operands.y + ((batch * args.rows + row) * args.columns + column) * config.y.storage.itemsize
    for number in range(args.batch_rank):
        axis = _batch_axis_at(task.args + _ARGS_BYTES, number)
        batch, index = divmod(batch, axis.size)
        x, weight, bias = (
            x + index * axis.x_stride,
            weight + index * axis.weight_stride,
            bias + index * axis.bias_stride,
        )
    rows, columns = min(args.block_rows, args.rows - row), min(args.block_columns, args.columns - column)
    return Block(x, weight, bias, y, rows, columns, args.depth)


@kernel
def _terms_of(args: Args, block: Block, start: int, most: int) -> Block:
    x, weight = block.x + start * args.x_depth_stride, block.weight + start * args.weight_depth_stride
    return Block(x, weight, block.bias, block.y, block.rows, block.columns, min(most, block.depth - start))


@kernel
def _rows_of(config: Config, args: Args, block: Block, row: int) -> Block:
    x, bias = block.x + row * args.x_row_stride, block.bias + row * args.bias_row_stride
    y = block.y + row * args.columns * config.y.storage.itemsize
    return Block(x, block.weight, bias, y, min(STRIP_ROWS, block.rows - row), block.columns, block.depth)
