"""Runs Triton kernels on the GPU if there is one, and otherwise on CPU tensors in Triton's interpreter.

    with gpu_or_interpreter():
        kernel[grid](torch.ones(8, device=DEVICE))

TRITON_INTERPRET stays unset, so the same process can compile the same kernels, though not inside that block.
Where the interpreter is known to differ from a GPU, it is made to follow the GPU.
"""

import contextlib
import functools
import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import torch
import triton
import triton.language as tl
from gpu.assembly import TARGETS, absent_driver
from triton.language import core  # noqa: F401  The interpreter patches the modules that it finds in our globals.
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"

_plain_cast, _plain_fma = InterpreterBuilder.cast_impl, InterpreterBuilder.create_fma
_block_types, _tensors, _numpy_dtypes = {}, {}, {}
_interpreted = functools.cache(interpreter.InterpretedFunction)


def gpu_or_interpreter():
    return contextlib.nullcontext() if HAS_GPU else interpreting()


@contextlib.contextmanager
def interpreting():
    with contextlib.ExitStack() as stack:
        # Triton would do this again for every call of a helper, which takes far longer than the arithmetic.
        stack.callback(interpreter._patch_lang(_launch).restore)
        for owner, name, replacement in [
            (interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()),
            (triton.runtime.driver, "_active", absent_driver("interpreter", TARGETS["sm_90"])),
            (JITFunction, "run", _launch),
            (JITFunction, "__call__", _call),
            (tl.tensor, "__index__", lambda self: self.handle.data.item()),
            # Working out the same few types and shapes is otherwise most of the time.
            (tl.block_type, "__init__", _new_block_type),
            (tl.tensor, "__init__", _new_tensor),
            (interpreter, "_get_np_dtype", _numpy_dtype),
            (interpreter.ReduceOps, "generic_reduce", _reduce),
            (InterpreterBuilder, "cast_impl", _cast),
            (InterpreterBuilder, "create_fma", _plain_fma if hasattr(interpreter._interpreter, "fma_fp64") else _fma),
            (InterpreterBuilder, "create_exp2", _exp2),
            (InterpreterBuilder, "create_fdiv", _divide),
            (InterpreterBuilder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax)),
            (InterpreterBuilder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _launch(kernel, *arguments, **options):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return _interpreted(kernel.fn).run(*arguments, **options)


def _call(helper, *arguments, **options):
    return _interpreted(helper.fn).rewrite()(*arguments, **options)


def _new_block_type(self, element, shape, plain=tl.block_type.__init__):
    key = element.name, *map(int, shape)
    if key not in _block_types:
        plain(self, element, shape)
        _block_types[key] = vars(self).copy()
    vars(self).update(_block_types[key])


def _new_tensor(self, handle, type, plain=tl.tensor.__init__):
    if type.name not in _tensors:
        plain(self, None, type)
        _tensors[type.name] = vars(self).copy()
    vars(self).update(_tensors[type.name], handle=handle)


def _numpy_dtype(type, plain=interpreter._get_np_dtype):
    if type.name not in _numpy_dtypes:
        _numpy_dtypes[type.name] = plain(type)
    return _numpy_dtypes[type.name]


def _reduce(reduction, tensors):
    """A whole slice at a time, where Triton takes an element at a time."""
    tensors, axis = reduction.unravel(tensors, reduction.axis)

    def taken(index):
        index = [index] if reduction.keep_dims else index
        return tuple(reduction.to_tensor(each.handle.data.take(index, axis), each.dtype) for each in tensors)

    total = taken(0)
    for index in range(1, tensors[0].handle.data.shape[axis]):
        total = reduction.combine_fn(*total, *taken(index))
        total = total if isinstance(total, tuple) else (total,)
    return total


def _cast(builder, source, target):
    """A GPU rounds to the nearest bfloat16, where the interpreter truncates."""
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(source.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)
    if target.scalar == tl.bfloat16:
        return TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return _plain_cast(builder, source, target)


def _fma(builder, *operands):
    """Triton 3.6's interpreter rounds the product."""
    dtype = operands[2].data.dtype
    a, b, c = (each.data.astype(np.longdouble if dtype == np.float64 else np.float64) for each in operands)
    total = a * b + c
    if dtype == np.float64:
        # The upper 26 bits of each factor, so that every partial product is exact.
        a_top, b_top = (each * (2**38 + 1) - (each * (2**38 + 1) - each) for each in (a, b))
        lost = a_top * b_top - a * b + a_top * (b - b_top) + (a - a_top) * b_top + (a - a_top) * (b - b_top)
        total = np.where(np.isfinite(lost), total + lost, total)
    return TensorHandle(total.astype(dtype), operands[2].dtype.scalar)


def _exp2(builder, x):
    """A GPU's is approximate in float32, and flushes subnormal results."""
    exact = np.exp2(x.data.astype(np.float64))
    if x.data.dtype == np.float32:
        exact = np.where(exact < 2.0**-126, 0, _approximately(exact))
    return TensorHandle(exact.astype(x.data.dtype), x.dtype.scalar)


def _divide(builder, a, b):
    """A GPU's `/` is approximate in float32."""
    exact = a.data.astype(np.float64) / b.data
    return TensorHandle((_approximately(exact) if a.data.dtype == np.float32 else exact).astype(a.data.dtype), a.dtype)


def _approximately(exact):
    """Up to 2 ULP away once rounded, which is what PTX allows. The error depends on the value alone."""
    rounded = exact.astype(np.float32)
    noise = (exact.view(np.uint64) % 1021 / 510 - 1) * 1.5 * np.spacing(np.abs(rounded))
    return np.where(np.isfinite(noise) & (rounded != exact), exact + noise, exact)
