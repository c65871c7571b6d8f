"""The handler that XLA calls through its typed foreign function interface (FFI), with no Python involved."""

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.runtime import layout
from halfmax.backends.cpu.runtime.thread_pool_kernel import Launch, new_operands, run, set_operand
from halfmax.backends.cpu.simd.system import call_address, global_word, on_stack, read_word, write_word
from halfmax.backends.cpu.targets import Target

# Offsets, sizes and codes from jaxlib's xla/ffi/api/c_api.h. Each struct there begins with its own size.
FRAME_EXTENSION, FRAME_API, FRAME_ARGUMENTS, FRAME_RESULTS, FRAME_BYTES = 8, 16, 72, 112, 120
FRAME_ARGUMENT_COUNT, FRAME_RESULT_COUNT = 56, 96
EXTENSION_TYPE, EXTENSION_METADATA, IS_METADATA = 8, 24, 1
METADATA_VERSION_SIZE, METADATA_VERSION, METADATA_BYTES = 8, 24, 32
VERSION, VERSION_BYTES = 3 << 32, 24  # Major 0, minor 3.
BUFFER_DATA, BUFFER_BYTES = 24, 32
API_CREATE_ERROR, ERROR_BYTES, FAILED_PRECONDITION = 48, 28, 9


@kernel
def registry_pointer(target: Target) -> int:
    """The address of the global variable in which Python stores the registry's address."""
    return global_word()


@kernel
def xla_handler(target: Target, frame: int) -> int:
    """Returns 0, or an XLA_FFI_Error."""
    extension = read_word(frame + FRAME_EXTENSION)
    if extension and read_word(extension + EXTENSION_TYPE) & 0xFFFFFFFF == IS_METADATA:
        # At registration, XLA only asks which version of the interface the handler speaks.
        metadata = read_word(extension + EXTENSION_METADATA)
        if read_word(metadata) < METADATA_BYTES:
            return _error(target, frame)
        write_word(metadata + METADATA_VERSION_SIZE, VERSION_BYTES)
        write_word(metadata + METADATA_VERSION, VERSION)
        return 0
    if read_word(frame) < FRAME_BYTES or read_word(read_word(read_word(frame + FRAME_RESULTS))) < BUFFER_BYTES:
        return _error(target, frame)
    arguments, results = read_word(frame + FRAME_ARGUMENTS), read_word(frame + FRAME_RESULTS)
    plan, operands, inputs = _data(arguments, 0), new_operands(), read_word(frame + FRAME_ARGUMENT_COUNT) - 2
    count = inputs + read_word(frame + FRAME_RESULT_COUNT)
    for index in range(count):
        address = _data(arguments, 2 + index) if index < inputs else _data(results, index - inputs)
        set_operand(plan, operands, index, address)
    registry = read_word(registry_pointer(target))
    code, pool = _look_up(registry, read_word(plan)), read_word(registry + layout.REGISTRY_POOL)
    if code == 0:
        return _error(target, frame)
    launch = Launch(code, plan, _data(arguments, 1), operands, read_word(pool + layout.POOL_THREADS), 0)
    return _error(target, frame) if run(target, pool, launch, count) else 0


@kernel
def _look_up(registry: int, kernel_id: int) -> int:
    for index in range(read_word(registry + layout.REGISTRY_COUNT)):
        entry = registry + layout.REGISTRY_ENTRIES + layout.ENTRY_BYTES * index
        if read_word(entry) == kernel_id:
            return read_word(entry + 8)
    return 0


@kernel
def _data(buffers: int, index: int) -> int:
    return read_word(read_word(buffers + 8 * index) + BUFFER_DATA)


@kernel
def _error(target: Target, frame: int) -> int:
    message = read_word(read_word(registry_pointer(target)) + layout.REGISTRY_MESSAGE)
    create = read_word(read_word(frame + FRAME_API) + API_CREATE_ERROR)
    return call_address(create, on_stack((ERROR_BYTES, 0, message, FAILED_PRECONDITION)))
