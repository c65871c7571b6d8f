"""Ways to get a function's result and its gradients by all its inputs, each as `way(function, dy, *arrays)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from halfmax.core import formulas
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


def _only_formulas(evaluate):
    """On a GPU, JAX runs the formula of an op that is made of others, too."""
    return lambda framework, request, scalars, inputs, run=None: evaluate(framework, request, scalars, inputs)


def _without_kernels(way):
    def call(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("halfmax.frontends.torch.launch.has_kernels", lambda tensor: False)
            patch.setattr("halfmax.frontends.torch.private.plain_cpu_layouts", lambda tensors: None)
            patch.setattr("halfmax.frontends.jax.lowering.formulas.evaluate", _only_formulas(formulas.evaluate))
            patch.setattr("halfmax.frontends.jax.lowering.plan_for_cpu", lambda *_: (None, None))
            jax.clear_caches()
            try:
                return way(*arguments)
            finally:
                jax.clear_caches()

    return call


WAYS = {
    "torch": _on_tensors(_backward),
    "torch.compile": _on_tensors(_compiled),
    "torch.func": _on_tensors(_func_vjp),
    "torch on another device": _without_kernels(_on_tensors(_backward)),
    "torch.func on another device": _without_kernels(_on_tensors(_func_vjp)),
    "jax": _jax_vjp,
    "jax on another device": _without_kernels(_jax_vjp),
}
