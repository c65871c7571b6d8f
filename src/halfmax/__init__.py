"""Half-precision kernels that store narrow, accumulate wide and round once."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from halfmax import gaussians, reference, special, testing
from halfmax.frontends.threads import get_num_threads, set_num_threads
from halfmax.models import accelerate
from halfmax.ops.attention import attention
from halfmax.ops.cross_entropy import cross_entropy, cross_entropy_and_grad
from halfmax.ops.divergences import js_divergence, kl_divergence
from halfmax.ops.linear import linear
from halfmax.ops.linear_losses import linear_cross_entropy, linear_log_prob, linear_log_prob_and_entropy
from halfmax.ops.logsumexp import logsumexp
from halfmax.ops.row_losses import entropy, log_prob, log_prob_and_entropy
from halfmax.ops.sampling import sample
from halfmax.ops.softmax import log_softmax, log_softmax_backward, softmax, softmax_backward
from halfmax.ops.topk import topk_softmax
from halfmax.verify.checking import check
from halfmax.verify.comparison import compare
from halfmax.verify.distances import relative_error
from halfmax.verify.headroom import headroom

__version__ = "0.1.0"

__all__ = [
    "accelerate",
    "attention",
    "check",
    "compare",
    "cross_entropy",
    "cross_entropy_and_grad",
    "entropy",
    "gaussians",
    "get_num_threads",
    "headroom",
    "js_divergence",
    "kl_divergence",
    "linear",
    "linear_cross_entropy",
    "linear_log_prob",
    "linear_log_prob_and_entropy",
    "log_prob",
    "log_prob_and_entropy",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "reference",
    "relative_error",
    "sample",
    "set_num_threads",
    "softmax",
    "softmax_backward",
    "special",
    "testing",
    "topk_softmax",
]

if TYPE_CHECKING:
    from halfmax import distributed as distributed
    from halfmax import nn as nn
else:

    def __getattr__(name: str) -> ModuleType:
        """The modules that import PyTorch are loaded when first used."""
        if name in ("distributed", "nn"):
            return import_module(f"halfmax.{name}")
        raise AttributeError(f"module 'halfmax' has no attribute {name!r}")
