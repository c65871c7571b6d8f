"""The two kinds of function that kernels are made of: `@kernel` (Python) and `@intrinsic` (LLVM IR).

`numba.njit` optimises and emits every helper for the host, and again inside each caller. Here Numba only
types and lowers them, so the whole kernel is optimised once, for any target.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from llvmlite import ir
from numba.core import compiler, types
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model

from halfmax.backends.cpu.jit.calls import call_kernel
from halfmax.backends.cpu.jit.pipeline import ShortPipeline, Unoptimised
from halfmax.backends.cpu.jit.reuse import Reads, VariantType, recording

CONTEXT = cpu_target.target_context


class Value(NamedTuple):
    """What an intrinsic takes and gives: an LLVM value with its Numba type."""

    type: Any
    ir: Any


class Compiled(NamedTuple):
    signature: Any
    fndesc: Any
    library: Unoptimised


class Function:
    """A function that kernels can call. It is specialised for each distinct list of argument types."""

    def __init__(self, definition: Callable[..., Any]) -> None:
        self.definition = definition
        self._numba_type_ = FunctionType(self)
        lower_builtin(self, types.VarArg(types.Any))(self.lower)

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"{self.definition.__qualname__} runs only inside a compiled kernel")

    def result_type(self, argument_types: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def lower(self, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        raise NotImplementedError


class Kernel(Function):
    """A Python function that Numba compiles, inlined into its callers."""

    inline = True

    def __init__(self, definition: Callable[..., Any]) -> None:
        super().__init__(definition)
        self._versions: dict[tuple[Any, ...], list[tuple[Reads, Compiled]]] = {}

    def compiled(self, argument_types: tuple[Any, ...]) -> Compiled:
        """Variants share a version if they agree on every constant that it reads. That saves most compile time."""
        variant = argument_types[0] if argument_types and isinstance(argument_types[0], VariantType) else None
        versions = self._versions.setdefault((VariantType, *argument_types[1:]) if variant else argument_types, [])
        for reads, compiled in versions:
            if variant is None or variant.agrees_with(reads):
                return compiled
        reads = {}
        with recording(variant, reads):
            compiled = self._compile(argument_types)
        versions.append((reads, compiled))
        return compiled

    def _compile(self, argument_types: tuple[Any, ...]) -> Compiled:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.error_model = "numpy"
        flags.forceinline = self.inline
        library = Unoptimised(CONTEXT.codegen(), self.definition.__qualname__)
        compiled = compiler.compile_extra(
            cpu_target.typing_context, CONTEXT, self.definition, argument_types, None, flags, {}, library, ShortPipeline
        )
        # Keep only these: Numba's full result has so many objects that it slows the garbage collector.
        return Compiled(compiled.signature, compiled.fndesc, library)

    def result_type(self, argument_types: tuple[Any, ...]) -> Any:
        return self.compiled(argument_types).signature.return_type

    def lower(self, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        compiled = self.compiled(signature.args)
        context.add_linking_libs([compiled.library])
        return call_kernel(context, builder, compiled.fndesc, arguments)


class Subroutine(Kernel):
    """A kernel that is not forced inline, for large functions outside the inner loops."""

    inline = False


class Intrinsic(Function):
    """A Python function of an IR builder and `Value`s that writes LLVM IR."""

    def result_type(self, argument_types: tuple[Any, ...]) -> Any:
        # A dry run into a throwaway module, so that no intrinsic has to state its types twice.
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "dry_run")
        unknowns = [Value(each, CONTEXT.get_value_type(each)(ir.Undefined)) for each in argument_types]
        result = self.definition(ir.IRBuilder(function.append_basic_block()), *unknowns)
        return result.type if result else types.none

    def lower(self, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = self.definition(builder, *map(Value, signature.args, arguments))
        return result.ir if result else context.get_dummy_value()


kernel, subroutine, intrinsic = Kernel, Subroutine, Intrinsic

if TYPE_CHECKING:  # A kernel inside a class takes no `self`, and this is how to tell mypy so.
    from builtins import staticmethod as method
else:
    method = Kernel

__all__ = ["CONTEXT", "Function", "Intrinsic", "Kernel", "Value", "intrinsic", "kernel", "method", "subroutine"]


class FunctionType(types.Callable, types.Dummy):
    def __init__(self, function: Function) -> None:
        self.function = function
        super().__init__(f"{function.definition.__name__}_{id(function):x}")

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        plain = tuple(types.unliteral(each) for each in arguments)
        return self.function.result_type(plain)(*plain)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, signature: Any) -> Function:
        return self.function


register_model(FunctionType)(models.OpaqueModel)
