"""The native side of `launch`: functions with CPython's METH_FASTCALL signature.

Their Python arguments begin with the pool's address, the packed plan and the packed scalars. They return True if
memory ran out.
"""

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.runtime.layout import POOL_THREADS
from halfmax.backends.cpu.runtime.thread_pool_kernel import Launch, new_operands, run, set_operand
from halfmax.backends.cpu.simd.system import c_function, read_word
from halfmax.backends.cpu.targets import Target

ARRAY_DATA_AT = object.__basicsize__
"""In NumPy's C ABI, an ndarray's data pointer comes right after the object header."""

address_of_int, address_of_bytes = c_function("PyLong_AsVoidPtr"), c_function("PyBytes_AsString")
release_gil, take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
new_bool = c_function("PyBool_FromLong")


@kernel
def run_on_arrays(target: Target, _self: int, arguments: int, count: int) -> int:
    """The remaining arguments are ndarrays."""
    pool, plan, operands = _integer(arguments, 0), _bytes(arguments, 1), new_operands()
    for index in range(count - 3):
        set_operand(plan, operands, index, read_word(read_word(arguments + 8 * (3 + index)) + ARRAY_DATA_AT))
    launch = Launch(read_word(plan), plan, _bytes(arguments, 2), operands, read_word(pool + POOL_THREADS), 0)
    return _run_without_gil(target, pool, launch, count - 3)


@kernel
def run_on_addresses(target: Target, _self: int, arguments: int, count: int) -> int:
    """The remaining arguments are integers: `threads`, `start_team` and the operands' addresses."""
    pool, plan, operands = _integer(arguments, 0), _bytes(arguments, 1), new_operands()
    for index in range(count - 5):
        set_operand(plan, operands, index, _integer(arguments, 5 + index))
    threads, start_team = _integer(arguments, 3), _integer(arguments, 4)
    launch = Launch(read_word(plan), plan, _bytes(arguments, 2), operands, threads, start_team)
    return _run_without_gil(target, pool, launch, count - 5)


@kernel
def _integer(arguments: int, index: int) -> int:
    return address_of_int(read_word(arguments + 8 * index))


@kernel
def _bytes(arguments: int, index: int) -> int:
    return address_of_bytes(read_word(arguments + 8 * index))


@kernel
def _run_without_gil(target: Target, pool: int, launch: Launch, operand_count: int) -> int:
    thread_state = release_gil()
    status = run(target, pool, launch, operand_count)
    take_gil(thread_state)
    return new_bool(status)
