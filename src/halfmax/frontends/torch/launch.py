"""Running a kernel on CPU tensors, on PyTorch's own threads."""

import ctypes
import os
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfmax.backends.cpu import calls
from halfmax.backends.cpu.runtime.interface import Plan
from halfmax.backends.cpu.runtime.launch import run_on_addresses
from halfmax.core.formats import KERNEL_FORMATS
from halfmax.core.old_ops import result_of_nothing

DTYPES = {getattr(torch, each.name): each.dtype for each in KERNEL_FORMATS}

# After a PyTorch op, its OpenMP workers spin for a while, and ours would have to fight them for the cores.
_start_team = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value or 0


def _leave_the_team() -> None:
    global _start_team
    _start_team = 0  # In a forked child, OpenMP would wait for ever for the parent's workers.


os.register_at_fork(after_in_child=_leave_the_team)


def launch(
    op: str,
    first: Tensor,
    second: Tensor | None,
    mask: Tensor | None,
    axis: Any,
    dtype: Any,
    out: Tensor | None,
    temperature: float,
    alpha: float,
    beta: float,
    keepdims: bool,
) -> Tensor:
    """The tensors must own plain memory, and any that overlaps `out` must coincide with it."""
    plan, shape, strides, dtype = _prepare(
        op,
        (first.shape, first.stride(), first.dtype),
        None if second is None else (second.shape, second.stride(), second.dtype),
        None if mask is None else (mask.shape, mask.stride(), mask.dtype),
        None if out is None else (out.shape, out.stride(), out.dtype),
        axis,
        dtype,
        temperature,
        alpha,
        beta,
        keepdims,
    )
    if out is None:
        out = torch.empty_like(first) if shape is None else first.new_empty_strided(shape, strides, dtype=dtype)
    if plan is None:
        return out.fill_(result_of_nothing(op))
    second_address, mask_address = 0 if second is None else second.data_ptr(), 0 if mask is None else mask.data_ptr()
    run(plan, b"", first.data_ptr(), second_address, mask_address, out.data_ptr())
    return out


def run(plan: Plan, scalars: bytes, *addresses: int) -> None:
    threads = torch.get_num_threads() if plan.wants_workers else 1
    run_on_addresses(plan, scalars, threads, _start_team, *addresses)


@lru_cache(maxsize=4096)
def _prepare(op: str, first: Any, second: Any, mask: Any, out: Any, axis: Any, dtype: Any, *options: Any) -> Any:
    """`calls.prepare` in PyTorch's terms. The shape is None where `empty_like`, which is quicker, will do."""
    layouts: Any = [each and layout_of(*each) for each in (first, second, mask, out)]
    call = calls.prepare(op, *layouts, axis, dtype and DTYPES[dtype], *options)
    in_bytes = call.strides or calls.c_strides(call.shape, call.dtype.itemsize)
    result = call.shape, tuple([each // call.dtype.itemsize for each in in_bytes]), getattr(torch, call.dtype.name)
    return (call.plan, None, None, None) if result == first else (call.plan, *result)


def layout_of(shape: Any, strides: tuple[int, ...], dtype: Any) -> calls.Layout:
    in_bytes = tuple([each * dtype.itemsize for each in strides])
    return tuple(shape), in_bytes, np.dtype(str(dtype).removeprefix("torch."))
