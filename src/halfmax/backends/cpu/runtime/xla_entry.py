"""The handler that XLA calls through its typed foreign function interface, with no Python involved.

Its first argument is a portable job, which says the slots of the other arguments and of the results. The offsets
are those of jaxlib's xla/ffi/api/c_api.h.
"""

from typing import Any

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.job import (
    DIRECTORY_COUNT,
    DIRECTORY_ENTRIES,
    DIRECTORY_MESSAGE,
    DIRECTORY_POOL,
    KERNEL,
    POOL_THREADS,
)
from halfmax.backends.cpu.runtime.thread_pool_kernel import run
from halfmax.backends.cpu.simd.system import call_address, on_stack, own_word, read_word, stack_room, write_word

FRAME_EXTENSION, FRAME_API, FRAME_ARGUMENTS, FRAME_RESULTS, FRAME_BYTES = 8, 16, 72, 112, 120
FRAME_ARGUMENT_COUNT, FRAME_RESULT_COUNT = 56, 96
EXTENSION_TYPE, EXTENSION_METADATA, IS_METADATA = 8, 24, 1
METADATA_VERSION_SIZE, METADATA_VERSION, METADATA_BYTES = 8, 24, 32
VERSION, VERSION_BYTES = 3 << 32, 24  # Major 0, minor 3.
BUFFER_DATA, BUFFER_BYTES = 24, 32
API_CREATE_ERROR, ERROR_BYTES, FAILED_PRECONDITION = 48, 28, 9


@kernel
def directory_word(target: Any) -> int:
    """The address of the word where Python leaves the address of the directory of kernels."""
    return own_word()


@kernel
def xla_handler(target: Any, frame: int) -> int:
    extension = read_word(frame + FRAME_EXTENSION)
    if extension and read_word(extension + EXTENSION_TYPE) & 0xFFFFFFFF == IS_METADATA:
        metadata = read_word(extension + EXTENSION_METADATA)
        if read_word(metadata) < METADATA_BYTES:
            return _error(target, frame)
        write_word(metadata + METADATA_VERSION_SIZE, VERSION_BYTES)
        write_word(metadata + METADATA_VERSION, VERSION)
        return 0
    if read_word(frame) < FRAME_BYTES or read_word(read_word(read_word(frame + FRAME_RESULTS))) < BUFFER_BYTES:
        return _error(target, frame)
    arguments, directory = read_word(frame + FRAME_ARGUMENTS), read_word(directory_word(target))
    slots, header = read_word(_data(arguments, 0)), _data(arguments, 0) + 8
    code, pool, operands = _look_up(directory, read_word(header)), read_word(directory + DIRECTORY_POOL), stack_room()
    write_word(operands + 8 * KERNEL, code)
    inputs = read_word(frame + FRAME_ARGUMENT_COUNT) - 1
    for each in range(inputs + read_word(frame + FRAME_RESULT_COUNT)):
        data = _data(arguments, 1 + each) if each < inputs else _data(read_word(frame + FRAME_RESULTS), each - inputs)
        write_word(operands + 8 * (slots >> 4 * each & 15), data)
    if code == 0 or run(target, pool, header, operands, read_word(pool + POOL_THREADS), 0):
        return _error(target, frame)
    return 0


@kernel
def _look_up(directory: int, name: int) -> int:
    """Compiled programs name their kernels and hold no addresses, so that they can be cached on disk."""
    for index in range(read_word(directory + DIRECTORY_COUNT)):
        entry = directory + DIRECTORY_ENTRIES + 16 * index
        if read_word(entry) == name:
            return read_word(entry + 8)
    return 0


@kernel
def _data(buffers: int, index: int) -> int:
    return read_word(read_word(buffers + 8 * index) + BUFFER_DATA)


@kernel
def _error(target: Any, frame: int) -> int:
    message = read_word(read_word(directory_word(target)) + DIRECTORY_MESSAGE)
    create = read_word(read_word(frame + FRAME_API) + API_CREATE_ERROR)
    return call_address(create, on_stack(ERROR_BYTES, 0, message, FAILED_PRECONDITION))
