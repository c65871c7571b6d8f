"""Storage formats as the loads and stores see them. Planners import this too, so it must not import Numba."""

from typing import NamedTuple


class Storage(NamedTuple):
    """How an operand's elements are stored."""

    name: str
    itemsize: int
    swapped: bool = False
    """Whether the byte order is the opposite of the host's."""
    keeps_subnormals: bool = False
    """Rules out AVX-512's conversion to bfloat16, which flushes subnormals to zero."""
    is_paired: bool = False
    """Whether two vectors' worth of elements are loaded as the even ones and then the odd ones. bfloat16 then
    widens with a shift or a mask and no shuffle. All operands of a call must use the same order."""
    has_short_nans: bool = False
    """Whether every NaN to be stored has zero low bits, as those from bfloat16 or from arithmetic do. Rounding to
    bfloat16 then cannot carry into the exponent, and needs no test for NaN."""
    is_broadcast: bool = False
    """Whether a stream has stride 0, so that a load repeats its first element in every lane."""
