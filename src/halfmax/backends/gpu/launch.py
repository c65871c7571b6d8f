"""The back end's entry points. Kernels are compiled once for each variant and device, and nothing waits for the GPU."""

import logging
import os
import shutil
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from halfmax.backends.gpu.args import Args, encoded
from halfmax.backends.gpu.config import Config
from halfmax.backends.gpu.plan import Layout, make_plan
from halfmax.core.declaration import Request
from halfmax.core.scalars import Scalars

_ANY_INTEGER = 2**62 + 1
"""Triton specialises a kernel on integers that are 1, multiples of 16 or 32-bit. This one is none of those."""

_REGISTERS_PER_THREAD, _REGISTERS_PER_PROGRAM = 255, 65536

_compiled: dict[tuple[int, Config, int], Any] = {}


@cache
def is_usable() -> bool:
    """Whether Triton can launch kernels. It builds its launcher with a C compiler and the Python headers."""
    try:
        if not (os.getenv("CC") or shutil.which("gcc") or shutil.which("clang")):
            raise RuntimeError("no C compiler was found; install one, or set CC")
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Each Triton version and compiler fails in its own way.
        logging.getLogger("halfmax").warning("halfmax will be slow on GPU tensors, as Triton cannot launch: %s", error)
        return False
    return True


def run(request: Request, scalars: Scalars, tensors: dict[str, Tensor]) -> None:
    """Queue an op on the current stream of the tensors' device.

    `tensors` has the given inputs in declared order, and then the results. They have one rank and are not empty.
    """
    first, layouts = next(iter(tensors.values())), []
    for name, each in tensors.items():
        if each.get_device() != first.get_device():
            raise ValueError(f"the tensors of one call are on {first.device} and {each.device}; they must agree")
        dtype = str(each.dtype).removeprefix("torch.")
        layouts.append(Layout(name, dtype, each.itemsize, each.shape, each.stride(), each.data_ptr() % 16 == 0))
    config, launches, strides, sizes, scratch_size = make_plan(request, tuple(layouts))
    pointers = tuple([tensors[each.name] for each in config.operands])
    args = Args(pointers, strides, sizes, *encoded(scalars, config.format, config.is_precise, "bias" in tensors))
    with torch.cuda.device(first.get_device()):
        scratch = first.new_empty(scratch_size, dtype=getattr(torch, config.format.name)) if scratch_size else None
        for kernel, programs in launches:
            key = id(kernel), config, first.get_device()
            if key not in _compiled:
                _compiled[key] = _compile(kernel, config, args, scratch)
            _compiled[key][programs, 1, 1](config, args, scratch)


def _compile(kernel: Any, config: Config, args: Args, scratch: Tensor | None) -> Any:
    target = triton.runtime.driver.active.get_current_target()
    # Without fusion, every variant rounds where the source says, so they all give the same bits.
    options = {"num_warps": config.threads // target.warp_size, "enable_fp_fusion": False}
    if target.backend == "cuda":  # Unless it is told what it may use, ptxas spills to save a few registers.
        options["maxnreg"] = min(_REGISTERS_PER_THREAD, _REGISTERS_PER_PROGRAM // config.threads)
    compiled = kernel.warmup(config, _placeholder(args), _placeholder(scratch), grid=(1,), **options)
    return compiled or kernel  # Triton's interpreter compiles nothing.


def _placeholder(argument: Any) -> Any:
    """An argument of the same type, with nothing for Triton to specialise on but an array's alignment."""
    if isinstance(argument, tuple):
        members = map(_placeholder, argument)
        return type(argument)(*members) if hasattr(argument, "_fields") else tuple(members)
    return _ANY_INTEGER if isinstance(argument, int) else None if argument is None else _AnyArray(argument)


class _AnyArray:
    def __init__(self, like: Tensor) -> None:
        self.dtype, self.data_ptr = like.dtype, like.data_ptr

    def ptr_range(self) -> int:
        """Claims to be huge. On AMD GPUs, Triton would otherwise use 32-bit offsets for an array of under 2 GB."""
        return _ANY_INTEGER
