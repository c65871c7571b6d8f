"""The other libraries, each called the fastest way that it offers."""

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from halfmax.backends.cpu.runtime.thread_pool import usable_cores
from halfmax.cli import gpus as cards
from halfmax.cli.bench import loss_lines
from halfmax.cli.bench.workloads import LOSSES
from halfmax.core.formats import Array
from halfmax.verify.arrays import as_tensor


class Task(NamedTuple):
    op: str
    inputs: Sequence[Array]
    axis: int
    threads: int
    with_gradient: bool = False
    """Forward and then backward, through the library's own differentiation. The last input is then upstream,
    except for a loss, whose last input is its target."""
    card: Any = None
    """A `torch.device`, or None for the CPU."""

    @property
    def copies(self) -> int:
        """On a card, calls take turns on so many copies of the inputs that they come from memory, not a cache."""
        return 1 if self.card is None else min(256, -(-cards.BEYOND_THE_CACHES // self.inputs[0].nbytes))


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
    if task.card is None:
        return _bound(task, function, tensors)
    tensors = [each.to(task.card) for each in tensors]
    turns = itertools.cycle([_bound(task, function, [each.clone() for each in tensors]) for _ in range(task.copies)])
    return lambda: next(turns)()


def _bound(task: Task, function: Callable[..., Any], tensors: Sequence[Any]) -> Callable[[], Any]:
    import torch

    axis = task.axis
    if not task.with_gradient:
        return partial(function, *tensors, axis)
    x, other = tensors[0].requires_grad_(), tensors[1]
    if task.op in LOSSES:
        return lambda: torch.autograd.grad(function(x, other, axis), x)[0]
    return lambda: torch.autograd.grad(function(x, axis), x, other)[0]


def under_jit(task: Task, function: Callable[..., Any]) -> Callable[[], Any]:
    """`function(*inputs, axis=axis)` on JAX arrays, compiled."""
    import jax

    jax.config.update("jax_enable_x64", True)
    plain = partial(function, axis=task.axis)

    def both_ways(x: Any, other: Any) -> Any:
        """Both results, or XLA would drop the forward pass."""
        if task.op in LOSSES:
            return jax.value_and_grad(plain)(x, other)[::-1]
        result, backward = jax.vjp(plain, x)
        return backward(other)[0], result

    compiled = jax.jit(both_ways if task.with_gradient else plain)
    arrays = jax.device_put(list(task.inputs), jax.devices("cpu")[0])
    if task.op == "log_prob_and_entropy":
        return lambda: jax.block_until_ready(compiled(*arrays))
    if task.with_gradient:
        return lambda: compiled(*arrays)[0].block_until_ready()
    return lambda: compiled(*arrays).block_until_ready()


def _torch(task: Task) -> Callable[[], Any]:
    return on_tensors(task, _in_pytorch(task.op))


def _compiled_torch(task: Task) -> Callable[[], Any] | None:
    if task.op not in LOSSES and task.card is None:
        return None
    import torch

    torch.compiler.reset()  # Or, after a few shapes, it would stop compiling.
    # Settings that it once chose while the card was busy must not handicap it now.
    options = None if task.card is None else {"autotune_local_cache": False}
    return on_tensors(task, torch.compile(_in_pytorch(task.op), dynamic=False, options=options))


def _in_pytorch(op: str) -> Callable[..., Any]:
    import torch

    if op in LOSSES:
        return loss_lines.IN_PYTORCH[op]
    if not op.endswith("_backward"):
        return getattr(torch, op)
    backward = getattr(torch, f"_{op}_data")
    return lambda y, dy, axis: backward(dy, y, axis, y.dtype)


def _jax(task: Task) -> Callable[[], Any] | None:
    if task.threads < usable_cores():
        return None  # XLA takes every core that it may, so the race would not be on the same threads.
    import jax

    return under_jit(task, loss_lines.IN_JAX.get(task.op) or _function(task.op, jax.nn, jax.numpy))


def _scipy(task: Task) -> Callable[[], Any] | None:
    if task.op in LOSSES or (task.op == "logsumexp" and task.inputs[0].dtype.name == "bfloat16"):
        return None  # SciPy has no losses, and refuses that format.
    import scipy.special

    return partial(_function(task.op, scipy.special, np), *task.inputs, axis=task.axis)


def _function(op: str, special: Any, xp: Any) -> Callable[..., Any]:
    """A library's forward function; or, since neither JAX nor SciPy has a backward one, the line users write."""
    if op == "softmax_backward":
        return lambda y, dy, axis: y * (dy - (y * dy).sum(axis, keepdims=True))
    if op == "log_softmax_backward":
        return lambda y, dy, axis: dy - xp.exp(y) * dy.sum(axis, keepdims=True)
    return getattr(special, op)


def _onnxruntime(task: Task) -> Callable[[], Any] | None:
    x = task.inputs[0]
    if task.op in LOSSES or len(task.inputs) > 1 or x.dtype.name == "bfloat16":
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
    "torch.compile": Peer(("torch",), _compiled_torch),
    "onnxruntime": Peer(("onnxruntime", "onnx"), _onnxruntime, reuses_output=True),
    "jax": Peer(("jax",), _jax),
    "scipy": Peer(("scipy",), _scipy),
}


def installed_peers() -> list[str]:
    return [name for name, peer in PEERS.items() if all(map(importlib.util.find_spec, peer.modules))]
