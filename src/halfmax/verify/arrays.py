"""Moving arrays between NumPy and the other libraries, with their values and formats unchanged."""

import sys
from typing import Any

from halfmax.core.arguments import plain_array, refuse_masked_array
from halfmax.core.formats import Array, format_of


def as_numpy(values: Any, argument: str) -> Array:
    """The same values in the same format, as a view if they are in host memory."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(values, torch.Tensor)):
        return plain_array(values, argument)
    refuse_masked_array(values, argument)
    tensor = values.detach().cpu().resolve_neg().resolve_conj()
    found = format_of(tensor.dtype)
    if found is None:
        return tensor.numpy()
    # PyTorch does not export bfloat16 or the 8-bit formats, so they cross as integers.
    return tensor.view(getattr(torch, f"int{8 * found.itemsize}")).numpy().view(found.dtype)


def as_tensor(array: Array) -> Any:
    """A PyTorch tensor on the same memory."""
    import torch

    # PyTorch does not import bfloat16, so every format crosses as integers.
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))
