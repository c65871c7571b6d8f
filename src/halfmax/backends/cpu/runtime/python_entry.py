"""The pool as Python calls it: built-in functions, since a ctypes call would cost more than a small job.

Each takes the pool's address, a job's bytes and the operands by slot, and returns True if memory ran out.
"""

from typing import Any

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.job import KERNEL, POOL_THREADS
from halfmax.backends.cpu.runtime.thread_pool_kernel import run
from halfmax.backends.cpu.simd.system import c_function, read_word, stack_room, write_word

ARRAY_DATA_AT = object.__basicsize__
"""An ndarray's data pointer follows its object header, as NumPy's C ABI lays down."""

address_of_int, address_of_bytes = c_function("PyLong_AsVoidPtr"), c_function("PyBytes_AsString")
release_gil, take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
new_bool = c_function("PyBool_FromLong")


@kernel
def run_on_arrays(target: Any, _self: int, arguments: int, count: int) -> int:
    """The operands are ndarrays."""
    pool, operands = _integer(arguments, 0), stack_room()
    for slot in range(count - 2):
        write_word(operands + 8 * slot, read_word(read_word(arguments + 8 * (2 + slot)) + ARRAY_DATA_AT))
    return _run_without_gil(target, pool, arguments, operands, read_word(pool + POOL_THREADS), 0)


@kernel
def run_on_addresses(target: Any, _self: int, arguments: int, count: int) -> int:
    """The operands are addresses, and the last two arguments of `run` come before them."""
    pool, operands = _integer(arguments, 0), stack_room()
    for slot in range(count - 4):
        write_word(operands + 8 * slot, _integer(arguments, 4 + slot))
    return _run_without_gil(target, pool, arguments, operands, _integer(arguments, 2), _integer(arguments, 3))


@kernel
def _integer(arguments: int, index: int) -> int:
    return address_of_int(read_word(arguments + 8 * index))


@kernel
def _run_without_gil(target: Any, pool: int, arguments: int, operands: int, threads: int, start_team: int) -> int:
    header = address_of_bytes(read_word(arguments + 8))
    write_word(operands + 8 * KERNEL, read_word(header))
    thread_state = release_gil()
    status = run(target, pool, header, operands, threads, start_team)
    take_gil(thread_state)
    return new_bool(status)
