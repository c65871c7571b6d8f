"""The types in the public signatures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from numpy.typing import NDArray

if TYPE_CHECKING:
    import jax
    import torch
    import typing_extensions

    ArrayT = typing_extensions.TypeVar("ArrayT", NDArray[Any], torch.Tensor, jax.Array, default=NDArray[Any])
    """A result belongs to the library of the first argument. Lists give NumPy arrays."""
else:
    ArrayT = TypeVar("ArrayT")

Numbers: TypeAlias = Sequence[Any] | float
"""What NumPy would turn into an array."""

Reduction: TypeAlias = Literal["mean", "sum", "none"]
