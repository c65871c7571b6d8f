"""The contract between the runtime and a kernel. Any kernel that keeps it runs on NumPy, PyTorch and XLA.

A kernel divides its work into independent *units*, such as groups of rows. The thread pool hands out ranges of
them as *tasks*, by calling the kernel's entry point `work(config, task_address)`. A kernel may also divide each
unit into *parts*, so that threads can share a unit when there are too few to go round.
"""

import struct
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.loader import function_address
from halfmax.backends.cpu.jit.recipe import Recipe

MAX_OPERANDS = 32
SCRATCH_BYTES = 1 << 24
"""Each thread's working memory. It is aligned to a cache line, and holds whatever the last task left there."""
MIN_HUGE_PAGE_BYTES = 1 << 22

SUMMARIZE, CONCLUDE, FINISH = 1, 2, 4
"""The stages of a unit, as bits: reduce each part, merge the parts' summaries, and write each part's results."""
ALL_STAGES = SUMMARIZE | CONCLUDE | FINISH


class Workload(NamedTuple):
    """What the thread pool needs to know about a call."""

    units: int
    units_per_task: int
    useful_threads: int
    """More threads than this would cost more to wake than they save."""
    max_units_per_task: int = 0
    """Tasks grow towards this size, as long as every thread still gets several."""
    parts: int = 1
    parts_per_task: int = 1
    idle_stages: int = 0
    """Stages in which the kernel does nothing, so that no thread is woken for them."""
    flushes_subnormals: bool = True
    """Whether subnormal results may become zero, which is much faster on many x86 cores."""
    new_bytes: int = 0
    """The size of the last operand if it is newly allocated, and so may be put on huge pages."""


class Task(NamedTuple):
    """What a kernel's entry point is asked to do. The first five fields are addresses."""

    args: int
    """The kernel's own bytes, as given to `build_plan`."""
    scalars: int
    """The bytes given at launch, which may change without a new plan."""
    operands: int
    """An array of the operands' addresses, by slot."""
    scratch: int
    shared: int
    """Scratch that all threads on this unit see. It is `scratch` unless threads share the unit."""
    first_unit: int
    end_unit: int
    stages: int
    first_part: int
    end_part: int


class Plan(NamedTuple):
    """A call that is ready to launch on any operands with the layouts that it was made for."""

    packed: bytes
    """The kernel's address, the `Workload`, one byte for each operand's slot, and the kernel's args."""
    wants_workers: bool
    recipe: Recipe


def record_struct(record: Any) -> struct.Struct:
    """The memory layout of a NamedTuple class, as `simd.records` reads it: an int64 or a float64 for each field."""
    return struct.Struct("".join("d" if kind is float else "q" for kind in record.__annotations__.values()))


_WORKLOAD = record_struct(Workload)
WORKLOAD_AT = 8
SLOTS_AT = WORKLOAD_AT + _WORKLOAD.size
ARGS_AT = SLOTS_AT + MAX_OPERANDS


def build_plan(recipe: Recipe, workload: Workload, args: bytes, slots: Iterable[int]) -> Plan:
    """Load or compile the kernel. At launch, operand i goes to `slots[i]`; other slots are left uninitialised."""
    if workload.new_bytes < MIN_HUGE_PAGE_BYTES or sys.platform != "linux":
        workload = workload._replace(new_bytes=0)
    header = struct.pack("q", function_address(recipe, "work")) + _WORKLOAD.pack(*workload) + bytes(slots)
    return Plan(header.ljust(ARGS_AT, b"\0") + args, workload.useful_threads > 1, recipe)
