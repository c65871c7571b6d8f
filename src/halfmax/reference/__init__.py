"""Each op in slow, obvious NumPy, and the error bound that the fast kernels keep."""

from halfmax.reference.bounds import OPS, bound, errors, exact_and_bound, ulp_error, violations
from halfmax.reference.ops import log_softmax, log_softmax_backward, logsumexp, softmax, softmax_backward

__all__ = [
    "OPS",
    "bound",
    "errors",
    "exact_and_bound",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "softmax",
    "softmax_backward",
    "ulp_error",
    "violations",
]
