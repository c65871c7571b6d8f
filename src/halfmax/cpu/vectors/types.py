"""The vocabulary's types, and what its verbs share."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from halfmax.cpu.compiler.functions import CONTEXT, Value
from halfmax.cpu.job import Storage
from halfmax.cpu.targets import Target

# Kernels are annotated with these. Numba infers their real types, which depend on the variant.
Vec: TypeAlias = Any
"""One float a lane, in the compute format."""
Flags: TypeAlias = Any
"""One boolean a lane."""
Stream: TypeAlias = Any
"""The address of packed elements of one storage format, or None for an operand that a call lacks."""

Builder: TypeAlias = Any
BIT, BYTE, I16, I32, WORD = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


class Lanes(NamedTuple):
    """The shape of a vector: a compute format on a target."""

    target: Target
    bits: int

    @property
    def width(self) -> int:
        return self.target.vector_bytes * 8 // self.bits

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
        super().__init__(f"{type(self).__name__}_{lanes.target.name}_{lanes.bits}")


class VecType(LanesType):
    pass


class FlagsType(LanesType):
    pass


class StreamType(types.Type):
    def __init__(self, lanes: Lanes, storage: Storage) -> None:
        self.lanes, self.storage = lanes, storage
        super().__init__(f"stream_{lanes.target.name}_{lanes.bits}_{'_'.join(map(str, storage))}")


register_model(VecType)(lambda manager, vec: models.PrimitiveModel(manager, vec, vec.lanes.floats))
register_model(FlagsType)(lambda manager, flags: models.PrimitiveModel(manager, flags, flags.lanes.of(BIT)))
register_model(StreamType)(lambda manager, stream: models.PrimitiveModel(manager, stream, BYTE.as_pointer()))


def as_vectors(builder: Builder, *values: Value) -> tuple[Any, ...]:
    """The one vector type among `values`, and then each of them as such a vector: numbers fill every lane."""
    vec = next(each.type for each in values if isinstance(each.type, VecType))
    return vec, *(as_vector(builder, vec, each) for each in values)


def as_vector(builder: Builder, vec: VecType, value: Value) -> Any:
    if isinstance(value.type, VecType):
        return value.ir
    element = types.float32 if vec.lanes.bits == 32 else types.float64
    return repeated(builder, CONTEXT.cast(builder, value.ir, value.type, element), vec.lanes.width)


def repeated(builder: Builder, scalar: Any, width: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return shuffled(builder, single, single, [0] * width)


def shuffled(builder: Builder, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """The given lanes of `first` followed by `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def filled(vector_type: Any, number: float) -> Any:
    return vector_type([number] * vector_type.count)


def call(builder: Builder, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def suffix(vector_type: Any) -> str:
    """How LLVM spells a vector type in the name of an intrinsic."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"
