"""Ways to get a function's result and its gradients by all its inputs, each as `way(function, dy, *arrays)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import hide_torchs_kernels

from halfmax.frontends.jax import lowering, primitive
from halfmax.verify.arrays import as_numpy, as_tensor


def tensor(array):
    return as_tensor(np.array(array))


def _on_tensors(way):
    def call(function, dy, *arrays):
        return [as_numpy(each, "a result") for each in way(function, tensor(dy), *map(tensor, arrays))]

    return call


def _backward(function, dy, *tensors):
    y = function(*[each.requires_grad_() for each in tensors])
    return y, *torch.autograd.grad(y, tensors, dy)


def _compiled(function, *tensors):
    torch.compiler.reset()
    return _backward(torch.compile(function, backend="aot_eager", fullgraph=True), *tensors)


def _func_vjp(function, dy, *tensors):
    y, pull_back = torch.func.vjp(function, *tensors)
    return y, *pull_back(dy)


def _jax_vjp(function, dy, *arrays):
    def both(dy, *arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, *pull_back(dy)

    return [np.asarray(each) for each in jax.jit(both)(*map(jnp.asarray, (dy, *arrays)))]


def _on_another_torch_device(way):
    def call(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            hide_torchs_kernels(patch)
            return way(*arguments)

    return _on_tensors(call)


def _on_another_jax_device(*arguments):
    primitive.lower_to(lowering.by_formula, "cpu")
    jax.clear_caches()
    try:
        return _jax_vjp(*arguments)
    finally:
        primitive.lower_to(lowering.by_kernel, "cpu")
        jax.clear_caches()


WAYS = {
    "torch": _on_tensors(_backward),
    "torch.compile": _on_tensors(_compiled),
    "torch.func": _on_tensors(_func_vjp),
    "torch on another device": _on_another_torch_device(_backward),
    "torch.func on another device": _on_another_torch_device(_func_vjp),
    "jax": _jax_vjp,
    "jax on another device": _on_another_jax_device,
}
