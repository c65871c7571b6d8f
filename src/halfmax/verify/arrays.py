"""Reading any library's array as NumPy's, and walking it in blocks that stay in the processor's cache."""

import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from halfmax.core.arguments import plain_array, refuse_masked_array
from halfmax.core.formats import Array, format_of, require_format

CHUNK = 32_000
"""Large enough to hide NumPy's cost per call, small enough for a few float64 blocks to stay in cache."""


def as_numpy(values: Any, argument: str) -> Array:
    """The same values in the same format, as a view if they are in host memory."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(values, torch.Tensor)):
        return plain_array(values, argument)
    refuse_masked_array(values, argument)
    if not values.is_floating_point() or values.dtype in (torch.float16, torch.float32, torch.float64):
        return values.numpy(force=True)
    # PyTorch does not export bfloat16 or the 8-bit formats, so they cross as integers.
    bits = values.detach().resolve_neg().view(getattr(torch, f"int{8 * values.itemsize}"))
    return bits.numpy(force=True).view(require_format(values.dtype, argument).dtype)


def as_tensor(array: Array) -> Any:
    """A PyTorch tensor on the same memory."""
    import torch

    # PyTorch does not import bfloat16, so every format crosses as integers.
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))


def numeric_array(values: Any, argument: str) -> Array:
    """Any library's array, a list or a number as a NumPy array of real numbers, in its own format."""
    array = as_numpy(values, argument)
    if not np.can_cast(array.dtype, np.longdouble):
        raise TypeError(
            f"{argument} holds {array.dtype} data; accepted: real floats, integers of up to 64 bits, booleans"
        )
    return array


def exact_type(dtype: np.dtype[Any]) -> type[np.generic]:
    """The wide type that holds every value of `dtype` exactly."""
    if dtype.type is np.longdouble:
        return np.longdouble
    if format_of(dtype):
        return np.float64
    return np.uint64 if dtype.kind == "u" else np.int64


def paired_chunks(first: Array, second: Array) -> Iterator[tuple[Array, Array]]:
    """Matching flat blocks, in C order and in each array's exact type. The next block overwrites this one."""
    return _blocks((first, second), [exact_type(first.dtype), exact_type(second.dtype)], "C")


def float_chunks(array: Array, at_least: type[np.floating] = np.float64) -> Iterator[Array]:
    """Flat blocks in memory order, as floats no narrower than `at_least`. The next overwrites this one."""
    return _blocks((array,), [np.promote_types(array.dtype, at_least)], "K")


def finite_chunks(array: Array, at_least: type[np.floating] = np.float64) -> Iterator[Array]:
    """`float_chunks` without NaN and the infinities. No block is empty."""
    for chunk in float_chunks(array, at_least):
        finite = np.isfinite(chunk)
        if finite.all():
            yield chunk
        elif finite.any():
            yield chunk[finite]


def count_binades(values: Array) -> Counter[int]:
    """For each k, how many of these finite values have 2**k <= |value| < 2**(k + 1)."""
    exponents = np.frexp(values if values.all() else values[values != 0])[1]
    if not exponents.size:
        return Counter()
    lowest = int(exponents.min())
    counts = np.bincount(exponents - lowest).tolist()
    return Counter({binade: count for binade, count in enumerate(counts, lowest - 1) if count})


def norm(values: Array) -> float:
    """The root of the sum of squares of finite values, even where the squares would be out of range."""
    # Not np.dot, which would wake BLAS's threads for every block.
    squares = np.einsum("i,i", values, values)
    if np.finfo(values.dtype).tiny ** 0.5 < squares < np.inf:
        return math.sqrt(squares)
    exponent = np.frexp(np.abs(values).max(initial=0))[1]
    scaled = np.ldexp(values, -exponent)
    return float(np.ldexp(math.sqrt(np.einsum("i,i", scaled, scaled)), exponent))


def _blocks(arrays: tuple[Array, ...], dtypes: list[Any], order: Any) -> Any:
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    return np.nditer(arrays, flags, op_dtypes=dtypes, order=order, casting="unsafe", buffersize=CHUNK)
