"""Half-precision kernels that store narrow, accumulate wide and round once."""

from halfmax import reference, testing
from halfmax.verify.comparison import compare
from halfmax.verify.distances import relative_error
from halfmax.verify.headroom import headroom

__version__ = "0.1.0"

__all__ = ["compare", "headroom", "reference", "relative_error", "testing"]
