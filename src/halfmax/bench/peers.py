"""The other libraries, each called the fastest way that it offers."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from halfmax.formats import Array


class Task(NamedTuple):
    op: str
    inputs: Sequence[Array]
    axis: int
    threads: int


class Peer(NamedTuple):
    modules: tuple[str, ...]
    prepare: Callable[[Task], Callable[[], Any] | None]
    """Gives the call to time, or None if the library has none for the task."""
    reuses_output: bool = False


def _torch(task: Task) -> Callable[[], Any]:
    import torch

    torch.set_num_threads(task.threads)
    axis, dtype = task.axis, getattr(torch, task.inputs[0].dtype.name)
    tensors = [torch.from_numpy(each.view(f"i{each.itemsize}")).view(dtype) for each in task.inputs]
    if len(tensors) == 1:
        forward, x = getattr(torch, task.op), tensors[0]
        return lambda: forward(x, axis)
    backward, (y, dy) = getattr(torch, f"_{task.op}_data"), tensors
    return lambda: backward(dy, y, axis, dtype)


def _jax(task: Task) -> Callable[[], Any] | None:
    if task.threads < (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1):
        return None  # XLA takes every core that it may, so the race would not be on the same threads.
    import jax

    jax.config.update("jax_enable_x64", True)
    function = jax.jit(_formula(task, jax.nn, jax.numpy))
    arrays = jax.device_put(list(task.inputs), jax.devices("cpu")[0])
    return lambda: function(*arrays).block_until_ready()


def _scipy(task: Task) -> Callable[[], Any]:
    import scipy.special

    function = _formula(task, scipy.special, np)
    return lambda: function(*task.inputs)


def _formula(task: Task, special: Any, xp: Any) -> Callable[..., Any]:
    """A library's forward function; or, since neither JAX nor SciPy has a backward one, the line users write."""
    axis = task.axis
    if task.op == "softmax_backward":
        return lambda y, dy: y * (dy - (y * dy).sum(axis, keepdims=True))
    if task.op == "log_softmax_backward":
        return lambda y, dy: dy - xp.exp(y) * dy.sum(axis, keepdims=True)
    forward = getattr(special, task.op)
    return lambda x: forward(x, axis=axis)


def _onnxruntime(task: Task) -> Callable[[], Any] | None:
    x = task.inputs[0]
    if len(task.inputs) > 1 or x.dtype.name == "bfloat16":
        return None
    import onnxruntime
    from onnx import helper

    shape = x.shape
    if task.op == "logsumexp":
        node = helper.make_node("ReduceLogSumExp", ["x"], ["y"], axes=[task.axis], keepdims=0)
        shape = shape[: task.axis] + shape[task.axis + 1 :]
    else:
        node = helper.make_node(task.op.title().replace("_", ""), ["x"], ["y"], axis=task.axis)
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    source, result = (helper.make_tensor_value_info(n, element, s) for n, s in (("x", x.shape), ("y", shape)))
    graph = helper.make_graph([node], task.op, [source], [result])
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
    "onnxruntime": Peer(("onnxruntime", "onnx"), _onnxruntime, reuses_output=True),
    "jax": Peer(("jax",), _jax),
    "scipy": Peer(("scipy",), _scipy),
}


def installed_peers() -> list[str]:
    return [name for name, peer in PEERS.items() if all(map(importlib.util.find_spec, peer.modules))]
