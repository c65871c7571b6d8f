"""One record for each op that the benchmark times: its inputs, its reference, and its form in the other libraries."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import halfmax
from halfmax.core.formats import Array

Function: TypeAlias = Callable[..., Any]
"""Takes (*inputs, axis)."""


def _with_upstream(x: Array, axis: int, rng: np.random.Generator) -> list[Array]:
    # One stretch of random numbers, repeated: drawing them all would take longer than the timing.
    return [x, np.resize(rng.standard_normal(min(x.size, 1_000_003)).astype(x.dtype), x.shape)]


def _with_target(x: Array, axis: int, rng: np.random.Generator) -> list[Array]:
    target = rng.integers(x.shape[axis], size=x.shape[:axis] + x.shape[axis + 1 :])
    is_masked = np.take_along_axis(x, np.expand_dims(target, axis), axis).squeeze(axis) == -np.inf
    return [x, np.where(is_masked, 0, target)]


class Op(NamedTuple):
    ours: Function
    in_torch: Callable[[Any], Function]
    """Takes the module `torch`."""
    in_numpy_style: Callable[[Any, Any], Function]
    """Takes the modules `jax.nn` and `jax.numpy`, or `scipy.special` and `numpy`."""
    reference: str
    """The name by which `halfmax.reference` judges the result; of two results, the second."""
    inputs: Callable[[Array, int, np.random.Generator], list[Array]] = lambda x, axis, rng: [x]
    """Takes the logits, the axis and a random generator."""
    reference_options: Callable[[int], dict[str, Any]] = lambda rows: {}
    onnx_node: str | None = None
    has_out: bool = False
    scipy_takes_bfloat16: bool = True
    is_loss: bool = False
    """A loss runs only if --op names it, has a summary line of its own, and races torch.compile but not SciPy."""
    with_gradient: bool = False
    """Forward and then backward, through each library's autograd. Except in a loss, the last input is the upstream."""
    ours_with_gradient: Function | None = None
    """Stands in for autograd on NumPy arrays."""


def _forward(name: str, onnx_node: str) -> Op:
    in_torch, in_numpy_style = lambda torch: getattr(torch, name), lambda special, xp: getattr(special, name)
    return Op(getattr(halfmax, name), in_torch, in_numpy_style, name, onnx_node=onnx_node, has_out=True)


def _backward(forward: Op, formula: Callable[..., Any]) -> Op:
    """Neither JAX nor SciPy has a backward function, so they run the `formula` that a user would write."""
    name = f"{forward.reference}_backward"

    def in_torch(torch: Any) -> Function:
        backward = getattr(torch, f"_{name}_data")
        return lambda y, dy, axis: backward(dy, y, axis, y.dtype)

    def inputs(x: Array, axis: int, rng: np.random.Generator) -> list[Array]:
        return _with_upstream(forward.ours(x, axis), axis, rng)

    return Op(getattr(halfmax, name), in_torch, lambda special, xp: partial(formula, xp), name, inputs, has_out=True)


def _through_autograd(forward: Op) -> Op:
    reference = f"{forward.reference}_gradient"
    return Op(forward.ours, forward.in_torch, forward.in_numpy_style, reference, _with_upstream, with_gradient=True)


# The peers' losses, as users write them. They compute in the logits' own format, which is fastest.


def _torch_cross_entropy(functional: Any, x: Any, target: Any, axis: int) -> Any:
    if axis == x.ndim - 1:
        return functional.cross_entropy(x.reshape(-1, x.shape[-1]), target.reshape(-1))
    return functional.cross_entropy(x.movedim(axis, 1), target)


def _torch_log_prob_and_entropy(x: Any, index: Any, axis: int) -> Any:
    log_p = x.log_softmax(axis)
    return log_p.gather(axis, index.unsqueeze(axis)).squeeze(axis), -(log_p.exp() * log_p).sum(axis)


def _jax_cross_entropy(nn: Any, jnp: Any, x: Any, target: Any, axis: int) -> Any:
    return (nn.logsumexp(x, axis) - jnp.take_along_axis(x, jnp.expand_dims(target, axis), axis).squeeze(axis)).mean()


def _jax_log_prob_and_entropy(nn: Any, jnp: Any, x: Any, index: Any, axis: int) -> Any:
    log_p = nn.log_softmax(x, axis)
    log_prob = jnp.take_along_axis(log_p, jnp.expand_dims(index, axis), axis).squeeze(axis)
    return log_prob, -(jnp.exp(log_p) * log_p).sum(axis)


_SOFTMAX, _LOG_SOFTMAX = _forward("softmax", "Softmax"), _forward("log_softmax", "LogSoftmax")
OPS = {
    "softmax": _SOFTMAX,
    "log_softmax": _LOG_SOFTMAX,
    "logsumexp": _forward("logsumexp", "ReduceLogSumExp")._replace(has_out=False, scipy_takes_bfloat16=False),
    "softmax_backward": _backward(_SOFTMAX, lambda xp, y, dy, axis: y * (dy - (y * dy).sum(axis, keepdims=True))),
    "log_softmax_backward": _backward(
        _LOG_SOFTMAX, lambda xp, y, dy, axis: dy - xp.exp(y) * dy.sum(axis, keepdims=True)
    ),
    "softmax+backward": _through_autograd(_SOFTMAX),
    "log_softmax+backward": _through_autograd(_LOG_SOFTMAX),
    "cross_entropy+backward": Op(
        halfmax.cross_entropy,
        lambda torch: partial(_torch_cross_entropy, torch.nn.functional),
        lambda nn, jnp: partial(_jax_cross_entropy, nn, jnp),
        "cross_entropy_grad",
        _with_target,
        lambda rows: {"reduction": "sum", "grad_scale": 1 / rows},  # The mean is over all rows, not the judged ones.
        is_loss=True,
        with_gradient=True,
        ours_with_gradient=halfmax.cross_entropy_and_grad,
    ),
    "log_prob_and_entropy": Op(
        halfmax.log_prob_and_entropy,
        lambda torch: _torch_log_prob_and_entropy,
        lambda nn, jnp: partial(_jax_log_prob_and_entropy, nn, jnp),
        "entropy",
        _with_target,
        is_loss=True,
    ),
}
