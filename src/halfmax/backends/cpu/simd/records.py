"""Plain numbers in memory. A record is the fields of a NamedTuple of ints and floats, 8 bytes each, in order."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from halfmax.backends.cpu.jit.functions import CONTEXT, Intrinsic, Value, intrinsic
from halfmax.backends.cpu.jit.statics import Static
from halfmax.backends.cpu.simd.system import load_invariant
from halfmax.backends.cpu.simd.types import WORD, Builder


class RecordType(Static):
    """The address of a record, each of whose attributes is read when it is asked for."""

    def attribute_type(self, name: str) -> Any:
        return _field_type(self.held, name)

    def attribute(self, builder: Builder, value: Any, name: str) -> Any:
        field_type = CONTEXT.get_value_type(self.attribute_type(name))
        return builder.load(_field(builder, value, self.held._fields.index(name), field_type))


class ConstantRecordType(RecordType):
    """A record that does not change during the call, so that reads of it can be hoisted out of loops."""

    def attribute(self, builder: Builder, value: Any, name: str) -> Any:
        address = builder.add(value, WORD(8 * self.held._fields.index(name)))
        return load_invariant(builder, address, CONTEXT.get_value_type(self.attribute_type(name)))


for _kind in (RecordType, ConstantRecordType):
    register_model(_kind)(lambda manager, record: models.PrimitiveModel(manager, record, WORD))


def record_reader(kind: Any, is_constant: bool = False) -> Intrinsic:
    """An intrinsic of an address and an index, which gives one of the records that lie there."""

    def record_at(builder: Builder, address: Value, index: Value) -> Value:
        record_type = ConstantRecordType(kind) if is_constant else RecordType(kind)
        return Value(record_type, _element(builder, address, index, len(kind._fields)))

    return intrinsic(record_at)


@intrinsic
def write_record(builder: Builder, address: Value, index: Value, record: Value) -> None:
    """The fields of a plain tuple are written as floats."""
    kind, start = getattr(record.type, "instance_class", None), _element(builder, address, index, len(record.type))
    for place, member in enumerate(cgutils.unpack_tuple(builder, record.ir)):
        field_type = _field_type(kind, kind._fields[place]) if kind else types.float64
        field = CONTEXT.cast(builder, member, record.type[place], field_type)
        builder.store(field, _field(builder, start, place, field.type))


@intrinsic
def read_float(builder: Builder, address: Value, index: Value) -> Value:
    return Value(types.float64, builder.load(_field(builder, _element(builder, address, index, 1), 0, ir.DoubleType())))


def _field_type(kind: Any, name: str) -> Any:
    return types.float64 if kind.__annotations__[name] is float else types.int64


def _element(builder: Builder, address: Value, index: Value, fields: int) -> Any:
    return builder.add(address.ir, builder.mul(index.ir, WORD(8 * fields)))


def _field(builder: Builder, address: Any, place: int, field_type: Any) -> Any:
    return builder.gep(builder.inttoptr(address, field_type.as_pointer()), [WORD(place)])
