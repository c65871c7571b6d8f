"""Every use of PyTorch's private names. If a release lacks one, calls take a slower way through public ones."""

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _private(owner: Any, name: str, fallback: Callable[..., Any]) -> Any:
    return getattr(owner, name, fallback)


# Each fallback gives the cautious answer, which sends a call through the registered operator.
are_transforms_active = _private(torch._C, "_are_functorch_transforms_active", lambda: True)
_dispatch_modes = _private(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_is_tracing = _private(torch._C, "_is_tracing", torch.jit.is_tracing)
_has_storage = _private(torch._C, "_has_storage", lambda tensor: False)
_is_zero_tensor = _private(Tensor, "_is_zerotensor", lambda tensor: True)
attention_backward = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu_backward", None)
_is_compiling = torch.compiler.is_compiling
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_eager() -> bool:
    """Whether no compiler, tracer, transform or dispatch mode is watching the operators that run."""
    return not (_is_compiling() or are_transforms_active() or _dispatch_modes() or _is_tracing())


def is_plain(tensor: Any) -> bool:
    """Whether a kernel can read this tensor through its pointer and strides."""
    return (
        type(tensor) in _PLAIN_TYPES
        and _has_storage(tensor)
        and not (tensor.is_neg() or _is_zero_tensor(tensor) or tensor.is_nested)
    )


def plain_cpu_layouts(inputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """Each input's shape, strides and dtype, if all are plain CPU tensors or None, and nothing is watching."""
    if not is_eager() or is_in_forward_mode():
        return None
    layouts: tuple[Any, ...] = ()
    for each in inputs:
        if each is None:
            layouts += (None,)
        elif is_plain(each) and each.is_cpu:
            layouts += ((each.shape, each.stride(), each.dtype),)
        else:
            return None
    return layouts


def is_in_forward_mode() -> bool:
    """Whether forward-mode AD is active. True if PyTorch lacks the private name, so that the formula is used."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and is_in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is active."""
    stack = getattr(getattr(torch._C, "_functorch", None), "get_interpreter_stack", None)
    return stack is None or any(each.key().name == "Functionalize" for each in stack() or ())


def below_autograd() -> Any:
    """A context in which an operator skips its Autograd kernel, or None if PyTorch offers none."""
    guard = getattr(torch._C, "_AutoDispatchBelowAutograd", None)
    return None if guard is None else guard()


def unregister(library: Any) -> None:
    with contextlib.suppress(AttributeError):  # Without `_destroy`, garbage collection unregisters it.
        library._destroy()


def constant_to_the_compiler(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True
    return function


def openmp_entry() -> int:
    """The address of GOMP_parallel in PyTorch's OpenMP runtime, or 0 if it has none."""
    extension = ctypes.CDLL(getattr(torch._C, "__file__", None))
    return ctypes.cast(getattr(extension, "GOMP_parallel", 0), ctypes.c_void_p).value or 0
