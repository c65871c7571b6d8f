"""Gets a kernel's machine code into this process, compiling it only if the cache lacks it."""

import contextlib
import ctypes
import functools
import logging  # noqa: F401  Its fork hook must be registered before ours, and so run after it: the compiler logs.
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

import llvmlite.binding as llvm

from halfmax.backends.cpu.jit import cache
from halfmax.backends.cpu.job import Variant
from halfmax.backends.cpu.targets import Target, current_target, target_machine

_METH_FASTCALL = 0x80


class Recipe(Protocol):
    """A variant of a kernel from another package. Its `repr` names it in the cache."""

    def program(self) -> tuple[list[Any], Any, Target]:
        """The entries to compile, the constants that they take, and the target."""


Compilable: TypeAlias = Variant | Target | Recipe

_engines: dict[Compilable, Any] = {}

# A fork waits for any compilation, or the child would inherit the compilers' locks with nobody to free them.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@functools.cache
def function_address(what: Compilable, name: str) -> int:
    """The address of an entry point of a variant, or of a target's thread pool."""
    with _lock, _holding_ctrl_c():
        if what not in _engines:
            _engines[what] = _load(cache.fetch(repr(what), lambda: _compile(what)))
        return _engines[what].get_function_address(name)


@functools.cache
def builtin_function(name: str) -> Any:
    """One of the functions in `kernels.entries`, callable from Python."""
    method = _Method(name.encode(), function_address(current_target(), name), _METH_FASTCALL, None)
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_function(ctypes.addressof(keep_forever(method)), None, None)


def keep_forever(thing: Any) -> Any:
    """Keep an object even through the interpreter's exit, when workers may still be using its memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class _Method(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@contextlib.contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """Numba cannot be imported again once its import is interrupted, and its callbacks swallow interrupts."""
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


def _compile(what: Compilable) -> bytes:
    from halfmax.backends.cpu.jit.machine_code import object_code

    if not isinstance(what, Variant | Target):
        return object_code(*what.program())
    from halfmax.backends.cpu.loops.config import program

    return object_code(*program(what))


def _load(code: bytes) -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(current_target()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return keep_forever(engine)
