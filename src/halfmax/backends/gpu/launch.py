"""Compiles a plan's kernels, once for each variant and device, and launches them on the current stream."""

from typing import Any

import triton

from halfmax.backends.gpu.loops.job import Job
from halfmax.backends.gpu.plan import Plan
from halfmax.backends.gpu.spec import Spec

_ANY_INTEGER = 2**62 + 1
"""Triton compiles again for an integer that is 1, a multiple of 16 or of another width. This one promises nothing."""

_REGISTERS_PER_THREAD, _REGISTERS_PER_PROGRAM = 255, 65536

_compiled: dict[tuple[Any, ...], Any] = {}


def run(plan: Plan, arrays: tuple[Any, ...], scratch: Any) -> None:
    """The arrays are those that the plan describes, and the current device is theirs. `scratch` may be None."""
    job, device = Job(arrays, *plan.job[1:]), triton.runtime.driver.active.get_current_device()
    for kernel, programs in plan.launches:
        key = id(kernel), plan.spec, device
        if key not in _compiled:
            _compiled[key] = _compile(kernel, plan.spec, job, scratch)
        _compiled[key][programs, 1, 1](plan.spec, job, scratch)


def _compile(kernel: Any, spec: Spec, job: Job, scratch: Any) -> Any:
    target = triton.runtime.driver.active.get_current_target()
    # Without fusion, every variant rounds where the source says, so they all give the same bits.
    options = {"num_warps": spec.threads // target.warp_size, "enable_fp_fusion": False}
    if target.backend == "cuda":  # Unless it is told what it may use, ptxas spills to save a few registers.
        options["maxnreg"] = min(_REGISTERS_PER_THREAD, _REGISTERS_PER_PROGRAM // spec.threads)
    compiled = kernel.warmup(spec, _stand_in(job), _stand_in(scratch), grid=(1,), **options)
    return compiled or kernel  # The interpreter compiles nothing.


def _stand_in(argument: Any) -> Any:
    """An argument of the same type, with nothing to specialise on but an array's alignment."""
    if isinstance(argument, tuple):
        members = map(_stand_in, argument)
        return type(argument)(*members) if hasattr(argument, "_fields") else tuple(members)
    return _ANY_INTEGER if isinstance(argument, int) else None if argument is None else _AnyArray(argument)


class _AnyArray:
    def __init__(self, like: Any) -> None:
        self.dtype, self._address = like.dtype, like.data_ptr()

    def data_ptr(self) -> int:
        return self._address

    def ptr_range(self) -> int:
        """On AMD cards, Triton would use 32-bit offsets for an array of under 2 GB."""
        return _ANY_INTEGER
