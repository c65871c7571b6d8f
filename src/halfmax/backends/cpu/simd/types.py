"""The SIMD types, and helpers for building their IR.

A *bundle* is several vectors treated as one wide vector. LLVM splits it into registers and interleaves their
instructions, which hides latency better than unrolling does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from halfmax.backends.cpu.jit.functions import CONTEXT, Value
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.targets import Target

# Kernels are annotated with these. Numba infers their real types, which depend on the variant.
Vec: TypeAlias = Any
"""One float in each lane, in the compute format."""
Flags: TypeAlias = Any
"""One boolean in each lane."""
Stream: TypeAlias = Any
"""The address of packed elements of one storage format, or None for an operand that a call lacks."""

Builder: TypeAlias = Any
BIT, BYTE, I16, I32, WORD = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


class Lanes(NamedTuple):
    """The shape of a vector: a compute format on a target, and how many of its vectors are bundled into one."""

    target: Target
    bits: int
    vectors: int = 1

    @property
    def width(self) -> int:
        return self.vectors * self.target.vector_bytes * 8 // self.bits

    @property
    def fraction_bits(self) -> int:
        return 23 if self.bits == 32 else 52

    @property
    def floats(self) -> Any:
        return self.of(ir.FloatType() if self.bits == 32 else ir.DoubleType())

    @property
    def integers(self) -> Any:
        return self.of(ir.IntType(self.bits))

    def of(self, element: Any) -> Any:
        return ir.VectorType(element, self.width)


class LanesType(types.Type):
    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        super().__init__(f"{type(self).__name__}_{lanes.target.name}_{lanes.bits}_{lanes.vectors}")


class VecType(LanesType):
    pass


class FlagsType(LanesType):
    pass


class StreamType(types.Type):
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        super().__init__("_".join(map(str, (type(self).__name__, *storage))))


class CrossedType(StreamType):
    """One stream for each lane, a fixed distance apart. A load transposes four elements of each into four vectors."""


register_model(CrossedType)(lambda manager, rows: models.PrimitiveModel(manager, rows, ir.ArrayType(WORD, 2)))
register_model(VecType)(lambda manager, vec: models.PrimitiveModel(manager, vec, vec.lanes.floats))
register_model(FlagsType)(lambda manager, flags: models.PrimitiveModel(manager, flags, flags.lanes.of(BIT)))
register_model(StreamType)(lambda manager, stream: models.PrimitiveModel(manager, stream, BYTE.as_pointer()))


def as_vectors(builder: Builder, *values: Value) -> tuple[Any, ...]:
    """The widest vector type among `values`, followed by each value broadcast to that type."""
    vec = max((each.type for each in values if isinstance(each.type, VecType)), key=lambda each: each.lanes.width)
    return vec, *(as_vector(builder, vec, each) for each in values)


def as_vector(builder: Builder, vec: VecType, value: Value) -> Any:
    if isinstance(value.type, VecType):
        return tiled(builder, value.ir, vec.lanes.width)
    element = types.float32 if vec.lanes.bits == 32 else types.float64
    return repeated(builder, CONTEXT.cast(builder, value.ir, value.type, element), vec.lanes.width)


def tiled(builder: Builder, vector: Any, width: int) -> Any:
    count = vector.type.count
    return vector if count == width else shuffled(builder, vector, vector, [lane % count for lane in range(width)])


def repeated(builder: Builder, scalar: Any, width: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return tiled(builder, single, width)


def shuffled(builder: Builder, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """Pick lanes, by index, from the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def unbundled(builder: Builder, bundle: Any, vectors: int) -> list[Any]:
    width = bundle.type.count // vectors
    return [shuffled(builder, bundle, bundle, range(width * each, width * (each + 1))) for each in range(vectors)]


def bundled(builder: Builder, vectors: list[Any]) -> Any:
    while len(vectors) > 1:
        both = range(2 * vectors[0].type.count)
        vectors = [shuffled(builder, vectors[pair], vectors[pair + 1], both) for pair in range(0, len(vectors), 2)]
    return vectors[0]


def filled(vector_type: Any, number: float) -> Any:
    return vector_type([number] * vector_type.count)


def call(builder: Builder, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def suffix(vector_type: Any) -> str:
    """How LLVM spells a vector type in the name of an intrinsic."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"
