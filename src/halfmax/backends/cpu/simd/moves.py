"""Intrinsics that rearrange stored items in registers, without looking at their values."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from halfmax.backends.cpu.jit.functions import Value, intrinsic
from halfmax.backends.cpu.simd.quads import QUAD, exchanged, load_pieces, store_pieces
from halfmax.backends.cpu.simd.types import WORD, Builder, shuffled

ALTERNATE_BYTES = 32


@intrinsic
def copy_alternate_items(builder: Builder, destination: Value, source: Value, size: Value) -> None:
    """Fill ALTERNATE_BYTES with every other item."""
    for item in _item_types(builder, size):
        count = 2 * ALTERNATE_BYTES * 8 // item.width
        items = builder.load(builder.inttoptr(source.ir, ir.VectorType(item, count).as_pointer()), align=1)
        chosen = shuffled(builder, items, items, range(0, count, 2))
        builder.store(chosen, builder.inttoptr(destination.ir, chosen.type.as_pointer()), align=1)


@intrinsic
def copy_square(builder: Builder, to: Value, to_step: Value, source: Value, source_step: Value, size: Value) -> None:
    """Four items from each of four lines, transposed."""
    for item in _item_types(builder, size):
        square = load_pieces(builder, QUAD * QUAD, builder.inttoptr(source.ir, item.as_pointer()), source_step.ir)
        store_pieces(builder, exchanged(builder, square), builder.inttoptr(to.ir, item.as_pointer()), to_step.ir)


def _item_types(builder: Builder, size: Value) -> Iterator[Any]:
    """Yields each integer type. The IR that the caller emits for it runs only if `size` is that type's size."""
    for each in (1, 2, 4, 8):
        with builder.if_then(builder.icmp_signed("==", size.ir, WORD(each))):
            yield ir.IntType(8 * each)
