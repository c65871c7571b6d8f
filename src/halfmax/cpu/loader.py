"""Gets a kernel's machine code into this process, compiling it only if the cache lacks it."""

import ctypes
import os
import threading
from typing import Any

import llvmlite.binding as llvm

from halfmax.cpu import cache
from halfmax.cpu.job import Variant
from halfmax.cpu.targets import Target, current_target, target_machine

_engines: dict[Variant | Target, Any] = {}

# A fork waits for any compilation, or the child would inherit the compilers' locks with nobody to free them.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def function_address(what: Variant | Target, name: str) -> int:
    """The address of an entry point of a variant, or of a target's thread pool."""
    with _lock:
        if what not in _engines:
            _engines[what] = _load(cache.fetch(repr(what), lambda: _compile(what)))
        return _engines[what].get_function_address(name)


def _compile(what: Variant | Target) -> bytes:
    from halfmax.cpu.compiler.machine_code import object_code
    from halfmax.cpu.kernels.spec import program

    return object_code(*program(what))


def _load(code: bytes) -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(current_target()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    # Never freed, not even at exit, when workers may still be running its code.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
