"""The argument handling that the PyTorch and JAX front ends share. It must stay simple enough for Dynamo."""

from typing import Any

from halfmax.core import arguments
from halfmax.core.formats import KERNEL_FORMATS, common_name, require_format
from halfmax.core.old_ops import REDUCTIONS, Request

FORMAT_NAMES = tuple(each.name for each in KERNEL_FORMATS)


def format_name(spec: Any, argument: str) -> str:
    name = str(spec).removeprefix("torch.")
    return name if name in FORMAT_NAMES else require_format(spec, argument, KERNEL_FORMATS).name


def checked_request(
    op: str, first: Any, second: Any, mask: Any, axis: Any, dtype: Any, temperature: Any, alpha: Any
) -> Request:
    temperature, alpha = arguments.real_number(temperature, "temperature"), arguments.real_number(alpha, "alpha")
    arguments.check_scalars(temperature, alpha, 0.0, False)
    if op.endswith("_backward"):
        arguments.check_same_shape("dy", tuple(second.shape), tuple(first.shape))
    if mask is not None:
        arguments.check_broadcasts(tuple(mask.shape), tuple(first.shape))
    name = format_name(first.dtype, "the input's format")
    if second is not None:
        name = common_name(name, format_name(second.dtype, "the second input's format"))
    name = name if dtype is None else format_name(dtype, "dtype")
    return Request(op, arguments.reduced_axes(axis, first.ndim), temperature, alpha, name)


def with_rank(array: Any, rank: int) -> Any:
    return array if array is None or array.ndim == rank else array[(None,) * (rank - array.ndim)]


def as_asked(request: Request, result: Any, keepdims: bool) -> Any:
    """A result without its reduced axes, unless they are to be kept."""
    return result if keepdims or request.op not in REDUCTIONS or not request.axes else result.squeeze(request.axes)


def batched(request: Request) -> Request:
    """The same request, once a new first axis has been added."""
    return Request(request.op, tuple([axis + 1 for axis in request.axes]), *request[2:])
