"""Front ends unwrap one library's arrays, allocate the result and register derivatives."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from halfmax.frontends import numpy as numpy_frontend

_BY_TYPE: dict[type, Callable[..., Any]] = {np.ndarray: numpy_frontend.apply}


def frontend_for(array: Any) -> Callable[..., Any]:
    """The `apply` function for this kind of array. A library that is not yet imported cannot have made it."""
    known = _BY_TYPE.get(type(array))
    if known:
        return known
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(array, torch.Tensor):
        from halfmax.frontends.torch import apply

        if torch.compiler.is_compiling():  # A compiled function must not change what it was traced under.
            return apply
    elif jax and isinstance(array, jax.Array):
        from halfmax.frontends.jax import apply
    else:
        return numpy_frontend.apply
    _BY_TYPE[type(array)] = apply
    return apply
