"""The instruction sets that kernels are compiled for, and which of them this machine runs."""

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    name: str
    architecture: str
    cpu: str
    """LLVM's name for it."""
    features: tuple[str, ...]
    vector_bytes: int
    """At least 32, so on NEON and the baseline target a vector is two registers."""
    has_fma: bool = True
    converts_half: bool = True

    @property
    def is_avx512(self) -> bool:
        return "avx512f" in self.features

    @property
    def rounds_bfloat(self) -> bool:
        return "avx512bf16" in self.features


HOST_ARCHITECTURE, _, HOST_SYSTEM = llvm.get_process_triple().replace("arm64", "aarch64").partition("-")

_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

TARGETS = {
    target.name: target
    for target in (
        Target("avx512-bf16", "x86_64", "x86-64-v4", (*_AVX512, "avx512bf16"), 64),
        Target("avx512", "x86_64", "x86-64-v4", _AVX512, 64),
        Target("avx2", "x86_64", "x86-64-v3", _AVX2, 32),
        Target("neon", "aarch64", "generic", (), 32),
        Target("baseline", HOST_ARCHITECTURE, "", (), 32, has_fma=False, converts_half=False),
    )
}
"""Fastest first."""


def runnable_targets() -> list[Target]:
    features = llvm.get_host_cpu_features() if HOST_ARCHITECTURE == "x86_64" else {}
    return [
        target
        for target in TARGETS.values()
        if target.architecture == HOST_ARCHITECTURE and all(features.get(name) for name in target.features)
    ]


@cache
def current_target() -> Target:
    """The fastest target that this machine runs, or the one that HALFMAX_TARGET names."""
    runnable = {target.name: target for target in runnable_targets()}
    name = os.environ.get("HALFMAX_TARGET") or next(iter(runnable))
    if name not in runnable:
        raise ValueError(f"HALFMAX_TARGET is {name!r}; this machine runs: {', '.join(runnable)}")
    return runnable[name]


def formats_with_matrix_instructions() -> tuple[str, ...]:
    """The 16-bit formats that this machine multiplies without widening. Our kernels use no such instruction."""
    return _formats_with_matrix_instructions(current_target())


@cache
def _formats_with_matrix_instructions(target: Target) -> tuple[str, ...]:
    if not target.rounds_bfloat:
        return ()
    return ("bfloat16", "float16") if llvm.get_host_cpu_features().get("amx-fp16") else ("bfloat16",)


def target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(f"{target.architecture}-{HOST_SYSTEM}").create_target_machine(
        cpu=target.cpu, features=",".join(f"+{name}" for name in target.features), opt=3, jit=True
    )
