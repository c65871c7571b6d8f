"""Keeps the calling thread's rounding mode out of constants that are computed in Python and then cached."""

import contextlib
import ctypes
from collections.abc import Iterator

_LIBC = ctypes.CDLL(None)
_FE_TONEAREST = 0


@contextlib.contextmanager
def rounding_to_nearest() -> Iterator[None]:
    mode = _LIBC.fegetround()
    try:
        _LIBC.fesetround(_FE_TONEAREST)
        yield
    finally:
        _LIBC.fesetround(mode)
