# mypy: allow-subclassing-any
"""`render` and `chi2` on PyTorch tensors, with their first derivatives."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from halfmax.backends.cpu.runtime.interface import Plan
from halfmax.backends.cpu.runtime.thread_pool import word_at
from halfmax.core.arguments import not_real, refuse_masked_array
from halfmax.core.formats import Array
from halfmax.frontends.torch.launch import has_kernels, run
from halfmax.gaussians import units
from halfmax.gaussians.cpu.launch import Cpu
from halfmax.gaussians.problem import (
    IMAGES,
    OWN_AXES,
    Chi2,
    Options,
    Problem,
    as_problem,
    checked_options,
    not_whole,
    numpy_argument,
)
from halfmax.verify.arrays import as_numpy


def _never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, applied only once something else has imported Dynamo, which takes seconds."""
    disabled = None

    def call(*arguments: Any) -> Any:
        nonlocal disabled
        if disabled is None and "torch._dynamo" in sys.modules:
            disabled = torch.compiler.disable(function)
        return (disabled or function)(*arguments)

    return call


@_never_traced
def render(given: Mapping[str, Any], shape: Any, *options: Any) -> Tensor:
    problem = _problem(given, shape, checked_options(*options))
    return problem.restored(_Render.apply(*problem))


@_never_traced
def chi2(given: Mapping[str, Any], *options: Any) -> Chi2:
    problem = _problem(given, None, checked_options(*options))
    for name in IMAGES:
        if getattr(problem, name).requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, which chi2 does not give; detach it, or build on render")
    return Chi2(*map(problem.restored, _Chi2.apply(*problem)))


def _problem(given: Mapping[str, Any], shape: Any, options: Options) -> Problem:
    devices = {name: each.device for name, each in given.items() if isinstance(each, Tensor)}
    device, *others = set(devices.values())
    if others:
        raise ValueError(f"the tensors must share a device: {', '.join(f'{n} is on {d}' for n, d in devices.items())}")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the tensors are on {device}; accepted: the CPU, or a CUDA or ROCm GPU")
    tensors = {name: _tensor(each, name, device) for name, each in given.items()}
    return as_problem(tensors, shape, options, torch.broadcast_to)


def _tensor(values: Any, name: str, device: Any) -> Tensor:
    if not isinstance(values, Tensor):
        array = numpy_argument(values, name)
        is_plain = array.dtype.kind in "biu" or array.dtype.type in (np.float16, np.float32)
        return torch.from_numpy(array.astype(array.dtype.name if is_plain else "float64", order="C")).to(device)
    refuse_masked_array(values, name, "ierr=0")
    if values.layout != torch.strided or values.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; accepted: a dense one")
    if values.is_complex():
        raise not_real(name, values.dtype)
    if name == "origin" and values.is_floating_point():
        raise not_whole(values.dtype)
    values = values.resolve_neg()
    if name not in IMAGES:
        return values.double()
    return values.float() if values.is_floating_point() and values.itemsize == 1 else values


def _compute(function: Callable[..., Sequence[Any]], problem: Problem, *more: Tensor) -> tuple[Tensor, ...]:
    """Call one of the functions in `units` on the problem's device, or on the CPU if Triton cannot run there."""
    return (_on_gpu if problem.flux.is_cuda and has_kernels(problem.flux) else _on_cpu)(function, problem, *more)


def _on_cpu(function: Callable[..., Sequence[Any]], problem: Problem, *more: Tensor) -> tuple[Tensor, ...]:
    results = function(
        Cpu(torch.get_num_threads, _run_on_team), problem.on_host(), *[as_numpy(each, "d_model") for each in more]
    )
    return tuple([torch.from_numpy(each).to(problem.flux.device) for each in results])


def _on_gpu(function: Callable[..., Sequence[Any]], problem: Problem, *more: Tensor) -> tuple[Tensor, ...]:
    from halfmax.gaussians.gpu import launch

    with torch.cuda.device_of(problem.flux):
        return tuple(function(launch, problem.mapped(Tensor.detach), *map(Tensor.detach, more)))


def _run_on_team(plan: Plan, scalars: bytes, *arrays: Array) -> None:
    # In NumPy's C ABI the data pointer follows the object header. Asking `.ctypes` for it takes far longer.
    run(plan, scalars, *[word_at(id(each) + object.__basicsize__).value for each in arrays])


def _by_field(**gradients: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(map(gradients.get, Problem._fields))


class _Render(torch.autograd.Function):
    @staticmethod
    def forward(*fields: Any) -> Tensor:
        return _compute(units.render, Problem(*fields))[0]

    @staticmethod
    def setup_context(ctx: Any, fields: Any, output: Tensor) -> None:
        ctx.settings = fields[: Problem._fields.index("flux")]
        ctx.save_for_backward(*fields[len(ctx.settings) :])

    @staticmethod
    def backward(ctx: Any, d_model: Tensor) -> Any:
        d_flux, d_mean, d_cov = _PullBack.apply(d_model, *ctx.settings, *ctx.saved_tensors)
        return _by_field(flux=d_flux, mean=d_mean, cov=d_cov)


class _Chi2(torch.autograd.Function):
    _WITH_GRADIENTS = ("flux", "mean", "cov", "background")

    @staticmethod
    def forward(*fields: Any) -> Any:
        return _compute(units.chi2, Problem(*fields))

    @staticmethod
    def setup_context(ctx: Any, fields: Any, outputs: Any) -> None:
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.save_for_backward(*outputs)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> Any:
        if upstream is None:
            return _by_field()
        value, *derivatives = ctx.saved_tensors
        scale = _Final.apply(upstream, value)
        pairs = zip(_Chi2._WITH_GRADIENTS, derivatives, strict=True)
        return _by_field(**{name: each * scale.reshape(-1, *[1] * OWN_AXES[name]) for name, each in pairs})


class _Final(torch.autograd.Function):
    """Copies a tensor that depends on the other arguments in a way that autograd cannot see.

    Differentiating the copy raises. `once_differentiable` would let a Hessian come out as zeros.
    """

    @staticmethod
    def forward(tensor: Tensor, *_: Any) -> Any:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError("halfmax.gaussians has first derivatives only")


class _PullBack(_Final):
    @staticmethod
    def forward(d_model: Tensor, *fields: Any) -> Any:
        return _compute(units.pull_back, Problem(*fields), d_model)
