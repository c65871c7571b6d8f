"""Lets XLA's compiled programs run plans.

A program may be cached on disk and loaded by another process, so it cannot hold a kernel's address. It holds an
id instead, which the handler looks up in this process's registry.
"""

import ctypes
import struct
import threading
from functools import cache

from halfmax.backends.cpu.jit.cache import key_of
from halfmax.backends.cpu.jit.loader import keep_forever
from halfmax.backends.cpu.runtime import layout
from halfmax.backends.cpu.runtime.interface import WORKLOAD_AT, Plan
from halfmax.backends.cpu.runtime.thread_pool import POOL, native_address, permanent_memory, word_at

MAX_KERNELS = 1 << 16

_FAILURE = b"halfmax could not run: no memory, an unknown XLA version, or a program traced in another process"
_lock = threading.Lock()
_registered: set[bytes] = set()


def handler_address() -> int:
    """The FFI handler. Its operands are a `portable_plan` and the packed scalars, as uint32, and then the inputs."""
    _registry()
    return native_address("xla_handler")


def portable_plan(plan: Plan) -> bytes:
    """Register the plan's kernel, and return the packed plan with the kernel's id in place of its address."""
    kernel_id, registry = key_of(plan.recipe)[:WORKLOAD_AT], _registry()
    with _lock:
        if kernel_id not in _registered:
            if len(_registered) == MAX_KERNELS:
                raise RuntimeError(f"JAX can use at most {MAX_KERNELS} distinct halfmax kernels in one process")
            entry = registry + layout.REGISTRY_ENTRIES + layout.ENTRY_BYTES * len(_registered)
            word_at(entry).value, word_at(entry + 8).value = struct.unpack_from("2q", kernel_id + plan.packed)
            _registered.add(kernel_id)
            word_at(registry + layout.REGISTRY_COUNT).value = len(_registered)
        word_at(registry + layout.REGISTRY_POOL).value = POOL.address
    if plan.wants_workers:
        POOL.start()
    return kernel_id + plan.packed[WORKLOAD_AT:]


@cache
def _registry() -> int:
    registry = permanent_memory(layout.REGISTRY_ENTRIES + layout.ENTRY_BYTES * MAX_KERNELS)
    message = keep_forever(ctypes.create_string_buffer(_FAILURE))
    word_at(registry + layout.REGISTRY_MESSAGE).value = ctypes.addressof(message)
    word_at(ctypes.CFUNCTYPE(ctypes.c_int64)(native_address("registry_pointer"))()).value = registry
    return registry
