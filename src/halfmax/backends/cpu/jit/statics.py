"""Python objects inside kernels, whose attributes are read at compile time."""

from typing import Any

from numba import typeof
from numba.core import types
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, models, register_model

from halfmax.backends.cpu.jit.functions import CONTEXT, Function, Value, intrinsic
from halfmax.backends.cpu.jit.reuse import VariantType


class Static(types.Dummy):
    """The type of one hashable object. Each of its attributes is a constant, a function or another Static."""

    def __init__(self, held: Any) -> None:
        self.held = held
        super().__init__(f"{type(self).__name__}_{hash(held):x}")

    @property
    def key(self) -> Any:
        return type(self.held), self.held

    def read(self, name: str) -> Any:
        return getattr(self.held, name)

    def attribute_type(self, name: str) -> Any:
        return _type_of(self.read(name))

    def attribute(self, builder: Any, value: Any, name: str) -> Any:
        return constant(builder, self.read(name)).ir


class ConfigType(VariantType, Static):
    """A Static that, as a function's first argument, prunes its branches and lets variants share its code."""


register_model(Static)(models.OpaqueModel)
register_model(ConfigType)(models.OpaqueModel)


@intrinsic
def as_config(builder: Any, static: Value) -> Value:
    return Value(ConfigType(static.type.held), static.ir)


def constant(builder: Any, held: Any) -> Value:
    numba_type = _type_of(held)
    if isinstance(numba_type, types.Dummy):
        return Value(numba_type, CONTEXT.get_dummy_value())
    return Value(numba_type, CONTEXT.get_constant_generic(builder, numba_type, held))


def _type_of(held: Any) -> Any:
    is_plain = held is None or type(held) in (bool, int, float, tuple) or isinstance(held, Function)
    return typeof(held) if is_plain else Static(held)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = Static

    def generic_resolve(self, owner: Static, name: str) -> Any:
        return owner.attribute_type(name)


@lower_getattr_generic(Static)
def _lower_attribute(context: Any, builder: Any, owner: Static, value: Any, name: str) -> Any:
    return owner.attribute(builder, value, name)
