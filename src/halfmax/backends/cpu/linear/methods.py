"""The three ways in which `linear`'s kernel multiplies a strip of x, already widened, by a block of weights."""

from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.linear.layout import PACKED_DEPTH, PANELS_AT, STRIP_ROWS, Args, Block
from halfmax.backends.cpu.linear.matrices import Region, clear, part_of, prefetch_share, region, widen_rows
from halfmax.backends.cpu.products import (
    INNER_ROWS,
    MAX_CHAIN,
    OUTER_ROWS,
    Matrix,
    Upcoming,
    below,
    beside,
    inner_products,
    pack,
    packed_product,
    row_combinations,
)

CHAINS_PER_SPAN = 32

# These affect only speed.
INNER_COLUMNS = 16
PREFETCH_BYTES = 4096
FETCHING_ROWS = 96


class Place(NamedTuple):
    """Where a strip lies in its block."""

    block: Block
    row: int
    start: int


class RowCombinations:
    """For few rows, where the weight is transposed, as it is for the gradient by x."""

    span = step = CHAINS_PER_SPAN * MAX_CHAIN

    @method
    def prepare(config: Any, args: Args, scratch: int, part: Block) -> None:
        """Runs once for each `step` of the depth, before `multiply` runs on each strip of rows."""

    @method
    def multiply(config: Any, args: Args, scratch: int, sums: Matrix, x: Matrix, strip: Block, place: Place) -> None:
        weights, rows, columns = Matrix(strip.weight, args.weight_depth_stride), strip.rows, strip.columns
        clear(config.x, sums, rows, columns)
        for at in range(0, strip.depth, MAX_CHAIN):
            row_bytes = columns * config.weight.storage.itemsize
            upcoming = Upcoming(below(weights, at + MAX_CHAIN).address, weights.stride, row_bytes)
            factors, count = beside(x, at * config.itemsize), min(MAX_CHAIN, strip.depth - at)
            row_combinations(config.weight, sums, factors, below(weights, at), rows, columns, count, upcoming)


class InnerProducts(RowCombinations):
    """For few rows, where each of the weight's rows is contiguous."""

    span = step = 4 * RowCombinations.span  # A chain has at least four lanes.

    @method
    def multiply(config: Any, args: Args, scratch: int, sums: Matrix, x: Matrix, strip: Block, place: Place) -> None:
        weights = Matrix(strip.weight, args.weight_column_stride)
        row_bytes = strip.depth * config.weight.storage.itemsize
        ahead = INNER_COLUMNS if strip.rows >= INNER_ROWS else max(4, min(INNER_COLUMNS, PREFETCH_BYTES // row_bytes))
        for column in range(0, strip.columns, INNER_COLUMNS):
            upcoming = Upcoming(below(weights, column + ahead).address, weights.stride, row_bytes)
            if strip.rows <= 2 and row_bytes >= PREFETCH_BYTES:
                # The hardware follows such long rows better by itself, so ask only for a line that is cached.
                upcoming = Upcoming(x.address, 0, 1)
            to, count = beside(sums, column * config.itemsize), min(INNER_COLUMNS, strip.columns - column)
            inner_products(config.weight, to, x, below(weights, column), strip.rows, count, strip.depth, upcoming)


class Packed(RowCombinations):
    """For many rows, as in GotoBLAS: a block of weights is widened and packed once, and all rows of x pass it."""

    step = PACKED_DEPTH

    @method
    def prepare(config: Any, args: Args, scratch: int, part: Block) -> None:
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
    def multiply(config: Any, args: Args, scratch: int, sums: Matrix, x: Matrix, strip: Block, place: Place) -> None:
        products, panels, adds = config.weight, _panels(config, scratch, strip), place.start % config.span > 0
        width = products.panel * (PACKED_DEPTH // strip.depth)  # The columns between two prefetches.
        passes, row = -(-strip.rows // OUTER_ROWS), 0
        tiles, done = passes * -(-strip.columns // width), 0
        next_x, next_weights = _next_x(config, args, strip, place), _next_weights(config, args, strip, place)
        results = _results(config, args, strip, place)
        for passes_left in range(passes, 0, -1):
            # Eight rows are two tiles of four, since a tile of two has too few sums to keep the multipliers busy.
            rows, left = -((row - strip.rows) // passes_left), below(x, row)
            for column in range(0, strip.columns, width):
                prefetch_share(config.x, next_x, done, tiles)
                prefetch_share(config.x, next_weights, done, tiles)
                prefetch_share(config.x, results, done, tiles)
                to, right = beside(below(sums, row), column * config.itemsize), below(panels, column // products.panel)
                packed_product(products, to, left, right, rows, min(width, strip.columns - column), strip.depth, adds)
                done += 1
            row += rows


METHODS = {"inner_products": InnerProducts, "row_combinations": RowCombinations, "packed": Packed}


@kernel
def _next_x(config: Any, args: Args, strip: Block, place: Place) -> Region:
    """The next strip; after the last, the first one of the next step, or of the next block of columns."""
    block, row, start = place.block, place.row + STRIP_ROWS, place.start
    if row >= block.rows:
        row, start = 0, start + strip.depth if start + strip.depth < block.depth else 0
    first = Matrix(block.x + row * args.x_row_stride + start * args.x_depth_stride, args.x_row_stride)
    rows, depth = min(STRIP_ROWS, block.rows - row), min(PACKED_DEPTH, block.depth - start)
    return region(config.x, first, args.x_depth_stride, rows, depth)


@kernel
def _next_weights(config: Any, args: Args, strip: Block, place: Place) -> Region:
    """A part of the weights that are packed next. Only the last strips fetch them, so that they are still cached."""
    block, start = place.block, place.start + strip.depth
    address = block.weight + start * args.weight_depth_stride
    if start == block.depth:
        address, start = block.weight + block.columns * args.weight_column_stride, 0
    first, depth = Matrix(address, args.weight_column_stride), min(PACKED_DEPTH, block.depth - start)
    whole = region(config.weight, first, args.weight_depth_stride, block.columns, depth)
    skipped = max(0, block.rows - FETCHING_ROWS)
    return part_of(whole, max(0, place.row - skipped), max(0, place.row + strip.rows - skipped), block.rows - skipped)


@kernel
def _results(config: Any, args: Args, strip: Block, place: Place) -> Region:
    """Where the strip is written, if this step completes it."""
    itemsize, is_last = config.y.storage.itemsize, place.start + strip.depth == args.depth
    return region(config.y, Matrix(strip.y, args.columns * itemsize), itemsize, strip.rows * is_last, strip.columns)


@kernel
def _panels(config: Any, scratch: int, part: Block) -> Matrix:
    lines = -(-part.depth // config.weight.width) * config.weight.width + 1
    return Matrix(scratch + PANELS_AT, lines * config.weight.panel * config.itemsize)
