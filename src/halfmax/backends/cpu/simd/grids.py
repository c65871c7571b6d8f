"""Intrinsics for a bundle that stands for a block of pixels: its vectors are rows, and their lanes are columns."""

from llvmlite import ir
from numba.core import types

from halfmax.backends.cpu.jit.functions import Value, intrinsic
from halfmax.backends.cpu.simd.arithmetic import fma
from halfmax.backends.cpu.simd.conversions import decode, encode
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.types import I32, Builder, VecType, unbundled

_HALF = Storage("float16", 2)


@intrinsic
def lane_numbers(builder: Builder, shape: Value) -> Value:
    lanes = shape.type.held
    return Value(VecType(lanes), lanes.floats([float(lane) for lane in range(lanes.width)]))


@intrinsic
def vector_numbers(builder: Builder, shape: Value) -> Value:
    """In each lane of a bundle, the number of the vector that it belongs to."""
    lanes = shape.type.held
    numbers = [float(lane * lanes.vectors // lanes.width) for lane in range(lanes.width)]
    return Value(VecType(lanes), lanes.floats(numbers))


@intrinsic
def add_products(builder: Builder, total: Value, first: Value, second: Value) -> Value:
    """total + first[0] * second[0] + first[1] * second[1] + ..., over the vectors of two bundles."""
    vectors = first.type.lanes.vectors
    for a, b in zip(unbundled(builder, first.ir, vectors), unbundled(builder, second.ir, vectors), strict=True):
        total = fma.definition(builder, Value(total.type, a), Value(total.type, b), total)
    return total


@intrinsic
def sum_of_lanes(builder: Builder, vector: Value) -> Value:
    """Added pairwise in the vector's own format, and then widened to float64."""
    partial = vector.ir
    while partial.type.count > 1:
        partial = builder.fadd(*unbundled(builder, partial, 2))
    return Value(types.float64, builder.fpext(builder.extract_element(partial, I32(0)), ir.DoubleType()))


@intrinsic
def rounded_to_half(builder: Builder, x: Value) -> Value:
    """The nearest float16, still in the compute format."""
    return Value(x.type, decode(builder, x.type.lanes, _HALF, encode(builder, x.type.lanes, _HALF, x.ir)))
