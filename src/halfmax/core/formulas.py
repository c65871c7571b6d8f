"""Running an op's formula in a framework's own operations, in float32 or wider.

Formulas serve devices with no kernel, empty inputs, and every derivative that has no gradient kernel. They and their
derivatives keep the kernels' special values, but not their error bounds.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from halfmax.core import shapes
from halfmax.core.arguments import Shape
from halfmax.core.declaration import Formula, Op, Request
from halfmax.core.matrices import Matrices
from halfmax.core.scalars import Scalars

Runner = Callable[..., Sequence[Any]]
"""`run(request, scalars, inputs)` gets an op's results, by its kernel or by its formula. The `run` of `Rows` also takes
one of the inputs as a fourth argument, if the only result may take its memory."""


class Framework(NamedTuple):
    """What a formula needs of NumPy, PyTorch or JAX. Reductions keep their axes."""

    xp: Any
    """The namespace with the functions that all three name alike, such as `where` and `exp`, and the dtypes."""
    cast: Callable[[Any, Any], Any]
    sum: Callable[[Any, tuple[int, ...]], Any]
    max: Callable[[Any, tuple[int, ...]], Any]
    take_along_axis: Callable[[Any, Any, int], Any]
    scatter: Any
    """`scatter(array, index, values, axis)` adds the values at those indices of a copy. Only derivatives use it."""
    arange: Callable[[int, Any], Any]
    """0, 1, 2 and so on, on the device of an array."""
    widest: Callable[[Any], Any]
    """The widest float dtype on the device of an array."""
    stop_gradient: Callable[[Any], Any]
    vjp: Any
    matrices: Matrices
    matmul: Callable[..., Any]
    """`matmul(a, b, dtype=None)` works in `dtype`, by default a's, whatever autocast or JAX would choose."""
    scan: Any = None
    """`jax.lax.scan`, where a Python loop would be unrolled."""


class _Signature(NamedTuple):
    """What follows from a request and its inputs' shapes and dtypes."""

    shape: Shape
    is_double: bool
    results: list[tuple[str, Shape, str, tuple[int, ...]]]
    """Each one's name, aligned shape and format, and the axes that the caller does not see."""


def _described(inputs: Iterable[Any]) -> tuple[Any, ...]:
    return tuple([None if each is None else (each.shape, each.dtype) for each in inputs])


def _signature(request: Request, described: tuple[Any, ...]) -> _Signature:
    input_shapes, dtypes = ([None if each is None else each[field] for each in described] for field in (0, 1))
    formats = [str(dtype) for operand, dtype in zip(request.op.inputs, dtypes, strict=True) if operand.per == "element"]
    is_double = request.needs_float64 or any([name.endswith(("float64", "f8")) for name in (request.dtype, *formats)])
    declared = [each.name for each in request.op.outputs + request.op.statistics]
    known = request._replace(results=tuple([name for name in request.results if name in declared]))
    results = [
        (name, shape, shapes.result_format(request, name, dtypes), shapes.dropped_axes(request, name, len(shape)))
        for name, shape in shapes.result_shapes(known, input_shapes).items()
    ]
    return _Signature(shapes.full_shape(request.op, input_shapes, request.axes), is_double, results)


_cached_signature = lru_cache(maxsize=4096)(_signature)
"""For ops that run as kernels, whose sizes are never symbolic."""


