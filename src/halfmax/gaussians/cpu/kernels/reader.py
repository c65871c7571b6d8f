"""Copies a piece of an image of any dtype and strides to float32.

It is compiled apart from the main kernel, so that a new dtype costs only a short compilation.
"""

from halfmax.backends.cpu.jit.functions import Kernel, kernel
from halfmax.backends.cpu.simd.arithmetic import minimum, splat, where
from halfmax.backends.cpu.simd.lanes import all_true, first_lanes, spread_lane
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.records import read_float
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.types import Lanes, Vec
from halfmax.backends.cpu.targets import Target
from halfmax.gaussians.rules import MIN_NORMAL


class Config:
    def __init__(self, storage: Storage, target: Target) -> None:
        self.single, self.storage, self.itemsize = Storage("float32", 4), storage, storage.itemsize
        fits_single = storage.itemsize < 4 or storage.name == "float32"
        self.lanes = Lanes(target, 32 if fits_single else 64)
        self.width, self.strip = self.lanes.width, Lanes(target, 32).width


def build(storage: Storage, target: Target) -> tuple[list[Kernel], Config]:
    return [read_piece], Config(storage, target)


@kernel
def read_piece(
    config: Config, corner: int, row_stride: int, column_stride: int, rows: int, columns: int, offset: int, to: int
) -> int:
    """Subtracts the float64 at the address `offset`, if any, before rounding. Lanes past `columns` become 0.

    Returns 1 if an element that is not 0 is too small for float32, and otherwise 0.
    """
    smallest = splat(config.lanes, 1.0)
    background, piece = splat(config.lanes, read_float(offset, 0) if offset else 0.0), stream(config.single, to)
    for start in range(0, config.strip, config.width):
        count = max(0, min(columns - start, config.width))
        is_pixel = first_lanes(config.lanes, count)
        for row in range(rows):
            values = _load(config, corner + row * row_stride + start * column_stride, column_stride, count)
            store(piece, row * config.strip + start, config.width, where(is_pixel, values - background, 0.0))
            smallest = minimum(where(is_pixel & (abs(values) > 0.0), abs(values), 1.0), smallest)
    return 0 if all_true(smallest > MIN_NORMAL) else 1


@kernel
def _load(config: Config, address: int, stride: int, count: int) -> Vec:
    if stride == config.itemsize:
        return load(config.lanes, stream(config.storage, address), 0, count)
    values = splat(config.lanes, 0.0)
    for lane in range(count if stride else min(count, 1)):
        element = spread_lane(load(config.lanes, stream(config.storage, address + lane * stride), 0, 1), 0)
        values = where(first_lanes(config.lanes, lane), values, element)
    return values
