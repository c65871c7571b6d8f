"""Compiles Triton kernels for GPUs that are not there, and reads their assembly.

    with compiling_for("sm_90") as kernels:
        kernel[grid](torch.empty(2**33, device="meta"))
    assert kernels[0].spilled_bytes == 0

Nothing runs in that block. Each launch is specialised on its arguments exactly as it would be on the GPU.
"""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

_plain_run = JITFunction.run
_AMD_BITS = {"dwordx4": 128, "dwordx3": 96, "dwordx2": 64, "dword": 32, "short": 16, "byte": 8}


class Assembly:
    """One compiled kernel. `text` is its PTX or AMDGCN."""

    def __init__(self, compiled):
        self.compiled, self.name = compiled, compiled.name
        self.is_amd = "amdgcn" in compiled.asm
        self.text = compiled.asm["amdgcn" if self.is_amd else "ptx"]

    def __getitem__(self, grid):
        """Launching it does nothing."""
        return lambda *arguments: None

    @property
    def instructions(self):
        """The names of the instructions, in order, such as "add.rn.f32" or "v_add_f32_e32"."""
        return re.findall(r"^[\s{]*(?:@!?%\w+\s+)?([a-z][\w:]*[._][\w.:]*\w)[\s;]", self.text, re.MULTILINE)

    @property
    def load_bits(self):
        """The width of each load from global memory."""
        return self._access_bits(r"(global|buffer|flat)_load_" if self.is_amd else r"ld\.global")

    @property
    def store_bits(self):
        return self._access_bits(r"(global|buffer|flat)_store_" if self.is_amd else r"st\.global")

    @property
    def registers(self):
        return self._usage(r"\.vgpr_count:\s*(\d+)" if self.is_amd else r"REG:(\d+)")

    @property
    def spilled_bytes(self):
        return self._usage(r"\.private_segment_fixed_size:\s*(\d+)" if self.is_amd else r"STACK:(\d+)")

    def _access_bits(self, pattern):
        names = [name for name in self.instructions if re.match(pattern, name)]
        if self.is_amd:
            return [next(bits for word, bits in _AMD_BITS.items() if word in name) for name in names]
        sizes = [re.search(r"(?:\.v(\d))?\.[a-z](\d+)$", name).groups("1") for name in names]
        return [int(count) * int(bits) for count, bits in sizes]

    def _usage(self, pattern):
        if self.is_amd:
            return int(re.search(pattern, self.text)[1])
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(self.compiled.asm["cubin"])
            binary.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
            return int(re.search(pattern, subprocess.check_output(command, text=True))[1])


@contextlib.contextmanager
def compiling_for(target):
    """Gives a list, to which every launch adds its `Assembly`."""
    kernels = []

    def compile_only(kernel, *arguments, warmup, **options):
        kernels.append(Assembly(_plain_run(kernel, *arguments, warmup=True, **options)))
        return kernels[-1]

    with (
        mock.patch.object(triton.runtime.driver, "_active", absent_driver(target, TARGETS[target])),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels


def absent_driver(device, target):
    """Triton keeps compiled kernels by device, so each target must pass for a device of its own."""
    return SimpleNamespace(
        get_current_device=lambda: device, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
