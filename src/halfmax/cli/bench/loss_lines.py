"""The losses as users write them in PyTorch and JAX, in the logits' own format, which is the fastest."""

from collections.abc import Callable
from typing import Any


def _torch_cross_entropy(x: Any, target: Any, axis: int) -> Any:
    import torch

    if axis == x.ndim - 1:
        return torch.nn.functional.cross_entropy(x.reshape(-1, x.shape[-1]), target.reshape(-1))
    return torch.nn.functional.cross_entropy(x.movedim(axis, 1), target)


def _torch_log_prob_and_entropy(x: Any, index: Any, axis: int) -> Any:
    log_p = x.log_softmax(axis)
    return log_p.gather(axis, index.unsqueeze(axis)).squeeze(axis), -(log_p.exp() * log_p).sum(axis)


def _jax_cross_entropy(x: Any, target: Any, axis: int) -> Any:
    import jax

    return (jax.nn.logsumexp(x, axis) - _jax_pick(x, target, axis)).mean()


def _jax_log_prob_and_entropy(x: Any, index: Any, axis: int) -> Any:
    import jax

    log_p = jax.nn.log_softmax(x, axis)
    return _jax_pick(log_p, index, axis), -(jax.numpy.exp(log_p) * log_p).sum(axis)


def _jax_pick(x: Any, index: Any, axis: int) -> Any:
    import jax.numpy as jnp

    return jnp.take_along_axis(x, jnp.expand_dims(index, axis), axis).squeeze(axis)


IN_PYTORCH: dict[str, Callable[..., Any]] = {
    "cross_entropy": _torch_cross_entropy,
    "log_prob_and_entropy": _torch_log_prob_and_entropy,
}
IN_JAX: dict[str, Callable[..., Any]] = {
    "cross_entropy": _jax_cross_entropy,
    "log_prob_and_entropy": _jax_log_prob_and_entropy,
}
