"""Matrix products for kernels. The left factor `a` and the result `c` are in the compute format, in scratch.

| function | computes | the right factor `b` |
|---|---|---|
| `inner_products` | a @ b.T | is read in place and widened in registers: for few rows of `a` |
| `row_combinations` | a @ b | likewise |
| `packed_product` | either | was widened by `pack` or `pack_transposed`, which pays for many rows of `a` |

An element of `c` has the same bits whatever the other rows and columns are, and however many.
"""

from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.simd.arithmetic import where
from halfmax.backends.cpu.simd.lanes import first_lanes
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.tiles import (
    Tile,
    copy_transposed,
    inner_steps,
    outer_steps,
    prefetch_steps,
    rarely,
    row_addresses,
    store_lane_sums,
    store_tile,
    zero_tile,
)
from halfmax.backends.cpu.simd.types import Lanes

INNER_ROWS, OUTER_ROWS = 4, 6
"""The most rows of `a` in a tile."""
MAX_PLAIN_STEPS, MAX_CHAIN = 96, 64
"""The most terms that an inner product adds up in a lane, and a packed product in a register, before it starts a new
sum. That limits how often a term is rounded."""
UNROLLED_BYTES = 128
"""Bytes of `b` that an unrolled loop reads for each move of the prefetch cursor. Few rows of `b` are shorter."""


class Matrix(NamedTuple):
    """Rows of contiguous elements."""

    address: int
    stride: int
    """Bytes from one row to the next."""


class Upcoming(NamedTuple):
    """The rows that the caller will read next. A product prefetches as many bytes of them as it reads of `b`."""

    address: int
    stride: int
    row_bytes: int


