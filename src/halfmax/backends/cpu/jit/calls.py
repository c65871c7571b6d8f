"""The calling convention between kernels: tuples are passed whole, and exceptions are never checked for.

Numba's own convention flattens and rebuilds every tuple at each call, which doubles the IR to optimise.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, lowering, typed_passes
from numba.core.compiler_machinery import register_pass

STATUS, OWN_ARGUMENTS = ir.IntType(32), 2
"""Numba's functions return a status code, and their first two arguments point to the result and to an exception."""


def call_kernel(context: Any, builder: Any, descriptor: Any, arguments: Any) -> Any:
    function = _declare(context, builder.module, descriptor)
    result, exception = (cgutils.alloca_once(builder, each.type.pointee) for each in function.args[:OWN_ARGUMENTS])
    builder.call(function, [result, exception, *arguments])
    return context.get_returned_value(builder, descriptor.restype, builder.load(result))


def _declare(context: Any, module: Any, descriptor: Any) -> Any:
    own = context.call_conv.get_function_type(descriptor.restype, ()).args
    signature = ir.FunctionType(STATUS, [*own, *map(context.get_value_type, descriptor.argtypes)])
    return cgutils.get_or_insert_function(module, signature, descriptor.mangled_name)


class _Lower(lowering.Lower):
    def setup_function(self, descriptor: Any) -> None:
        self.function = _declare(self.context, self.module, descriptor)
        if descriptor.inline:
            self.function.attributes.add("alwaysinline")
        self.entry_block = self.function.append_basic_block("entry")
        self.builder, self.call_helper = ir.IRBuilder(self.entry_block), None

    def extract_function_arguments(self) -> None:
        self.fnargs = self.function.args[OWN_ARGUMENTS:]


@register_pass(mutates_CFG=True, analysis_only=False)
class Lowering(typed_passes.BaseNativeLowering):
    _name = "halfmax_lowering"
    lowering_class = _Lower
