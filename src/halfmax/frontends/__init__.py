"""A front end runs any declared op on one library's arrays: it checks the call, tracks derivatives and launches."""

import sys
from typing import Any, cast

import numpy as np

from halfmax.frontends import numpy
from halfmax.frontends.requests import Frontend

__all__ = ["Frontend", "frontend_for"]

_NUMPY = cast(Frontend, numpy)
_BY_TYPE: dict[type, Frontend] = {}


def frontend_for(array: Any) -> Frontend:
    """A framework's front end is imported when its first array appears."""
    if type(array) is np.ndarray:
        return _NUMPY
    # torch.compile guards on whatever a function reads, so a table that grows would make it compile again.
    if "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling():
        return _find(array)
    if type(array) not in _BY_TYPE:
        _BY_TYPE[type(array)] = _find(array)
    return _BY_TYPE[type(array)]


def _find(array: Any) -> Any:
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        import halfmax.frontends.torch as torch

        return torch
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        import halfmax.frontends.jax as jax

        return jax
    return _NUMPY
