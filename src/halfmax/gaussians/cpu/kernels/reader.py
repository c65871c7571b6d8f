"""Copies a piece of an image in any format and layout to float32."""

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import splat, where
from halfmax.backends.cpu.simd.lanes import first_lanes, spread_lane
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.records import read_float
from halfmax.backends.cpu.simd.types import Vec
from halfmax.gaussians.cpu.kernels.records import Spec, source_at
from halfmax.gaussians.cpu.kernels.spec import ReaderSpec


def build(storage, target):
    return [read_piece], ReaderSpec(storage, target)


@kernel
def read_piece(spec: Spec, source: int, corner: int, rows: int, columns: int, offset: int, destination: int) -> None:
    """Subtracts the float64 at `offset`, if any, before rounding. Lanes past `columns` become 0."""
    row_stride, column_stride = source_at(source, 0).row_stride, source_at(source, 0).column_stride
    level = splat(spec.lanes, read_float(offset, 0) if offset else 0.0)
    piece = stream(spec.single, destination)
    for start in range(0, spec.strip, spec.width):
        count = max(0, min(columns - start, spec.width))
        for row in range(rows):
            values = _load(spec, corner + row * row_stride + start * column_stride, column_stride, count) - level
            store(piece, row * spec.strip + start, spec.width, where(first_lanes(spec.lanes, count), values, 0.0))


@kernel
def _load(spec: Spec, address: int, stride: int, count: int) -> Vec:
    if stride == spec.itemsize:
        return load(spec.lanes, stream(spec.storage, address), 0, count)
    values = splat(spec.lanes, 0.0)
    for lane in range(count if stride else min(count, 1)):
        element = spread_lane(load(spec.lanes, stream(spec.storage, address + lane * stride), 0, 1), 0)
        values = where(first_lanes(spec.lanes, lane), values, element)
    return values
