"""Numba's compiler, cut down to what kernels need: typing and lowering."""

from typing import Any

from numba.core import codegen, compiler, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager

from halfmax.backends.cpu.jit.calls import Lowering
from halfmax.backends.cpu.jit.pruning import PruneBranches


class ShortPipeline(compiler.CompilerBase):
    """Kernels have no arrays, closures, generators or reference counts, so most passes have nothing to do."""

    def define_pipelines(self) -> list[Any]:
        passes = PassManager("halfmax")
        passes._ENFORCING = False  # Skips a slow analysis of variable lifetimes after every pass.
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            PruneBranches,
            untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            Lowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(each)
        passes.finalize()
        return [passes]


class Unoptimised(codegen.JITCodeLibrary):
    """A Numba library that only collects IR."""

    def __init__(self, generator: Any, name: str) -> None:
        super().__init__(generator, name)
        self.sources: list[str] = []

    def add_ir_module(self, module: Any) -> None:
        self.sources.append(str(module))

    def finalize(self) -> None:
        self._finalized = True

    def callees(self) -> list[Any]:
        return self._linking_libraries