class Rows:
    """The first argument of every formula: the call's rows, and the operations along them."""

    def __init__(
        self, framework: Framework, request: Request, scalars: Scalars, inputs: dict[str, Any], run: Runner | None
    ) -> None:
        self.framework, self.xp, self.request, self.scalars = framework, framework.xp, request, scalars
        self.inputs, self.run, self.where = inputs, run, inputs.get("where")
        self.signature = (_signature if run is None else _cached_signature)(request, _described(inputs.values()))
        self.shape, self.widest = self.signature.shape, framework.widest(inputs[request.op.inputs[0].name])
        self.dtype = self.widest if self.signature.is_double else self.xp.float32
        """The format of the arithmetic."""

    def uses(self, scalar: str) -> bool:
        """Whether a scalar differs from its default. Branch on this and not on the value, which JAX traces."""
        return scalar in self.request.scalars_used

    def temperature(self) -> Any:
        """The temperature, clamped to the compute format's range. That matters only on a device without float64."""
        value, limits = self.scalars.temperature, self.xp.finfo(self.dtype)
        least, most = 2 * float(limits.tiny), float(limits.max)
        if hasattr(value, "dtype"):
            return self.framework.cast(self.xp.clip(value, least, most), self.dtype)
        return min(max(value, least), most)

    def read(self, values: Any) -> Any:
        """An input in the arithmetic's format and the full shape, with 0 for what `where` leaves out.

        That is replaced before any arithmetic, so that a NaN there cannot reach a gradient.
        """
        return self.masked(self.xp.broadcast_to(self.framework.cast(values, self.dtype), self.shape), 0.0)

    def masked(self, values: Any, left_out: Any) -> Any:
        return values if self.where is None else self.xp.where(self.where, values, left_out)

    def sum(self, terms: Any) -> Any:
        return self.framework.sum(self.masked(terms, 0.0), self.request.axes)

    def max(self, values: Any) -> Any:
        """Each row's maximum, with the gradient stopped. It is -inf for a row with no elements."""
        values = self.framework.stop_gradient(values)
        if 0 in self.shape:
            return self.sum(values) - math.inf
        return self.framework.max(self.masked(values, -math.inf), self.request.axes)

    def exp(self, values: Any) -> Any:
        """exp, with a derivative of exactly 0 where it underflows, even if the upstream gradient is infinite."""
        limits = self.xp.finfo(self.dtype)
        underflows = values < math.log(float(limits.tiny)) + math.log(float(limits.eps))
        return self.xp.where(underflows, 0.0, self.xp.exp(self.xp.where(underflows, 0.0, values)))

    def call(self, op: Op, results: tuple[str, ...], dtype: str, **inputs: Any) -> dict[str, Any]:
        """Another op on the same rows: its kernel if this op is running as one, and otherwise its formula."""
        request = self.request.for_op(op, results, dtype)._replace(keepdims=True)
        arrays = [inputs.get(each.name) for each in op.inputs]
        if self.run is None:
            return dict(zip(results, evaluate(self.framework, request, self.scalars, arrays), strict=True))
        return dict(zip(results, self.run(request, self.scalars, arrays), strict=True))

    def asking_for(self, results: tuple[str, ...]) -> "Rows":
        return Rows(self.framework, self.request._replace(results=results), self.scalars, self.inputs, self.run)


def evaluate(
    framework: Framework, request: Request, scalars: Scalars, inputs: Sequence[Any], run: Runner | None = None
) -> list[Any]:
    """The request's results by the op's formula; or, given `run`, by the other ops' kernels that the op is made of."""
    op, xp = request.op, framework.xp
    named = {operand.name: each for operand, each in zip(op.inputs, shapes.aligned(request, inputs), strict=True)}
    rows = Rows(framework, request, scalars, named, run)
    values = (op.kernel if run is not None and callable(op.kernel) else op.formula)(rows, **named)
    results = []
    for name, shape, dtype, dropped in rows.signature.results:
        # Formulas may skip the statistics, since their gradients start again from the inputs.
        value = values[name] if name in values else xp.zeros_like(framework.arange(1, inputs[0])[0])
        value = value * scalars.alpha if rows.uses("alpha") else value
        value = framework.cast(value, getattr(xp, dtype, dtype))  # NumPy knows bfloat16 only by its name.
        results.append(shapes.squeezed(value if value.shape == shape else xp.broadcast_to(value, shape), dropped))
    return results


def pullback(formula: Formula, *arguments: str) -> Formula:
    """The formula of a gradient op: the framework differentiates the forward `formula`, which takes `arguments`."""

    def gradient(rows: Rows, **inputs: Any) -> dict[str, Any]:
        (result,) = rows.request.results
        by, xp, cast = result.removeprefix("d"), rows.xp, rows.framework.cast
        given = [each.name for each in rows.request.op.inputs if each.linear and inputs[each.name] is not None]
        outputs = tuple([name.removeprefix("d") for name in given])

        def forward(varied: Any) -> list[Any]:
            values = formula(
                rows.asking_for(outputs), **{name: varied if name == by else inputs[name] for name in arguments}
            )
            return [values[name] for name in outputs]

        values, pull_back = rows.framework.vjp(forward, xp.broadcast_to(cast(inputs[by], rows.dtype), rows.shape))
        upstreams = [
            cast(inputs[name], each.dtype) + xp.zeros_like(each) for name, each in zip(given, values, strict=True)
        ]
        return {result: pull_back(upstreams)[0]}

    return gradient
