"""The other libraries, each called the fastest way that it offers."""

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from halfmax.backends.cpu.runtime.thread_pool import usable_cores
from halfmax.cli import gpus
from halfmax.cli.bench.ops import Op
from halfmax.core.formats import Array
from halfmax.verify.arrays import as_tensor


class Task(NamedTuple):
    op: Op
    inputs: Sequence[Array]
    axis: int
    threads: int
    gpu: Any = None
    """A `torch.device`, or None for the CPU."""

    @property
    def copies(self) -> int:
        """How many copies of the inputs the calls cycle through, so that a GPU reads them from memory, not a cache."""
        return 1 if self.gpu is None else min(256, -(-gpus.BEYOND_THE_CACHES // self.inputs[0].nbytes))


class Peer(NamedTuple):
    modules: tuple[str, ...]
    prepare: Callable[[Task], Callable[[], Any] | None]
    """Gives the call to time, or None if the library has none for the task."""
    reuses_output: bool = False


def on_tensors(task: Task, function: Callable[..., Any]) -> Callable[[], Any]:
    """`function(*inputs, axis)` on PyTorch tensors."""
    import torch

    torch.set_num_threads(task.threads)
    tensors = [as_tensor(each) for each in task.inputs]
    if task.gpu is None:
        return _bound(task, function, tensors)
    tensors = [each.to(task.gpu) for each in tensors]
    turns = itertools.cycle([_bound(task, function, [each.clone() for each in tensors]) for _ in range(task.copies)])
    return lambda: next(turns)()


def _bound(task: Task, function: Callable[..., Any], tensors: Sequence[Any]) -> Callable[[], Any]:
    import torch

    axis = task.axis
    if not task.op.with_gradient:
        return partial(function, *tensors, axis)
    x, other = tensors[0].requires_grad_(), tensors[1]
    if task.op.is_loss:
        return lambda: torch.autograd.grad(function(x, other, axis), x)[0]
    return lambda: torch.autograd.grad(function(x, axis), x, other)[0]


def under_jit(task: Task, function: Callable[..., Any]) -> Callable[[], Any]:
    """`function(*inputs, axis=axis)` on JAX arrays, compiled."""
    import jax

    jax.config.update("jax_enable_x64", True)
    plain = partial(function, axis=task.axis)

    def both_ways(x: Any, other: Any) -> Any:
        """Returns the forward result too, since XLA would otherwise optimise the forward pass away."""
        if task.op.is_loss:
            return jax.value_and_grad(plain)(x, other)[::-1]
        result, backward = jax.vjp(plain, x)
        return backward(other)[0], result

    compiled = jax.jit(both_ways if task.op.with_gradient else plain)
    arrays = jax.device_put(list(task.inputs), jax.devices("cpu")[0])
    if task.op.with_gradient:
        return lambda: compiled(*arrays)[0].block_until_ready()
    if task.op.is_loss:  # It may have several results.
        return lambda: jax.block_until_ready(compiled(*arrays))
    return lambda: compiled(*arrays).block_until_ready()


def _torch(task: Task) -> Callable[[], Any]:
    import torch

    return on_tensors(task, task.op.in_torch(torch))


def _compiled_torch(task: Task) -> Callable[[], Any] | None:
    if not task.op.is_loss and task.gpu is None:
        return None
    import torch

    torch.compiler.reset()  # Otherwise it reaches its recompile limit after a few shapes, and runs eagerly.
    # No autotuning cache: it may hold slow settings that were chosen while the GPU was busy.
    options = None if task.gpu is None else {"autotune_local_cache": False}
    return on_tensors(task, torch.compile(task.op.in_torch(torch), dynamic=False, options=options))


def _jax(task: Task) -> Callable[[], Any] | None:
    if task.threads < usable_cores():
        return None  # XLA takes every core that it may, so it would have more threads than halfmax.
    import jax

    return under_jit(task, task.op.in_numpy_style(jax.nn, jax.numpy))


def _scipy(task: Task) -> Callable[[], Any] | None:
    if task.op.is_loss or (task.inputs[0].dtype.name == "bfloat16" and not task.op.scipy_takes_bfloat16):
        return None
    import scipy.special

    return partial(task.op.in_numpy_style(scipy.special, np), *task.inputs, axis=task.axis)


def _onnxruntime(task: Task) -> Callable[[], Any] | None:
    x = task.inputs[0]
    if task.op.onnx_node is None or x.dtype.name == "bfloat16":
        return None
    import onnxruntime
    from onnx import helper

    shape = task.op.ours(x, task.axis).shape
    attributes: Any = {"axis": task.axis} if shape == x.shape else {"axes": [task.axis], "keepdims": 0}
    node = helper.make_node(task.op.onnx_node, ["x"], ["y"], **attributes)
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    source, result = (helper.make_tensor_value_info(n, element, s) for n, s in (("x", x.shape), ("y", shape)))
    graph = helper.make_graph([node], task.op.onnx_node, [source], [result])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = task.threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    out, binding = np.empty(shape, x.dtype), session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, x.dtype, shape, out.ctypes.data)

    def run() -> Array:
        session.run_with_iobinding(binding)
        return out

    return run


PEERS = {
    "torch": Peer(("torch",), _torch),
    "torch.compile": Peer(("torch",), _compiled_torch),
    "onnxruntime": Peer(("onnxruntime", "onnx"), _onnxruntime, reuses_output=True),
    "jax": Peer(("jax",), _jax),
    "scipy": Peer(("scipy",), _scipy),
}


def installed_peers() -> list[str]:
    return [name for name, peer in PEERS.items() if all(map(importlib.util.find_spec, peer.modules))]
