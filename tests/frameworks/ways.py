"""Every way of taking a gradient, each as `way(function, dy, *operands)` on NumPy arrays.

A way returns the gradient of sum(dy * function(*operands)) by the first operand. The first axis of `dy` counts rows,
and an operand with another length, such as the classes' weights, is shared by all rows.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import hide_torchs_kernels

from halfmax.verify.arrays import as_numpy, as_tensor

jax.config.update("jax_num_cpu_devices", 2)  # Collection comes before any test starts JAX's backend.


def _on_tensors(way):
    return lambda function, *arrays: as_numpy(way(function, *[as_tensor(np.array(each)) for each in arrays]), "dx")


def _on_jax_arrays(way):
    def call(function, *arrays):
        with jax.enable_x64(arrays[1].dtype == "float64"):
            return np.asarray(way(function, *map(jnp.asarray, arrays)))

    return call


def _row_axes(dy, operands):
    return tuple(0 if len(each) == len(dy) else None for each in (dy, *operands))


def _dot(function, dy, x, *others):
    return (function(x, *others) * dy).sum()


def _dot_of_each_row(function, dy, x, *others):
    """Rows stay apart in forward mode, where one row's NaN would otherwise reach every derivative."""
    return (function(x, *others) * dy).reshape(len(dy), -1).sum(1)


def _compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def _backward(function, dy, x, *others):
    return torch.autograd.grad(function(x.requires_grad_(), *others), x, dy)[0]


def _func_grad(function, dy, *operands):
    return torch.func.grad(_dot, 2)(function, dy, *operands)


def _func_vjp(function, dy, x, *others):
    return torch.func.vjp(lambda x: function(x, *others), x)[1](dy)[0]


def _func_vmap(function, dy, *operands):
    return torch.vmap(partial(_func_grad, function), _row_axes(dy, operands))(dy, *operands)


def _func_jacfwd(function, dy, *operands):
    return torch.func.jacfwd(partial(_dot_of_each_row, function, dy))(*operands).diagonal().T


def _on_another_device(function, *tensors):
    with pytest.MonkeyPatch.context() as patch:
        hide_torchs_kernels(patch)
        return _backward(function, *tensors)


def _jax_vjp(function, dy, x, *others):
    return jax.vjp(lambda x: function(x, *others), x)[1](dy)[0]


def _jax_vmap(function, dy, *operands):
    return jax.jit(jax.vmap(partial(_jax_vjp, function), _row_axes(dy, operands)))(dy, *operands)


def _jax_jvp(function, dy, *operands):
    return jax.jit(jax.jacfwd(partial(_dot_of_each_row, function), 1))(dy, *operands).diagonal().T


BY_KERNELS = {
    "torch": _on_tensors(_backward),
    "torch.func.grad": _on_tensors(_func_grad),
    "torch.func.vjp": _on_tensors(_func_vjp),
    "torch.vmap": _on_tensors(_func_vmap),
    "torch.compile": _on_tensors(lambda function, *tensors: _backward(_compiled(function), *tensors)),
    "jax": _on_jax_arrays(_jax_vjp),
    "jax.jit": _on_jax_arrays(lambda function, *arrays: jax.jit(partial(_jax_vjp, function))(*arrays)),
    "jax.vmap": _on_jax_arrays(_jax_vmap),
}
BY_FORMULA = {
    "torch.func.jacfwd": _on_tensors(_func_jacfwd),
    "compiled torch.func.grad": _on_tensors(lambda function, *tensors: _compiled(_func_grad)(function, *tensors)),
    "another device": _on_tensors(_on_another_device),
    "jax.jvp": _on_jax_arrays(_jax_jvp),
}
WAYS = BY_KERNELS | BY_FORMULA


def two_devices(axis_type=jax.sharding.AxisType.Auto):
    return jax.make_mesh((2,), ("devices",), axis_types=(axis_type,))
