"""The runtime's native functions, which are compiled together as one object file."""

from halfmax.backends.cpu.jit.functions import Kernel
from halfmax.backends.cpu.runtime.python_entry import run_on_addresses, run_on_arrays
from halfmax.backends.cpu.runtime.thread_pool_kernel import team_member, worker_loop
from halfmax.backends.cpu.runtime.xla_entry import registry_pointer, xla_handler
from halfmax.backends.cpu.targets import Target


def build(variant: None, target: Target) -> tuple[list[Kernel], Target]:
    return [run_on_arrays, run_on_addresses, worker_loop, team_member, xla_handler, registry_pointer], target
