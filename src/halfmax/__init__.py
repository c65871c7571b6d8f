"""Half-precision kernels that store narrow, accumulate wide and round once."""

from halfmax import reference
from halfmax.api import (
    get_num_threads,
    log_softmax,
    log_softmax_backward,
    logsumexp,
    set_num_threads,
    softmax,
    softmax_backward,
)

__version__ = "0.1.0"

__all__ = [
    "get_num_threads",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "reference",
    "set_num_threads",
    "softmax",
    "softmax_backward",
]
