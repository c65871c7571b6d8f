"""XLA's handler reads C structs at fixed offsets. A C compiler checks them against jaxlib's own header."""

import shutil
import subprocess

import jax
import pytest

from halfmax.backends.cpu.runtime import xla_entry


def end_of(struct, field):
    return f"offsetof({struct}, {field}) + sizeof((({struct} *)0)->{field})"


EXPRESSIONS = {
    "FRAME_EXTENSION": "offsetof(XLA_FFI_CallFrame, extension_start)",
    "FRAME_API": "offsetof(XLA_FFI_CallFrame, api)",
    "FRAME_ARGUMENTS": "offsetof(XLA_FFI_CallFrame, args.args)",
    "FRAME_ARGUMENT_COUNT": "offsetof(XLA_FFI_CallFrame, args.size)",
    "FRAME_RESULTS": "offsetof(XLA_FFI_CallFrame, rets.rets)",
    "FRAME_RESULT_COUNT": "offsetof(XLA_FFI_CallFrame, rets.size)",
    "FRAME_BYTES": end_of("XLA_FFI_CallFrame", "rets"),
    "EXTENSION_TYPE": "offsetof(XLA_FFI_Extension_Base, type)",
    "EXTENSION_METADATA": "offsetof(XLA_FFI_Metadata_Extension, metadata)",
    "IS_METADATA": "XLA_FFI_Extension_Metadata",
    "METADATA_VERSION_SIZE": "offsetof(XLA_FFI_Metadata, api_version.struct_size)",
    "METADATA_VERSION": "offsetof(XLA_FFI_Metadata, api_version.major_version)",
    "METADATA_BYTES": end_of("XLA_FFI_Metadata", "api_version"),
    "VERSION_BYTES": end_of("XLA_FFI_Api_Version", "minor_version"),
    "BUFFER_DATA": "offsetof(XLA_FFI_Buffer, data)",
    "BUFFER_BYTES": end_of("XLA_FFI_Buffer", "data"),
    "API_CREATE_ERROR": "offsetof(XLA_FFI_Api, XLA_FFI_Error_Create)",
    "ERROR_BYTES": end_of("XLA_FFI_Error_Create_Args", "errc"),
    "FAILED_PRECONDITION": "XLA_FFI_Error_Code_FAILED_PRECONDITION",
}


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_every_offset_is_that_of_the_header():
    constants = {name: value for name, value in vars(xla_entry).items() if isinstance(value, int)}
    minor, major = divmod(constants.pop("VERSION"), 1 << 32)
    assert constants.keys() == EXPRESSIONS.keys()
    facts = [f"{EXPRESSIONS[name]} == {value}" for name, value in constants.items()]
    facts.append(f"XLA_FFI_API_MAJOR == {major} && XLA_FFI_API_MINOR >= {minor}")
    facts.append(
        "offsetof(XLA_FFI_Error_Create_Args, message) == 16 && offsetof(XLA_FFI_Error_Create_Args, errc) == 24"
    )
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(f'static_assert({each}, "{each}");\n' for each in facts)
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-x", "c++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
