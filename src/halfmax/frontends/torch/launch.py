"""Running an op's kernel on plain tensors, on the CPU or a GPU. Nothing here has a derivative."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfmax.backends.cpu.plan import pack_scalars
from halfmax.backends.cpu.runtime.interface import Plan
from halfmax.backends.cpu.runtime.launch import run_on_addresses
from halfmax.core import arguments, formulas, loss_arguments, shapes
from halfmax.core.declaration import Request
from halfmax.core.scalars import Scalars
from halfmax.frontends.layouts import as_returned, plan_for_cpu, result_layouts
from halfmax.frontends.torch import private
from halfmax.frontends.torch.matrices import MATRICES, matmul


def _take_along_axis(values: Tensor, index: Tensor, axis: int) -> Tensor:
    """`torch.take_along_dim` would turn an exported program's dynamic sizes into constants."""
    sizes = list(shapes.broadcast(values.shape, index.shape))
    sizes[axis] = -1
    return values.expand(sizes).gather(axis, index.long().expand(sizes))


FRAMEWORK = formulas.Framework(
    xp=torch,
    cast=lambda values, dtype: values if values.dtype == dtype else values.to(dtype=dtype),
    # To PyTorch, no axes means all of them.
    sum=lambda values, axes: values.sum(axes, keepdim=True) if axes else values,
    max=lambda values, axes: values.amax(axes, keepdim=True) if axes else values,
    take_along_axis=_take_along_axis,
    scatter=lambda array, index, values, axis: array.scatter_add(axis, index, values),
    arange=lambda count, beside: torch.arange(count, device=beside.device),
    widest=lambda beside: torch.float64 if beside.is_cpu or beside.is_cuda else torch.float32,
    stop_gradient=lambda values: values.detach(),
    matrices=MATRICES,
    vjp=lambda function, primal: torch.func.vjp(function, primal),
    matmul=matmul,
)

Launcher = Callable[..., list[Tensor]]
"""Takes the inputs, and perhaps `out`. It holds all that follows from a call, apart from where its tensors lie."""

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def has_kernels(tensor: Tensor) -> bool:
    """Whether kernels serve its device. To PyTorch, a ROCm GPU is a CUDA device."""
    return tensor.is_cpu or (tensor.is_cuda and _has_gpu_backend())


@private.constant_to_the_compiler
def _has_gpu_backend() -> bool:
    if not _HAS_TRITON:
        return False
    from halfmax.backends.gpu import launch as gpu  # Not earlier, since Triton is slow to import.

    return gpu.is_usable()


def by_formula(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Tensor]:
    return formulas.evaluate(FRAMEWORK, request, scalars, inputs)


def by_kernel(request: Request, scalars: Scalars, inputs: Sequence[Any], out: Tensor | None = None) -> list[Tensor]:
    """Class indices are checked only here, since only here are their values at hand under every transform."""
    for operand, index in zip(request.op.inputs, inputs, strict=True):
        if operand.kind == "index" and index is not None and index.is_cpu:
            name, axis = operand.classes_of or (request.op.inputs[0].name, request.axes[0])
            classes = inputs[[each.name for each in request.op.inputs].index(name)].shape[axis]
            loss_arguments.check_index_range(index.numpy(), classes, scalars.ignore_index)
    return unchecked(request, scalars, inputs, out)


def unchecked(request: Request, scalars: Scalars, inputs: Sequence[Any], out: Tensor | None = None) -> list[Tensor]:
    """`by_kernel` without the check of class indices. Any input that overlaps `out` must coincide with it."""
    if callable(request.op.kernel):
        return formulas.evaluate(FRAMEWORK, request, scalars, inputs, unchecked)
    if any([each is not None and each.is_cuda for each in inputs]):
        return _on_gpu(request, scalars, inputs, out)
    out_layout = None if out is None else layouts_of([out])[0]
    return _cpu_launcher(request, scalars, layouts_of(inputs), out_layout)(inputs, out)


@lru_cache(maxsize=4096)
def launcher(request: Request, scalars: Scalars, layouts: tuple[Any, ...]) -> Launcher:
    """`by_kernel` for CPU tensors with these layouts, without the steps that they do not need."""
    has_index = any(each and operand.kind == "index" for operand, each in zip(request.op.inputs, layouts, strict=True))
    if has_index or callable(request.op.kernel):
        return partial(by_kernel, request, scalars)
    return _cpu_launcher(request, scalars, layouts, None)


