"""The pool as Python calls it: built-in functions, since a ctypes call would cost more than a small job.

Each takes the pool's address, a job's bytes and the four operands, and returns True if memory ran out.
"""

from typing import Any

from halfmax.cpu.compiler.functions import kernel
from halfmax.cpu.kernels.teamwork import run
from halfmax.cpu.vectors.system import c_function, read_word

ARRAY_DATA_AT = object.__basicsize__
"""An ndarray's data pointer follows its object header, as NumPy's C ABI lays down."""

address_of_int, address_of_bytes = c_function("PyLong_AsVoidPtr"), c_function("PyBytes_AsString")
release_gil, take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
new_bool = c_function("PyBool_FromLong")


@kernel
def run_on_arrays(target: Any, _self: int, arguments: int, _count: int) -> int:
    first, second = _array_data(arguments, 2), _array_data(arguments, 3)
    return _run_without_gil(target, arguments, first, second, _array_data(arguments, 4), _array_data(arguments, 5))


@kernel
def _array_data(arguments: int, index: int) -> int:
    return read_word(read_word(arguments + 8 * index) + ARRAY_DATA_AT)


@kernel
def _run_without_gil(target: Any, arguments: int, first: int, second: int, mask: int, out: int) -> int:
    pool, header = address_of_int(read_word(arguments)), address_of_bytes(read_word(arguments + 8))
    thread_state = release_gil()
    status = run(target, pool, header, first, second, mask, out)
    take_gil(thread_state)
    return new_bool(status)
