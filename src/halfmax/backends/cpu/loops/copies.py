"""Strided copies between memory and a contiguous buffer."""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.simd.moves import ALTERNATE_BYTES, copy_alternate_items, copy_square
from halfmax.backends.cpu.simd.quads import QUAD
from halfmax.backends.cpu.simd.system import copy_bytes

FEW = 64
"""Up to this many items, the special cases do not pay."""
WIDEST_MOVE = 32


class Spaced(NamedTuple):
    address: int
    step: int


@subroutine
def copy_spaced(buffer: Spaced, memory: Spaced, count: int, size: int, inwards: bool) -> None:
    """Copy `count` items of `size` bytes from `memory` to `buffer` if `inwards`, or else the other way."""
    destination, source = (buffer, memory) if inwards else (memory, buffer)
    if buffer.step == size and memory.step == size:
        copy_bytes(destination.address, source.address, count * size)
    elif buffer.step == size and memory.step == 0 and count > FEW:  # Broadcast: double what is filled.
        copy_bytes(buffer.address, memory.address, size)
        filled = size
        while filled < count * size:
            copy_bytes(buffer.address + filled, buffer.address, min(filled, count * size - filled))
            filled *= 2
    elif inwards and buffer.step == size and memory.step == 2 * size and count > FEW and size in (2, 4, 8):
        _every_other(buffer.address, memory.address, count * size, size)
    elif size < 2:
        _in_moves(destination, source, count, size, 1)
    elif size < 4:
        _in_moves(destination, source, count, size, 2)
    elif size < 8:
        _in_moves(destination, source, count, size, 4)
    elif size < 16:
        _in_moves(destination, source, count, size, 8)
    elif size < WIDEST_MOVE:
        _in_moves(destination, source, count, size, 16)
    else:
        _in_moves(destination, source, count, size, WIDEST_MOVE)


@kernel
def copy_transposed(buffer: Spaced, memory: Spaced, lines: int, items: int, size: int) -> None:
    """Transpose `items` lines of memory into `lines` lines of the buffer, in 4 x 4 squares. The last ones overlap."""
    for next_item in range(0, items, QUAD):
        item = min(next_item, items - QUAD)
        for next_line in range(0, lines, QUAD):
            line = min(next_line, lines - QUAD)
            to = buffer.address + line * buffer.step + item * size
            copy_square(to, buffer.step, memory.address + item * memory.step + line * size, memory.step, size)


@kernel
def _every_other(destination: int, source: int, total: int, size: int) -> None:
    """A stride of two items, in whole vectors. The last item is copied apart, as the gap after it may be unmapped."""
    whole = (total - 1) & -ALTERNATE_BYTES
    for done in range(0, whole, ALTERNATE_BYTES):
        copy_alternate_items(destination + done, source + 2 * done, size)
    for done in range(whole, total, 2):  # Two bytes at a time, whatever the size.
        copy_bytes(destination + done, source + done + (done & -size), 2)


@kernel
def _in_moves(destination: Spaced, source: Spaced, count: int, size: int, move: int) -> None:
    """Copy each item in pieces of `move` bytes, a constant, so that each is one instruction. Pieces may overlap."""
    done = 0
    while done < size:
        to, at = destination.address + min(done, size - move), source.address + min(done, size - move)
        for _ in range(count // 4):
            copy_bytes(to, at, move)
            copy_bytes(to + destination.step, at + source.step, move)
            copy_bytes(to + 2 * destination.step, at + 2 * source.step, move)
            copy_bytes(to + 3 * destination.step, at + 3 * source.step, move)
            to, at = to + 4 * destination.step, at + 4 * source.step
        for item in range(count % 4):
            copy_bytes(to + item * destination.step, at + item * source.step, move)
        done += move