def layouts_of(tensors: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([None if each is None else (each.shape, each.stride(), each.dtype) for each in tensors])


def new_results(request: Request, inputs: Sequence[Any]) -> list[Tensor]:
    """Uninitialised, in the layouts that every way of running the op gives."""
    layouts = as_returned(request, result_layouts(request, layouts_of(inputs)))
    return [inputs[0].new_empty_strided(shape, strides, dtype=getattr(torch, name)) for shape, strides, name in layouts]


@lru_cache(maxsize=4096)
def _cpu_plan(request: Request, inputs: tuple[Any, ...], out: Any) -> tuple[Plan | None, list[Callable[..., Tensor]]]:
    """The plan, and for each result a function that allocates it beside the first input."""
    *in_bytes, out_in_bytes = [each and _in_numpys_terms(*each) for each in (*inputs, out)]
    plan, results = plan_for_cpu(request, in_bytes, out_in_bytes)
    return plan, [torch.empty_like if each == in_bytes[0] else _allocator(*each) for each in results]


def _in_numpys_terms(shape: Any, strides: tuple[int, ...], dtype: Any) -> tuple[Any, ...]:
    return tuple(shape), tuple([each * dtype.itemsize for each in strides]), np.dtype(str(dtype).removeprefix("torch."))


def _allocator(shape: Any, byte_strides: tuple[int, ...], dtype: Any) -> Callable[..., Tensor]:
    strides, own = tuple([each // dtype.itemsize for each in byte_strides]), getattr(torch, dtype.name)
    return lambda beside: beside.new_empty_strided(shape, strides, dtype=own)


@lru_cache(maxsize=4096)
def _cpu_launcher(request: Request, scalars: Scalars, layouts: tuple[Any, ...], out_layout: Any) -> Launcher:
    """Cached separately from the plans, since a new temperature needs a new launcher but no new plan."""
    plan, allocators = _cpu_plan(request, layouts, out_layout)
    packed_scalars = pack_scalars(scalars)

    def launch(inputs: Sequence[Any], out: Tensor | None = None) -> list[Tensor]:
        results, addresses = [], []  # Plain loops, which for so few items are quicker than comprehensions.
        for allocate in allocators:
            results.append(allocate(inputs[0]) if out is None else out)
        if plan is None:
            return _filled_by_formula(request, scalars, inputs, results)
        for each in (*inputs, *results):
            if each is not None:
                addresses.append(each.data_ptr())
        run(plan, packed_scalars, *addresses)
        return results

    return launch


def run(plan: Plan, packed_scalars: bytes, *addresses: int) -> None:
    """Run a CPU plan on PyTorch's own threads. They spin for a while after each op, and ours would fight them."""
    run_on_addresses(
        plan, packed_scalars, torch.get_num_threads() if plan.wants_workers else 1, _start_team, *addresses
    )


def _on_gpu(request: Request, scalars: Scalars, inputs: Sequence[Any], out: Tensor | None) -> list[Tensor]:
    from halfmax.backends.gpu import launch as gpu

    if out is not None:
        arguments.check_own_memory(out.shape, tuple([each * out.itemsize for each in out.stride()]), out.itemsize)
    results = new_results(request, inputs) if out is None else [out]
    if request.op.planner or any([each is not None and each.numel() == 0 for each in inputs]):
        return _filled_by_formula(request, scalars, inputs, results)
    aligned = shapes.aligned(request, inputs)
    tensors = {operand.name: each for operand, each in zip(request.op.inputs, aligned, strict=True) if each is not None}
    rank = aligned[0].ndim
    for name, each in zip(request.results, results, strict=True):
        tensors[name] = shapes.expanded(each, shapes.dropped_axes(request, name, rank))
    gpu.run(request, scalars, tensors)
    return results


def _filled_by_formula(
    request: Request, scalars: Scalars, inputs: Sequence[Any], results: list[Tensor]
) -> list[Tensor]:
    if not any([each.numel() for each in results]):
        return results
    with torch.no_grad():
        return [each.copy_(value) for each, value in zip(results, by_formula(request, scalars, inputs), strict=True)]


def _is_a_fork() -> bool:
    """Linux's PF_FORKNOEXEC flag, which tells of a fork that came before this module was imported."""
    with contextlib.suppress(OSError):
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & 0x40)
    return False


def _leave_the_team() -> None:
    global _start_team
    _start_team = 0


# In a forked child, OpenMP would wait for ever for the parent's threads. There halfmax's own workers are used.
_start_team = 0 if _is_a_fork() else private.openmp_entry()
os.register_at_fork(after_in_child=_leave_the_team)
