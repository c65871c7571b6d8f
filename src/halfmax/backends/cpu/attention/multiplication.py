"""A tile's two matrix products: queries @ keys.T, and weights @ values.

A rounding error grows with the number of terms in its sum. So a sum has levels: a *chain* of products in a register, a
*section* of chains, and the sections. All begin at fixed positions, whatever the tile's span is.
"""

from halfmax.backends.cpu.attention.config import Config
from halfmax.backends.cpu.attention.layout import BLOCK, Args
from halfmax.backends.cpu.attention.masks import Span
from halfmax.backends.cpu.attention.summaries import elements, summaries_at
from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.products import (
    Matrix,
    Products,
    Upcoming,
    below,
    beside,
    inner_products,
    pack,
    pack_transposed,
    packed_product,
    row_combinations,
)
from halfmax.backends.cpu.simd.arithmetic import splat
from halfmax.backends.cpu.simd.memory import load, store

HEAD_SECTION = 256
PREFETCH_KEYS = 64
"""How far ahead the products that read keys and values in place prefetch them."""


@kernel
def tile_scores(args: Args) -> Matrix:
    return Matrix(args.scratch + args.offsets.scores, args.offsets.score_stride)


@kernel
def pack_block(config: Config, args: Args, keys: Matrix, values: Matrix, span: Span) -> None:
    sizes, (start, end) = args.sizes, span
    pack_transposed(config.key, _key_panels(config, args, start), below(keys, start), end - start, sizes.size)
    pack(config.value, _value_panels(config, args, start), below(values, start), sizes.value_size, end - start)


@kernel
def multiply_keys(config: Config, args: Args, queries: Matrix, keys: Matrix, rows: int, span: Span) -> None:
    """Write the scores in `span` to `tile_scores`."""
    (start, end), size = span, args.sizes.size
    scores = beside(tile_scores(args), start * config.itemsize)
    section_scores = below(scores, args.sizes.tile_rows)
    for at in range(0, size, HEAD_SECTION):
        to, depth = section_scores if at else scores, min(HEAD_SECTION, size - at)
        factors = beside(queries, at * config.itemsize)
        if args.sizes.is_packed:
            panels = beside(_key_panels(config, args, start), at * config.key.panel * config.itemsize)
            packed_product(config.key, to, factors, panels, rows, end - start, depth, False)
        else:
            own = beside(below(keys, start), at * config.key.storage.itemsize)
            inner_products(config.key, to, factors, own, rows, end - start, depth, _ahead(config.key, own, depth))
        if at:
            _add(config, scores, section_scores, rows, end - start)


@subroutine
def multiply_values(
    config: Config, args: Args, sums: Matrix, weights: Matrix, values: Matrix, rows: int, span: Span, is_packed: bool
) -> None:
    """Packed or not, the terms are added in the same order."""
    size, section_sums = args.sizes.value_size, summaries_at(args, args.scratch + args.offsets.section_sums)
    for section in range(span.start & -config.section, span.end, config.section):
        start, end = max(section, span.start), min(section + config.section, span.end)
        to = section_sums if start > span.start else sums
        if is_packed:
            factors, panels = beside(weights, start * config.itemsize), _value_panels(config, args, start)
            packed_product(config.value, to, factors, panels, rows, size, end - start, False)
        else:
            _clear(config, to, rows, size)
            for at in range(start, end, config.value.chain):
                factors, own = beside(weights, at * config.itemsize), below(values, at)
                count = min(config.value.chain, end - at)
                row_combinations(config.value, to, factors, own, rows, size, count, _ahead(config.value, own, size))
        if start > span.start:
            _add(config, sums, section_sums, rows, size)


@kernel
def _clear(config: Config, matrix: Matrix, rows: int, length: int) -> None:
    for row in range(rows):
        for at in range(0, length, config.width):
            store(elements(config, matrix, row), at, config.width, splat(config.lanes, 0.0))


@kernel
def _add(config: Config, sums: Matrix, terms: Matrix, rows: int, length: int) -> None:
    bundle, step = config.bundle, config.step
    for row in range(rows):
        to, source = elements(config, sums, row), elements(config, terms, row)
        for at in range(0, length, step):
            store(to, at, step, load(bundle, to, at, step) + load(bundle, source, at, step))


@kernel
def _ahead(products: Products, matrix: Matrix, size: int) -> Upcoming:
    return Upcoming(below(matrix, PREFETCH_KEYS).address, matrix.stride, size * products.storage.itemsize)


@kernel
def _key_panels(config: Config, args: Args, key: int) -> Matrix:
    """The packed keys from `key` on. The head size is padded to whole vectors, plus 1 to avoid cache set conflicts."""
    lines = -(-args.sizes.size // config.width) * config.width + 1
    panels = Matrix(args.scratch + args.offsets.key_panels, lines * config.key.panel * config.itemsize)
    return below(panels, key // config.key.panel)


@kernel
def _value_panels(config: Config, args: Args, key: int) -> Matrix:
    line = config.value.panel * config.itemsize
    return Matrix(args.scratch + args.offsets.value_panels + key * line, (BLOCK + 1) * line)
