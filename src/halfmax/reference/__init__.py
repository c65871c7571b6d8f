"""Each op in slow, obvious NumPy, and the error bound that the fast kernels keep."""

from collections.abc import Callable

from halfmax.core.formats import Array
from halfmax.reference.attention import attention, attention_gradient
from halfmax.reference.bounds import bound, errors, exact_and_bound, ulp_error, violations
from halfmax.reference.divergences import js_divergence, kl_divergence
from halfmax.reference.linear_ops import linear, linear_cross_entropy, linear_log_prob, linear_log_prob_and_entropy
from halfmax.reference.logsumexp_ops import logsumexp
from halfmax.reference.losses import (
    cross_entropy,
    cross_entropy_and_grad,
    entropy,
    log_prob,
    log_prob_and_entropy,
    log_prob_and_entropy_backward,
)
from halfmax.reference.sampling import sample, sampling_probabilities, topk_softmax, wrong_draws
from halfmax.reference.softmax_ops import log_softmax, log_softmax_backward, softmax, softmax_backward

OPS: dict[str, Callable[..., Array]] = {
    op.__name__: op for op in (softmax, log_softmax, logsumexp, softmax_backward, log_softmax_backward)
}
"""The reference functions of the softmax family, by name."""

__all__ = [
    "OPS",
    "attention",
    "attention_gradient",
    "bound",
    "cross_entropy",
    "cross_entropy_and_grad",
    "entropy",
    "errors",
    "exact_and_bound",
    "js_divergence",
    "kl_divergence",
    "linear",
    "linear_cross_entropy",
    "linear_log_prob",
    "linear_log_prob_and_entropy",
    "log_prob",
    "log_prob_and_entropy",
    "log_prob_and_entropy_backward",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "sample",
    "sampling_probabilities",
    "softmax",
    "softmax_backward",
    "topk_softmax",
    "ulp_error",
    "violations",
    "wrong_draws",
]
