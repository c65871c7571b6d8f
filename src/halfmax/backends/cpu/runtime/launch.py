"""Runs a plan from Python. Every call passes through here, so keep these functions cheap."""

import ctypes
from functools import cache
from typing import Any

from halfmax.backends.cpu.jit.loader import keep_forever
from halfmax.backends.cpu.runtime.interface import Plan
from halfmax.backends.cpu.runtime.thread_pool import POOL, native_address
from halfmax.core.formats import Array

_METH_FASTCALL = 0x80


def run_on_arrays(plan: Plan, scalars: bytes, *arrays: Array) -> None:
    """Run on the pool's own workers."""
    if plan.wants_workers and not POOL.is_started:
        POOL.start()
    if _builtin("run_on_arrays")(POOL.address, plan.packed, scalars, *arrays):
        raise MemoryError("no memory for the kernel's scratch")


def run_on_addresses(plan: Plan, scalars: bytes, threads: int, start_team: int, *addresses: int) -> None:
    """Run on the caller's OpenMP team if `start_team` is the address of its GOMP_parallel, or on the pool's if 0."""
    if threads > (POOL.allocated if start_team else POOL.running):
        threads = POOL.grow(threads, start_workers=not start_team)
    if _builtin("run_on_addresses")(POOL.address, plan.packed, scalars, threads, start_team, *addresses):
        raise MemoryError("no memory for the kernel's scratch")


class _PyMethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@cache
def _builtin(name: str) -> Any:
    """Wrap a function of `python_entry` as a CPython built-in. A ctypes call would cost more than a small kernel."""
    method = keep_forever(_PyMethodDef(name.encode(), native_address(name), _METH_FASTCALL, None))
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_function(ctypes.addressof(method), None, None)
