"""Links a kernel's IR, optimises it and emits it for one target."""

import contextlib
import pkgutil
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import config as numba_config
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from halfmax.backends.cpu.jit.calls import call_kernel
from halfmax.backends.cpu.jit.functions import CONTEXT, Kernel
from halfmax.backends.cpu.jit.pipeline import Unoptimised
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.jit.statics import Static
from halfmax.backends.cpu.targets import target_machine

WORD = ir.IntType(64)
_DEBUG_SETTINGS = ("DISABLE_JIT", "DEBUG_JIT", "DEBUG_NRT", "DEBUGINFO_DEFAULT", "JIT_COVERAGE")


def object_code(recipe: Recipe) -> bytes:
    """An object file with one C function for each of the recipe's entry points.

    An entry point takes the config and then 64-bit integers. Its C function takes only the integers.
    """
    machine = target_machine(recipe.target)
    return machine.emit_object(_optimised(recipe, machine))


def assembly(recipe: Recipe) -> str:
    """The same code as text."""
    machine = target_machine(recipe.target)
    return machine.emit_assembly(_optimised(recipe, machine))


def _optimised(recipe: Recipe, machine: Any) -> Any:
    entries, config = pkgutil.resolve_name(recipe.builder)(recipe.variant, recipe.target)
    exports = ir.Module()
    with global_compiler_lock, _without_debug_settings():
        CONTEXT.refresh()
        libraries = {entry.definition.__name__: _export(exports, entry, config) for entry in entries}
        module = _linked(exports, list(libraries.values()), machine)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in libraries:
            symbol.linkage = "internal"
    # The kernels are vectorised and unrolled by hand.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


@contextlib.contextmanager
def _without_debug_settings() -> Iterator[None]:
    """The user's NUMBA_* settings are meant for their own code, and must not end up in our cache."""
    numba_config.reload_config()  # Now, or the compiler's own reload might undo the overrides below.
    saved = {name: getattr(numba_config, name) for name in _DEBUG_SETTINGS}
    try:
        vars(numba_config).update(dict.fromkeys(saved, 0))
        yield
    finally:
        vars(numba_config).update(saved)


def _export(module: Any, entry: Kernel, config: Any) -> Any:
    count = entry.definition.__code__.co_argcount - 1
    compiled = entry.compiled((Static(config), *[types.int64] * count))
    function = ir.Function(module, ir.FunctionType(WORD, [WORD] * count), entry.definition.__name__)
    # Align the stack: a spilled vector that straddles two pages makes a whole kernel up to 1.8 times slower.
    function.attributes.alignstack = 64
    function.attributes.add("nounwind")  # llvmlite omits `alignstack` unless there is another attribute.
    builder = ir.IRBuilder(function.append_basic_block())
    arguments = [CONTEXT.get_dummy_value(), *function.args]
    result = call_kernel(CONTEXT, builder, compiled.fndesc, arguments)
    builder.ret(result if result.type == WORD else WORD(0))
    return compiled.library


def _linked(exports: Any, libraries: list[Any], machine: Any) -> Any:
    module = llvm.parse_assembly("")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parts = [llvm.parse_assembly(str(exports))]
    for library in libraries:  # The list grows during the loop.
        if isinstance(library, Unoptimised):
            parts += map(llvm.parse_assembly, library.sources)
            libraries += [each for each in dict.fromkeys(library.callees()) if each not in libraries]
        else:  # One of Numba's own helpers, such as `min`.
            parts.append(llvm.parse_bitcode(library._get_module_for_linking().as_bitcode()))
    for part in parts:
        part.triple, part.data_layout = module.triple, module.data_layout
        module.link_in(part)
    module.verify()
    return module
