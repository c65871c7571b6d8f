"""Gets a kernel's machine code into this process, compiling it only if the cache lacks it."""

import contextlib
import ctypes
import functools
import logging  # noqa: F401  Imported for its fork hook; see below.
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm

from halfmax.backends.cpu.jit import cache
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.jit.rounding import rounding_to_nearest
from halfmax.backends.cpu.targets import current_target, target_machine

_engines: dict[Recipe, Any] = {}

# A fork waits for any compilation, or the child would inherit Numba's and LLVM's locks and never see them released.
# Hooks run in reverse order, so ours waits before `logging` takes its own lock, which the compiler needs.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@functools.cache
def function_address(recipe: Recipe, name: str) -> int:
    """The address of an entry point of a kernel."""
    with _lock, _deferring_ctrl_c():
        if recipe not in _engines:
            _engines[recipe] = _load(cache.fetch(recipe, lambda: _compile(recipe)))
        return _engines[recipe].get_function_address(name)


def keep_forever(thing: Any) -> Any:
    """Keep an object even through the interpreter's exit, when workers may still be using its memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """Deliver SIGINT afterwards: an interrupted import leaves Numba unusable, and LLVM's callbacks swallow it."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    caught: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)


@rounding_to_nearest()
def _compile(recipe: Recipe) -> bytes:
    from halfmax.backends.cpu.jit.machine_code import object_code

    return object_code(recipe)


def _load(code: bytes) -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(current_target()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return keep_forever(engine)
