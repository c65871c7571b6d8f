"""Whole-matrix steps around a product: widening, clearing, adding and rounding."""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.products import Matrix, Products, below, beside, widen
from halfmax.backends.cpu.simd.arithmetic import splat
from halfmax.backends.cpu.simd.compensated import Compensated, plus, rounded
from halfmax.backends.cpu.simd.memory import CACHE_LINE, load, prefetch, store, stream
from halfmax.backends.cpu.simd.tiles import copy_transposed, row_addresses
from halfmax.backends.cpu.simd.types import Lanes


@kernel
def padded(products: Products, address: int, length: int) -> Matrix:
    """Rows are padded to whole panels and an odd number of cache lines, so that they fall in different cache sets."""
    row_bytes = -(-length // products.panel) * products.panel * products.compute.itemsize
    return Matrix(address, -(-row_bytes // CACHE_LINE) * CACHE_LINE | CACHE_LINE)


@subroutine
def widen_rows(products: Products, to: Matrix, source: Matrix, stride: int, rows: int, length: int) -> None:
    """Copy rows whose elements are `stride` bytes apart to the compute format, padded with zeros to whole vectors.

    `to` needs room for `rows` rounded up to a vector.
    """
    width, itemsize, done = products.width, products.storage.itemsize, 0
    if stride == itemsize:
        for row in range(rows):
            widen(products, below(to, row).address, below(source, row).address, length)
        return
    if source.stride == itemsize:
        done, whole = length & -width, rows & -width
        for at in range(0, done, width):
            columns = row_addresses(products.square, source.address + at * stride, stride, width)
            strip = beside(to, at * products.compute.itemsize)
            for row in range(0, whole, width):
                copy_transposed(products.square, below(strip, row), columns, row, None)
            if whole < rows:
                copy_transposed(products.square, below(strip, whole), columns, whole, rows - whole)
    clear(products, beside(to, done * products.compute.itemsize), rows, length - done)
    for row in range(rows):
        for at in range(done, length):
            value = load(products.lanes, stream(products.storage, below(source, row).address + at * stride), 0, 1)
            store(stream(products.compute, below(to, row).address), at, 1, value)


@kernel
def clear(products: Products, matrix: Matrix, rows: int, length: int) -> None:
    for row in range(rows):
        for at in range(0, length, products.width):
            store(stream(products.compute, below(matrix, row).address), at, products.width, splat(products.lanes, 0.0))


@kernel
def add_to_totals(products: Products, high: Matrix, low: Matrix, sums: Matrix, rows: int, length: int) -> None:
    """Add `sums` to the compensated totals `high + low`, and leave those in `sums`, rounded."""
    lanes, width, compute = products.lanes, products.width, products.compute
    for row in range(rows):
        highs, lows = stream(compute, below(high, row).address), stream(compute, below(low, row).address)
        terms = stream(compute, below(sums, row).address)
        for at in range(0, length, width):
            total = Compensated(load(lanes, highs, at, width), load(lanes, lows, at, width))
            total = plus(total, load(lanes, terms, at, width))
            store(highs, at, width, total.high)
            store(lows, at, width, total.low)
            store(terms, at, width, rounded(total))


@kernel
def write_sum(
    products: Products, bundle: Lanes, to: Matrix, first: Matrix, second: Matrix, rows: int, length: int
) -> None:
    """to = first + second, rounded to `products.storage`."""
    lanes, width, bundled = products.lanes, products.width, length & -bundle.width
    for row in range(rows):
        a, b = stream(products.compute, below(first, row).address), stream(products.compute, below(second, row).address)
        result = stream(products.storage, below(to, row).address)
        for at in range(0, bundled, bundle.width):
            store(result, at, bundle.width, load(bundle, a, at, bundle.width) + load(bundle, b, at, bundle.width))
        for at in range(bundled, length, width):
            store(result, at, min(width, length - at), load(lanes, a, at, width) + load(lanes, b, at, width))


class Region(NamedTuple):
    """Stretches of memory, evenly spaced."""

    first: Matrix
    stretches: int
    size: int


@kernel
def region(products: Products, matrix: Matrix, stride: int, rows: int, length: int) -> Region:
    """The memory of what `widen_rows` would read, or nothing if neither of its axes is contiguous."""
    itemsize = products.storage.itemsize
    if stride == itemsize:
        return Region(matrix, rows, length * itemsize)
    return Region(Matrix(matrix.address, stride), length * (matrix.stride == itemsize), rows * itemsize)


@kernel
def part_of(whole: Region, start: int, end: int, parts: int) -> Region:
    first = whole.stretches * start // parts
    return Region(below(whole.first, first), whole.stretches * end // parts - first, whole.size)


@kernel
def prefetch_share(products: Products, whole: Region, share: int, shares: int) -> None:
    """Fetching a region in small shares, between products, hides the time that memory takes."""
    if whole.stretches:
        part = part_of(whole, share, share + 1, shares)
        for row in range(part.stretches):
            start = below(part.first, row).address
            for line in range(start & -CACHE_LINE, start + part.size, CACHE_LINE):
                prefetch(products.lanes, stream(products.storage, line), 0)
