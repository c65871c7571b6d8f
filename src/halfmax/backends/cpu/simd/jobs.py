"""The `job` that every kernel takes: one object for all that is known about a call.

`job.name` is one of the call's addresses, a field of its `Header` read from memory, or else an attribute of
its `Spec`, which is a compile-time constant.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from halfmax.backends.cpu.jit.functions import CONTEXT, Value, intrinsic
from halfmax.backends.cpu.jit.reuse import VariantType
from halfmax.backends.cpu.jit.statics import Static
from halfmax.backends.cpu.job import Header
from halfmax.backends.cpu.simd.system import load_invariant
from halfmax.backends.cpu.simd.types import WORD, Builder

Job: TypeAlias = Any

ADDRESSES = ("header", "operands", "scratch", "shared")


class JobType(VariantType, Static):
    def is_constant(self, name: str) -> bool:
        return name not in Header._fields and name not in ADDRESSES

    def attribute_type(self, name: str) -> Any:
        if name in Header._fields:
            return types.float64 if Header.__annotations__[name] is float else types.int64
        return types.int64 if name in ADDRESSES else super().attribute_type(name)

    def attribute(self, builder: Builder, value: Any, name: str) -> Any:
        if name in ADDRESSES:
            return builder.extract_value(value, ADDRESSES.index(name))
        if name in Header._fields:
            address = builder.add(builder.extract_value(value, 0), WORD(8 * Header._fields.index(name)))
            return load_invariant(builder, address, CONTEXT.get_value_type(self.attribute_type(name)))
        return super().attribute(builder, value, name)


register_model(JobType)(lambda manager, job: models.PrimitiveModel(manager, job, ir.ArrayType(WORD, 4)))


@intrinsic
def as_job(builder: Builder, spec: Value, *addresses: Value) -> Value:
    return Value(JobType(spec.type.held), cgutils.pack_array(builder, [each.ir for each in addresses]))


@intrinsic
def as_component(builder: Builder, job: Value, spec: Value) -> Value:
    """The same call, seen through another spec."""
    return Value(JobType(spec.type.held), job.ir)