class Products(NamedTuple):
    """The compile-time side of a product: the compute format, and how `b` is stored."""

    lanes: Lanes
    storage: Storage
    chain: int = MAX_CHAIN
    """How many terms a packed product adds up in a register."""
    has_tall_tiles: bool = False
    """Whether inner products also take five or six rows at once. That widens less often, but compiles more."""

    @property
    def inner_rows(self) -> int:
        return OUTER_ROWS if self.has_tall_tiles else INNER_ROWS

    @property
    def width(self) -> int:
        return self.lanes.width

    @property
    def compute(self) -> Storage:
        return Storage(f"float{self.lanes.bits}", self.lanes.bits // 8)

    @property
    def panel(self) -> int:
        """A packed matrix is a series of panels of this many columns. Each has its rows one after another."""
        return self.packed.rows1.columns * self.width

    # Each tile has up to 12 accumulators, which leaves 4 of 16 registers for the factors. AVX-512 has 32.
    @property
    def inner(self) -> "Tiles":
        return self._tiles(self.storage, 4, 4, 4, *(4 if self.lanes.target.is_avx512 else 2,) * 3)

    @property
    def outer(self) -> "Tiles":
        return self._tiles(self.storage, *((4,) * 6 if self.lanes.target.is_avx512 else (8, 4, 4, 2, 2, 2)))

    @property
    def narrow(self) -> "Tiles":
        return Tiles(*(Tile(self.lanes, self.storage, rows + 1, 1) for rows in range(OUTER_ROWS)))

    @property
    def packed(self) -> "Tiles":
        # Only the full tile is common enough to be worth unrolling.
        steps = [*(1,) * (OUTER_ROWS - 1), 4]
        return Tiles(*(Tile(self.lanes, self.compute, rows, 2, each) for rows, each in enumerate(steps, 1)))

    @property
    def square(self) -> Tile:
        return Tile(self.lanes, self.storage, self.width, self.width)

    def _tiles(self, storage: Storage, *columns: int) -> "Tiles":
        tiles = [Tile(self.lanes, storage, rows, each) for rows, each in enumerate(columns, 1)]
        return Tiles(*(tile._replace(steps=max(1, UNROLLED_BYTES // tile.read_bytes)) for tile in tiles))


class Tiles(NamedTuple):
    """The tile for each number of rows."""

    rows1: Tile
    rows2: Tile
    rows3: Tile
    rows4: Tile
    rows5: Tile | None = None
    rows6: Tile | None = None


class _Job(NamedTuple):
    """c = a @ b or a @ b.T for one tile's rows of `a`, with sums of `depth` terms."""

    c: Matrix
    a: Matrix
    b: Matrix
    columns: int
    depth: int
    accumulates: bool


class _Cursor(NamedTuple):
    """Where the next prefetch goes."""

    address: int
    row_end: int
    upcoming: Upcoming
    passes: int
    """How many times `b` is read, which slows the cursor down."""


@subroutine
def inner_products(
    products: Products, c: Matrix, a: Matrix, b: Matrix, rows: int, columns: int, depth: int, upcoming: Upcoming
) -> None:
    """c[i, j] = sum(a[i, :depth] * b[j, :depth]).

    Rows of `a` must be padded with zeros to whole vectors, as `widen` does. Rows of `c` are written up to a
    multiple of four columns.
    """
    tiles, passes = products.inner, -(-rows // products.inner_rows)
    cursor = _start(upcoming, passes)
    # Many long rows of `a` would not stay in the L1 cache, so they are taken in stretches.
    stretch = MAX_PLAIN_STEPS * products.width if rows >= INNER_ROWS else depth
    for start in range(0, depth, stretch):
        own_a, own_b = beside(a, start * products.compute.itemsize), beside(b, start * products.storage.itemsize)
        row, terms = 0, min(stretch, depth - start)
        for left in range(passes, 0, -1):
            count, job = (
                -((row - rows) // left),
                _Job(below(c, row), below(own_a, row), own_b, columns, terms, start > 0),
            )
            if count == 1:
                cursor = _inner_pass(tiles.rows1, job, cursor)
            elif count == 2:
                cursor = _inner_pass(tiles.rows2, job, cursor)
            elif count == 3:
                cursor = _inner_pass(tiles.rows3, job, cursor)
            elif count == 4:
                cursor = _inner_pass(tiles.rows4, job, cursor)
            elif products.has_tall_tiles:
                cursor = _inner_pass(tiles.rows5, job, cursor) if count == 5 else _inner_pass(tiles.rows6, job, cursor)
            row += count


@subroutine
def row_combinations(
    products: Products, c: Matrix, a: Matrix, b: Matrix, rows: int, columns: int, depth: int, upcoming: Upcoming
) -> None:
    """c[i, :columns] += sum(a[i, k] * b[k, :columns] for k in range(depth)), summed in that order from zero.

    Rows of `c` are written up to a whole vector. `b` is read in strips of columns, so it should fit in the cache.
    """
    wide, narrow, passes, row = products.outer, products.narrow, -(-rows // OUTER_ROWS), 0
    cursor = _start(upcoming, passes)
    for left in range(passes, 0, -1):
        count, job = -((row - rows) // left), _Job(below(c, row), below(a, row), b, columns, depth, True)
        if count == 1:
            cursor = _outer_pass(wide.rows1, narrow.rows1, job, cursor)
        elif count == 2:
            cursor = _outer_pass(wide.rows2, narrow.rows2, job, cursor)
        elif count == 3:
            cursor = _outer_pass(wide.rows3, narrow.rows3, job, cursor)
        elif count == 4:
            cursor = _outer_pass(wide.rows4, narrow.rows4, job, cursor)
        elif count == 5:
            cursor = _outer_pass(wide.rows5, narrow.rows5, job, cursor)
        else:
            cursor = _outer_pass(wide.rows6, narrow.rows6, job, cursor)
        row += count


@subroutine
def packed_product(
    products: Products, c: Matrix, a: Matrix, panels: Matrix, rows: int, columns: int, depth: int, accumulates: bool
) -> None:
    """c = a @ b, or c += a @ b. Each row of `panels` is one panel of b. Rows of `c` are written up to a whole panel."""
    tiles, itemsize = products.packed, products.compute.itemsize
    for panel in range(-(-columns // products.panel)):
        b, to = (
            Matrix(below(panels, panel).address, products.panel * itemsize),
            beside(c, panel * products.panel * itemsize),
        )
        for row in range(0, rows, OUTER_ROWS):
            count, job = rows - row, _Job(below(to, row), below(a, row), b, products.panel, depth, accumulates)
            if count >= OUTER_ROWS:
                _full_packed_tile(products, tiles.rows6, job)
            elif count == 5:
                _packed_tile(products, tiles.rows5, job)
            elif count == 4:
                _packed_tile(products, tiles.rows4, job)
            elif count == 3:
                _packed_tile(products, tiles.rows3, job)
            elif count == 2:
                _packed_tile(products, tiles.rows2, job)
            else:
                _packed_tile(products, tiles.rows1, job)


@kernel
def widen(products: Products, to: int, source: int, count: int) -> None:
    """Copy `count` elements from `products.storage` to the compute format, and pad them with zeros to whole vectors."""
    lanes, width = products.lanes, products.width
    wide, stored, whole = stream(products.compute, to), stream(products.storage, source), count & -width
    for at in range(0, whole, width):
        store(wide, at, width, load(lanes, stored, at, width))
    if whole < count:
        store(
            wide, whole, width, where(first_lanes(lanes, count - whole), load(lanes, stored, whole, count - whole), 0.0)
        )


@subroutine
def pack(products: Products, panels: Matrix, b: Matrix, columns: int, depth: int) -> None:
    """Widen `depth` rows of `columns` elements, for a @ b. A panel takes `depth * products.panel` elements."""
    panel, whole = products.panel, columns // products.panel
    wide_bytes, stored_bytes = panel * products.compute.itemsize, panel * products.storage.itemsize
    for row in range(depth):
        to, source = beside(panels, row * wide_bytes), below(b, row).address
        for each in range(whole):
            widen(products, below(to, each).address, source + each * stored_bytes, panel)
        if whole * panel < columns:
            widen(products, below(to, whole).address, source + whole * stored_bytes, columns - whole * panel)


@subroutine
def pack_transposed(products: Products, panels: Matrix, b: Matrix, columns: int, depth: int) -> None:
    """Widen `columns` rows of `depth` elements, for a @ b.T. A panel needs room for `depth` rounded up to a vector."""
    square, width, itemsize, whole = products.square, products.width, products.compute.itemsize, depth & -products.width
    for column in range(0, columns, width):
        panel, inside = divmod(column, products.panel)
        to = Matrix(below(panels, panel).address + inside * itemsize, products.panel * itemsize)
        sources = row_addresses(square, below(b, column).address, b.stride, columns - column)
        for at in range(0, whole, width):
            copy_transposed(square, below(to, at), sources, at, None)
        if whole < depth:
            copy_transposed(square, below(to, whole), sources, whole, depth - whole)


@kernel
def below(matrix: Matrix, rows: int) -> Matrix:
    return Matrix(matrix.address + rows * matrix.stride, matrix.stride)


@kernel
def beside(matrix: Matrix, offset: int) -> Matrix:
    """The matrix from `offset` bytes into each row."""
    return Matrix(matrix.address + offset, matrix.stride)


@kernel
def _inner_pass(tile: Tile, job: _Job, cursor: _Cursor) -> _Cursor:
    width, pace = tile.width, tile.read_bytes // cursor.passes
    for column in range(0, job.columns, tile.columns):
        b = row_addresses(tile, below(job.b, column).address, job.b.stride, job.columns - column)
        at = 0
        while True:
            sums, start, end = zero_tile(tile), at, min(at + MAX_PLAIN_STEPS * width, job.depth)
            while at + tile.steps * width <= end:
                cursor = _prefetch(tile, cursor, pace)
                sums = inner_steps(tile, sums, job.a, b, at, None)
                at += tile.steps * width
            while rarely(at < end):
                sums = inner_steps(tile.single, sums, job.a, b, at, min(end - at, width))
                at += width
            store_lane_sums(tile, beside(job.c, column * tile.itemsize), sums, rarely(start > 0 or job.accumulates))
            if not rarely(end < job.depth):
                break
    return cursor


@kernel
def _outer_pass(wide: Tile, narrow: Tile, job: _Job, cursor: _Cursor) -> _Cursor:
    width, column = wide.width, 0
    while column + wide.columns * width <= job.columns:
        cursor = _outer_tile(wide, job, column, None, cursor)
        column += wide.columns * width
    while column < job.columns:
        cursor = _outer_tile(narrow, job, column, min(width, job.columns - column), cursor)
        column += width
    return cursor


@kernel
def _outer_tile(tile: Tile, job: _Job, column: int, count: int | None, cursor: _Cursor) -> _Cursor:
    sums, b, pace = zero_tile(tile), beside(job.b, column * tile.storage.itemsize), tile.read_bytes // cursor.passes
    whole = job.depth & -tile.steps
    for step in range(0, whole, tile.steps):
        cursor = _prefetch(tile, cursor, pace)
        sums = outer_steps(tile, sums, job.a, step, below(b, step), count)
    for step in range(whole, job.depth):
        sums = outer_steps(tile.single, sums, job.a, step, below(b, step), count)
    store_tile(tile, beside(job.c, column * tile.itemsize), sums, job.accumulates)
    return cursor


@kernel
def _packed_tile(products: Products, tile: Tile, job: _Job) -> None:
    for start in range(0, max(job.depth, 1), products.chain):
        sums = zero_tile(tile)
        for at in range(start, min(start + products.chain, job.depth)):
            sums = outer_steps(tile, sums, job.a, at, below(job.b, at), None)
        store_tile(tile, job.c, sums, job.accumulates or start > 0)


@kernel
def _full_packed_tile(products: Products, tile: Tile, job: _Job) -> None:
    """A full tile, unrolled. Its upper half finishes first, as 12 consecutive stores would stall the multiplies."""
    at, accumulates = 0, job.accumulates
    while True:
        sums, end = zero_tile(tile), min(at + products.chain, job.depth)
        while at + tile.steps < end:
            sums = outer_steps(tile, sums, job.a, at, below(job.b, at), None)
            at += tile.steps
        _finish_half(tile.half, job, 0, sums[:6], at, end, accumulates)
        _finish_half(tile.half, job, tile.half.rows, sums[6:], at, end, accumulates)
        if end == job.depth:
            return
        at, accumulates = end, True


@kernel
def _finish_half(half: Tile, job: _Job, row: int, sums: Any, at: int, end: int, accumulates: bool) -> None:
    for step in range(at, end):
        sums = outer_steps(half, sums, below(job.a, row), step, below(job.b, step), None)
    store_tile(half, below(job.c, row), sums, accumulates)


@kernel
def _start(upcoming: Upcoming, passes: int) -> _Cursor:
    row_bytes = 1 << 40 if upcoming.row_bytes == upcoming.stride else upcoming.row_bytes  # Adjacent rows are one row.
    return _Cursor(upcoming.address, upcoming.address + row_bytes, upcoming, passes)


@kernel
def _prefetch(tile: Tile, cursor: _Cursor, pace: int) -> _Cursor:
    prefetch_steps(tile, cursor.address)
    address, row_end = cursor.address + pace, cursor.row_end
    if rarely(address >= row_end):
        row_end += cursor.upcoming.stride
        address = row_end - cursor.upcoming.row_bytes
    return _Cursor(address, row_end, cursor.upcoming, cursor.passes)
