"""Half-precision kernels that store narrow, accumulate wide and round once."""

from halfmax import reference
from halfmax.verify.checking import check

__version__ = "0.1.0"

__all__ = ["check", "reference"]
