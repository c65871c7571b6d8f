"""Stand-ins for the functions of `scipy.special`, with its arguments and defaults, for real numbers."""

from typing import Any

from halfmax.core.arguments import Axis
from halfmax.core.array_types import ArrayT, Numbers
from halfmax.ops import logsumexp as _logsumexp
from halfmax.ops import softmax as _softmax

__all__ = ["log_softmax", "logsumexp", "softmax"]


def softmax(x: ArrayT | Numbers, axis: Axis = None) -> ArrayT:
    """`halfmax.softmax`, by default over the whole array.

    >>> hm.special.softmax([[0, 0], [0, 0]])
    array([[0.25, 0.25],
           [0.25, 0.25]])
    """
    return _softmax.softmax(x, axis)


def log_softmax(x: ArrayT | Numbers, axis: Axis = None) -> ArrayT:
    """`halfmax.log_softmax`, by default over the whole array.

    >>> hm.special.log_softmax([[0], [0]])
    array([[-0.69314718],
           [-0.69314718]])
    """
    return _softmax.log_softmax(x, axis)


def logsumexp(a: Any, axis: Axis = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    """`halfmax.logsumexp`, with SciPy's names and order of arguments.

    >>> hm.special.logsumexp([0, 0], None, [1, -2], return_sign=True)
    (np.float64(0.0), np.float64(-1.0))
    """
    return _logsumexp.logsumexp(a, axis, b=b, keepdims=keepdims, return_sign=return_sign)
