"""Transposing loads and stores. A *quad* is four neighbouring columns of one row for each lane: it fills a bundle.

In memory it is one short piece of each row. Rows r, r + 4, r + 8... are loaded into the same vector, so that
transposing 4 x 4 squares completes the transpose.
"""

from typing import Any

from llvmlite import ir

from halfmax.backends.cpu.simd.types import WORD, Builder, bundled, shuffled, unbundled

QUAD = 4


def load_pieces(builder: Builder, elements: int, start: Any, step: Any) -> Any:
    rows = elements // QUAD
    return bundled(builder, [builder.load(_piece(builder, start, step, row), align=1) for row in _order(rows)])


def store_pieces(builder: Builder, bits: Any, start: Any, step: Any) -> None:
    """Stores in row order, so that if a piece runs past the end of its row, the next row overwrites the excess."""
    rows = bits.type.count // QUAD
    for row, piece in sorted(zip(_order(rows), unbundled(builder, bits, rows), strict=True)):
        builder.store(piece, _piece(builder, start, step, row), align=1)


def exchanged(builder: Builder, bundle: Any) -> Any:
    """Transpose each 4 x 4 square of a bundle. In float32 these are cheap shuffles within 128-bit lanes."""
    a, b, c, d = unbundled(builder, bundle, QUAD)
    width = a.type.count

    def picked(first: Any, second: Any, *lanes: int) -> Any:
        return shuffled(builder, first, second, [start + lane for start in range(0, width, QUAD) for lane in lanes])

    pairs = [[picked(*two, at, width + at, at + 1, width + at + 1) for two in ((a, b), (c, d))] for at in (0, 2)]
    return bundled(builder, [picked(*two, at, at + 1, width + at, width + at + 1) for two in pairs for at in (0, 2)])


def _order(rows: int) -> list[int]:
    return [row for first in range(QUAD) for row in range(first, rows, QUAD)]


def _piece(builder: Builder, start: Any, step: Any, row: int) -> Any:
    address = builder.add(builder.ptrtoint(start, WORD), builder.mul(step, WORD(row)))
    return builder.inttoptr(address, ir.VectorType(start.type.pointee, QUAD).as_pointer())
