"""The kernel of `linear`. It widens x, multiplies in scratch by one of three methods, adds the bias and rounds once.

One running sum would round a term as many times as there are terms. Here a sum has three levels: a *chain* of
products in a register, the subtotal of the chains in one *span* of the depth, and a compensated total of the spans.
So no term is rounded more than 128 times, which is the bound's 2**-17 in float32.
"""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import Kernel, kernel, method
from halfmax.backends.cpu.linear.layout import PACKED_DEPTH, Args, BatchAxis, Operands, Variant
from halfmax.backends.cpu.linear.matrices import add_to_totals, clear, padded, widen_rows, write_sum
from halfmax.backends.cpu.products import (
    MAX_CHAIN,
    Matrix,
    Products,
    Upcoming,
    below,
    beside,
    inner_products,
    pack,
    packed_product,
    row_combinations,
)
from halfmax.backends.cpu.runtime.interface import Task
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.simd.types import Lanes
from halfmax.backends.cpu.targets import Target

CHAINS_PER_SPAN = 32

# These affect only speed.
STRIP_ROWS = 24
"""The rows of x that are widened, multiplied and written together."""
TILE_ROWS = 6
INNER_COLUMNS = 16
PREFETCH_BYTES = 4096

X_AT, BIAS_AT, PANELS_AT, SUMS_AT, HIGH_AT, LOW_AT = (megabytes << 20 for megabytes in (0, 3, 4, 5, 8, 11))

_task_at, _args_at, _operands_at, _batch_axis_at = map(record_reader, (Task, Args, Operands, BatchAxis))
_ARGS_BYTES = 8 * len(Args._fields)


class Block(NamedTuple):
    """A piece of the product: the addresses where it begins, and its sizes."""

    x: int
    weight: int
    bias: int
    y: int
    rows: int
    columns: int
    depth: int


class Config:
    def __init__(self, variant: Variant, target: Target) -> None:
        lanes = Lanes(target, variant.compute_bits)
        self.x, self.weight = Products(lanes, variant.x), Products(lanes, variant.weight)
        self.bias, self.y = Products(lanes, variant.bias), Products(lanes, variant.y)
        self.itemsize = variant.compute_bits // 8
        method = {"inner_products": _InnerProducts, "row_combinations": _RowCombinations, "packed": _Packed}[
            variant.method
        ]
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
                config.multiply(config, args, scratch, sums, x, strip, start % config.span > 0)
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
        write_sum(config.y, y, sums, bias, strip.rows, strip.columns)


class _RowCombinations:
    """For few rows, where the weight is transposed, as it is for the gradient by x."""

    span = step = CHAINS_PER_SPAN * MAX_CHAIN

    @method
    def prepare(config: Config, args: Args, scratch: int, part: Block) -> None:
        """Runs once for each `step` of the depth, before `multiply` runs on each strip of rows."""

    @method
    def multiply(config: Config, args: Args, scratch: int, sums: Matrix, x: Matrix, strip: Block, adds: bool) -> None:
        weights, rows, columns = Matrix(strip.weight, args.weight_depth_stride), strip.rows, strip.columns
        clear(config.x, sums, rows, columns)
        for at in range(0, strip.depth, MAX_CHAIN):
            row_bytes = columns * config.weight.storage.itemsize
            upcoming = Upcoming(below(weights, at + MAX_CHAIN).address, weights.stride, row_bytes)
            factors, count = beside(x, at * config.itemsize), min(MAX_CHAIN, strip.depth - at)
            row_combinations(config.weight, sums, factors, below(weights, at), rows, columns, count, upcoming)


class _InnerProducts(_RowCombinations):
    """For few rows, where each of the weight's rows is contiguous."""

    span = step = 4 * _RowCombinations.span  # A chain has at least four lanes.

    @method
    def multiply(config: Config, args: Args, scratch: int, sums: Matrix, x: Matrix, strip: Block, adds: bool) -> None:
        weights = Matrix(strip.weight, args.weight_column_stride)
        row_bytes = strip.depth * config.weight.storage.itemsize
        ahead = INNER_COLUMNS if strip.rows > 4 else max(4, min(INNER_COLUMNS, PREFETCH_BYTES // row_bytes))
        for column in range(0, strip.columns, INNER_COLUMNS):
            upcoming = Upcoming(below(weights, column + ahead).address, weights.stride, row_bytes)
            to, count = beside(sums, column * config.itemsize), min(INNER_COLUMNS, strip.columns - column)
            inner_products(config.weight, to, x, below(weights, column), strip.rows, count, strip.depth, upcoming)


class _Packed(_RowCombinations):
    """For many rows, as in GotoBLAS: a block of weights is widened and packed once, and all rows of x pass it."""

    step = PACKED_DEPTH

    @method
    def prepare(config: Config, args: Args, scratch: int, part: Block) -> None:
        products, panels = config.weight, _panels(config, scratch, part)
        if args.weight_column_stride == products.storage.itemsize:
            pack(products, panels, Matrix(part.weight, args.weight_depth_stride), part.columns, part.depth)
            return
        for column in range(0, part.columns, products.panel):
            panel = Matrix(below(panels, column // products.panel).address, products.panel * config.itemsize)
            source = Matrix(part.weight + column * args.weight_column_stride, args.weight_depth_stride)
            count = min(products.panel, part.columns - column)
            widen_rows(products, panel, source, args.weight_column_stride, part.depth, count)

    @method
    def multiply(config: Config, args: Args, scratch: int, sums: Matrix, x: Matrix, strip: Block, adds: bool) -> None:
        panels = _panels(config, scratch, strip)
        for row in range(0, strip.rows, TILE_ROWS):
            rows = min(TILE_ROWS, strip.rows - row)
            packed_product(
                config.weight, below(sums, row), below(x, row), panels, rows, strip.columns, strip.depth, adds
            )


@kernel
def _panels(config: Config, scratch: int, part: Block) -> Matrix:
    lines = -(-part.depth // config.weight.width) * config.weight.width + 1
    return Matrix(scratch + PANELS_AT, lines * config.weight.panel * config.itemsize)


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
