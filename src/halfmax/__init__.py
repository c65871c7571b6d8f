"""Half-precision kernels that store narrow, accumulate wide and round once."""

from halfmax import reference

__version__ = "0.1.0"

__all__ = ["reference"]
