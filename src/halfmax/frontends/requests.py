"""From a public call to a checked `Request`, the same way in every front end. Dynamo must be able to trace this."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

from halfmax.core import arguments, shapes
from halfmax.core.arguments import format_name
from halfmax.core.declaration import Op, Request
from halfmax.core.formats import FLOAT32, KERNEL_FORMATS, common_name, format_of
from halfmax.core.formulas import Framework
from halfmax.core.scalars import Scalars
from halfmax.frontends.randomness import Uniform

Described = tuple[Any, ...] | None
"""An array's shape, perhaps its strides, and its dtype; or None if the call lacks it."""


class Frontend(Protocol):
    """What the module of each front end provides. `first` is the op's first input, or None for that input itself."""

    FRAMEWORK: Framework

    def apply(
        self,
        op: Op,
        inputs: tuple[Any, ...],
        axis: Any,
        scalars: Scalars,
        results: tuple[str, ...],
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        options: tuple[int, ...] = (),
    ) -> Sequence[Any]:
        """Check and run an op on whatever the user passed. `inputs` are in declared order."""

    def as_floats(self, values: Any, argument: str, first: Any) -> Any:
        """An array in one of the kernels' formats."""

    def as_mask(self, values: Any, first: Any) -> Any:
        """An array of booleans."""

    def as_index(self, values: Any, argument: str, logits: Any, axis: int, ignore_index: int) -> Any:
        """An int32 or int64 array with one class for each row."""

    def number(self, value: float, dtype: Any, first: Any) -> Any:
        """A 0-d array."""

    def extremes(self, array: Any) -> tuple[float, float] | None:
        """The least and the largest value, or None if reading them would wait for a device or disturb a compiler."""

    def from_host(self, values: Any, first: Any) -> Any:
        """A NumPy array's numbers, in the widest float format on the device of `first`."""

    def random_uniform(self, rng: Any, shape: tuple[int, ...], first: Any) -> Uniform:
        """Numbers in [0, 1) on the device of `first`."""


def as_arrays(frontend: Any, op: Op, inputs: tuple[Any, ...], dtype: Any, out: Any) -> tuple[list[Any], Any]:
    """The inputs as the front end's arrays, and the result's dtype if a plain number among them settles it."""
    first = frontend.as_floats(inputs[0], op.inputs[0].name, None)
    arrays, numbers = [first], []
    for place in range(1, len(inputs)):
        operand, values = op.inputs[place], inputs[place]
        if values is None and operand.optional:
            arrays.append(None)
        elif operand.broadcasts and isinstance(values, int | float):
            arrays.append(None)
            numbers.append(place)
        elif operand.kind == "float":
            arrays.append(frontend.as_floats(values, operand.name, first))
        else:
            arrays.append(frontend.as_mask(values, first) if operand.kind == "mask" else values)
    if numbers:
        # A plain number does not widen the result, but it is never rounded to 16 bits either.
        formats = [None if each is None else each.dtype for each in arrays]
        dtype = getattr(out, "dtype", None) if dtype is None else dtype
        dtype = default_format(op, formats) if dtype is None else format_name(dtype, "dtype")
        for place in numbers:
            size = abs(float(inputs[place]))
            fits = not (0 < size < 2.0**FLOAT32.min_exponent or FLOAT32.largest < size < float("inf"))
            is_single = fits and dtype != "float64" and first.dtype.itemsize < 8
            wide = frontend.FRAMEWORK.xp.float32 if is_single else frontend.FRAMEWORK.xp.float64
            arrays[place] = frontend.number(inputs[place], wide, first)
    return arrays, dtype


def need_conversion(op: Op, dtypes: Sequence[Any]) -> bool:
    """Whether `as_arrays` would change or refuse arrays with these dtypes. None is an input that the call lacks."""
    for operand, dtype in zip(op.inputs, dtypes, strict=True):
        if dtype is None:
            is_ready = operand.optional
        elif operand.kind == "float":
            is_ready = format_of(dtype) in KERNEL_FORMATS
        else:
            is_ready = operand.kind != "mask" or "bool" in str(dtype)
        if not is_ready:
            return True
    return False


def default_format(op: Op, dtypes: Sequence[Any]) -> str:
    """The narrowest format that holds every float input with a value for each element."""
    name = "float32" if op.widens else None
    for operand, dtype in zip(op.inputs, dtypes, strict=True):
        if dtype is not None and operand.kind == "float" and operand.per == "element":
            own = format_name(dtype, f"the format of {operand.name}")
            name = own if name is None else common_name(name, own)
    return str(name)


def checked_request(
    op: Op,
    inputs: tuple[Described, ...],
    axis: Any,
    scalars: Scalars,
    results: tuple[str, ...],
    dtype: str | None,
    out: Described,
    keepdims: bool,
    options: tuple[int, ...] = (),
) -> Request:
    """Checks the operands with a value for each element. An op's public function checks any others."""
    if op.check is not None:
        op.check(*[None if each is None else each[0] for each in inputs])
    given = [(operand, each[0]) for operand, each in zip(op.inputs, inputs, strict=True) if each is not None]
    shape = first_shape = tuple(given[0][1])
    for operand, own in given[1:] if op.result_shapes is None else []:
        if operand.broadcasts:
            shape = arguments.weighted_shape(shape, tuple(own), operand.name)
        elif operand.kind == "mask":
            arguments.check_broadcasts(tuple(own), shape)
        elif operand.per == "element":
            arguments.check_same_shape(operand.name, tuple(own), first_shape)
    axes = arguments.reduced_axes(axis, len(shape))
    arguments.check_blend(scalars.alpha, scalars.beta, out is not None)
    if out is not None:
        name = format_name(out[-1], "the format of out")
        arguments.check_same_shape("out", tuple(out[0]), shape)
        if dtype not in (None, name):
            raise ValueError(f"dtype is {dtype}, but out is {name}; they must agree")
        dtype = name
    dtype = dtype or default_format(op, [None if each is None else each[-1] for each in inputs])
    return Request(op, axes, results, dtype, scalars.used(), scalars.need_float64(), keepdims, 0, options)


cached_request = lru_cache(maxsize=4096)(checked_request)


def plain_axis(axis: Any) -> Any:
    """`axis` as a cache key: a list is unhashable, and True or 1.0 would pass for a cached 1."""
    entries = [arguments.as_integer(each) for each in (axis if isinstance(axis, tuple | list) else [axis])]
    if None in entries:
        raise TypeError(f"axis is {axis!r}; accepted: an int, a tuple of ints or None")
    return tuple(entries)


def batched(request: Request, inputs: Sequence[Any], has_batch: Sequence[bool]) -> tuple[Request, list[Any]]:
    """One call for a whole `vmap`. The inputs that have the batch axis have it first, and the others broadcast."""
    ndims = [None if each is None else each.ndim - has for each, has in zip(inputs, has_batch, strict=True)]
    rank, arrays = shapes.rank_of(request.op, ndims), []
    for operand, each, ndim, has in zip(request.op.inputs, inputs, ndims, has_batch, strict=True):
        missing = () if ndim is None else shapes.missing_axes(operand, ndim, rank, request.axes)
        missing = (() if has else (0,)) + tuple([axis + 1 for axis in missing])
        arrays.append(None if each is None else shapes.expanded(each, missing))
    return request._replace(axes=tuple([axis + 1 for axis in request.axes]), batch_axes=request.batch_axes + 1), arrays
