"""Lets XLA's compiled programs find the kernels."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache

from halfmax.backends.cpu import job
from halfmax.backends.cpu.jit.cache import key_of
from halfmax.backends.cpu.jit.loader import function_address, keep_forever
from halfmax.backends.cpu.plan import Plan
from halfmax.backends.cpu.runtime.thread_pool import POOL, permanent_memory, word_at
from halfmax.backends.cpu.targets import current_target

MAX_KERNELS = 1 << 16

_FAILURE = b"halfmax could not run: no memory, an unknown XLA version, or a program traced in another process"
_lock = threading.Lock()
_listed: set[bytes] = set()


def handler_address() -> int:
    _directory()
    return function_address(current_target(), "xla_handler")


def portable_job(plan: Plan, slots: Sequence[int]) -> bytes:
    """The plan's job with its kernel named, not addressed. From now on this process can run it.

    `slots` are those of the inputs and then the results. They go in front, four bits each.
    """
    name, directory = key_of(repr(plan.variant))[:8], _directory()
    with _lock:
        if name not in _listed:
            if len(_listed) == MAX_KERNELS:
                raise RuntimeError(f"JAX can use at most {MAX_KERNELS} distinct halfmax kernels in one process")
            entry = directory + job.DIRECTORY_ENTRIES + 16 * len(_listed)
            word_at(entry).value, word_at(entry + 8).value = struct.unpack("2q", name + plan.job[:8])
            _listed.add(name)
            word_at(directory + job.DIRECTORY_COUNT).value = len(_listed)
        word_at(directory + job.DIRECTORY_POOL).value = POOL.address
    if plan.wants_workers:
        POOL.staff()
    return struct.pack("Q", sum(slot << 4 * place for place, slot in enumerate(slots))) + name + plan.job[8:]


@cache
def _directory() -> int:
    directory = permanent_memory(job.DIRECTORY_ENTRIES + 16 * MAX_KERNELS)
    message = keep_forever(ctypes.create_string_buffer(_FAILURE))
    word_at(directory + job.DIRECTORY_MESSAGE).value = ctypes.addressof(message)
    word_at(ctypes.CFUNCTYPE(ctypes.c_int64)(function_address(current_target(), "directory_word"))()).value = directory
    return directory
