"""One JAX primitive for every op, with its rules for shapes, batching and derivatives.

JAX gets gradients by transposing a linear forward-mode rule. So an op's tangent is bound as the transpose of its
gradient op. Evaluated, that runs a formula; transposed again, it becomes the gradient kernel.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from halfmax.core import shapes
from halfmax.core.declaration import Op, Operand, Request
from halfmax.core.formulas import Rows
from halfmax.frontends.derivatives import has_gradient_kernel, input_gradient, saved_names
from halfmax.frontends.jax.lowering import FRAMEWORK, by_formula, by_kernel
from halfmax.frontends.requests import batched


def bind(request: Request, scalars: Any, inputs: Sequence[Any]) -> list[Any]:
    """`scalars` is their operand, or None for the defaults. The primitive takes only the operands that are given."""
    operands = [scalars, *_varying_alike(inputs)]
    given = tuple([each is not None for each in operands])
    return ROWS.bind(*[each for each in operands if each is not None], request=request, given=given)


jitted = jax.jit(bind, static_argnums=0, inline=True)


def _spread(operands: Sequence[Any], given: tuple[bool, ...]) -> list[Any]:
    """Put None back for the operands that a call lacks."""
    remaining = iter(operands)
    return [next(remaining) if is_given else None for is_given in given]


def _varying_alike(inputs: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, mark every input as varying over each mesh axis that any of them varies over.

    The transpose of that cast is the sum over devices that a replicated input's gradient needs.
    """
    own = [frozenset() if each is None else jax.typeof(each).manual_axis_type.varying for each in inputs]
    missing = [tuple(frozenset().union(*own) - each) for each in own]
    return [
        jax.lax.pcast(each, axes, to="varying") if axes and each is not None else each
        for each, axes in zip(inputs, missing, strict=True)
    ]


def _abstract(*operands: Any, request: Request, given: tuple[bool, ...]) -> list[Any]:
    inputs = _spread(operands, given)[1:]
    full = shapes.full_shape(request.op, [None if each is None else each.shape for each in inputs], request.axes)
    spec: list[Any] = [None] * len(full)  # For each axis, the mesh axes over which an input is explicitly sharded.
    for operand, each in zip(request.op.inputs, inputs, strict=True):
        if each is not None:
            own = shapes.with_axes(
                each.sharding.spec, shapes.missing_axes(operand, each.ndim, len(full), request.axes), None
            )
            spec = [first or other for first, other in zip(spec, own, strict=True)]
    sharding = max((each.sharding for each in inputs if each is not None), key=lambda each: not each.mesh.empty)
    results = []
    for name in request.results:
        collapsed, dropped = (axes(request, name, len(full)) for axes in (shapes.collapsed_axes, shapes.dropped_axes))
        own = shapes.without_axes([None if axis in collapsed else each for axis, each in enumerate(spec)], dropped)
        shape = shapes.without_axes(shapes.aligned_result_shape(request, name, full), dropped)
        results.append(
            inputs[0].update(shape, jnp.dtype(request.dtype), False, sharding=sharding.update(spec=jax.P(*own)))
        )
    return results


def _lowered(how: Callable[..., list[Any]], *operands: Any, request: Request, given: tuple[bool, ...]) -> list[Any]:
    scalars, *inputs = _spread(operands, given)
    return how(request, scalars, inputs)


def _eagerly(*operands: Any, request: Request, given: tuple[bool, ...]) -> list[Any]:
    with jax.disable_jit(False):
        return _lowered(jitted, *operands, request=request, given=given)


def _batch(operands: Any, dims: Any, *, request: Request, given: tuple[bool, ...]) -> tuple[list[Any], list[int]]:
    moved = [each if dim is None else jnp.moveaxis(each, dim, 0) for each, dim in zip(operands, dims, strict=True)]
    scalars, *inputs = _spread(moved, given)
    request, inputs = batched(request, inputs, [dim is not None for dim in _spread(dims, given)[1:]])
    return bind(request, scalars, inputs), [0] * len(request.results)


def _formula_of(request: Request, scalars: Any, inputs: Sequence[Any], places: Sequence[int]) -> Callable[..., Any]:
    """The formula as a function of the inputs at these places."""
    return lambda *values: by_formula(
        request, scalars, list((dict(enumerate(inputs)) | dict(zip(places, values, strict=True))).values())
    )


def _jvp(primals: Any, tangents: Any, *, request: Request, given: tuple[bool, ...]) -> tuple[list[Any], list[Any]]:
    op, (scalars, *inputs), changes = request.op, _spread(primals, given), _spread(tangents, given)[1:]
    results = bind(request, scalars, inputs)
    known = dict(zip([*[each.name for each in op.inputs], *request.results], [*inputs, *results], strict=True))
    outputs = [name for name in request.results if op.result(name) in op.outputs]
    moving = [place for place, each in enumerate(changes) if each is not None and not isinstance(each, ad.Zero)]
    by_formulas = [place for place in moving if not has_gradient_kernel(request, op.inputs[place].name)]
    terms = []
    for place in sorted(set(moving) - set(by_formulas)):
        tangent_op = _tangent_op(op, op.inputs[place].name)
        tangent_request = request.for_op(tangent_op, tuple(["d" + name for name in outputs]), request.dtype)
        terms.append(
            bind(tangent_request, scalars, [*[known.get(each.name) for each in tangent_op.inputs[:-1]], changes[place]])
        )
    if by_formulas:
        formula = _formula_of(request._replace(results=tuple(outputs)), scalars, inputs, by_formulas)
        terms.append(
            jax.jvp(formula, [inputs[each] for each in by_formulas], [changes[each] for each in by_formulas])[1]
        )
    totals = {name: sum(each[1:], each[0]) for name, each in zip(outputs, zip(*terms, strict=True), strict=False)}
    zeros = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    return results, [totals.get(name, zero) for name, zero in zip(request.results, zeros, strict=True)]


_FORWARD_OF: dict[Op, tuple[Op, str]] = {}
"""For each tangent op, the op and the input whose tangent it is."""


@cache
def _tangent_op(forward: Op, by: str) -> Op:
    """The op from a change in one input to the changes in the outputs. It takes what the gradient op saves."""
    gradient: Any = forward.gradient

    def formula(rows: Rows, **inputs: Any) -> dict[str, Any]:
        change, results = (
            jnp.broadcast_to(jnp.asarray(inputs.pop("d" + by), rows.dtype), rows.shape),
            rows.request.results,
        )

        def gradient_formula(upstreams: dict[str, Any]) -> Any:
            arguments = {each.name: (inputs | upstreams).get(each.name) for each in gradient.inputs}
            request = rows.request.for_op(gradient, ("d" + by,), rows.request.dtype)
            values = gradient.formula(Rows(FRAMEWORK, request, rows.scalars, arguments, None), **arguments)
            return jnp.asarray(values["d" + by], rows.dtype)

        axes = {name: shapes.collapsed_axes(rows.request, name, change.ndim) for name in results}
        zeros = {name: jnp.zeros_like(FRAMEWORK.sum(change, axes[name])) for name in results}
        return jax.vjp(gradient_formula, zeros)[1](change)[0]  # It is linear, so any point will do.

    op = Op(
        f"{forward.name}_tangent",
        inputs=(
            *[each for each in gradient.inputs if each.name in saved_names(gradient)],
            Operand("d" + by, linear=True),
        ),
        outputs=tuple([each._replace(linear=False) for each in gradient.inputs if each.linear]),
        scalars=gradient.scalars,
        formula=formula,
        kernel=None,
    )
    _FORWARD_OF[op] = forward, by
    return op


def _transpose(upstreams: Any, *operands: Any, request: Request, given: tuple[bool, ...]) -> list[Any]:
    scalars, *inputs = _spread(operands, given)
    places = [place for place, each in enumerate(inputs) if ad.is_undefined_primal(each)]
    if request.op in _FORWARD_OF:
        (forward, by), aval = _FORWARD_OF[request.op], inputs[-1].aval
        known = {operand.name: each for operand, each in zip(request.op.inputs, inputs, strict=True)}
        known |= {
            name: each for name, each in zip(request.results, upstreams, strict=True) if not isinstance(each, ad.Zero)
        }
        gradients = [None]
        if any(name in known for name in request.results):
            gradients = [
                input_gradient(
                    FRAMEWORK, bind, request._replace(op=forward), scalars, known, by, aval.shape, aval.dtype.name
                )
            ]
    else:  # A gradient op, under `jax.linear_transpose`.
        zeros = [ad.instantiate_zeros(ad.Zero(inputs[place].aval)) for place in places]
        gradients = jax.vjp(_formula_of(request, scalars, inputs, places), *zeros)[1](
            list(map(ad.instantiate_zeros, upstreams))
        )
    by_place = dict(zip(places, gradients, strict=True))
    return [by_place.get(place - 1) for place, is_given in enumerate(given) if is_given]


ROWS = Primitive("halfmax")
ROWS.multiple_results = True
ROWS.def_impl(_eagerly)
ROWS.def_abstract_eval(_abstract)
ad.primitive_jvps[ROWS] = _jvp
ad.primitive_transposes[ROWS] = _transpose
batching.primitive_batchers[ROWS] = _batch
mlir.register_lowering(ROWS, mlir.lower_fun(partial(_lowered, by_formula)))
mlir.register_lowering(ROWS, mlir.lower_fun(partial(_lowered, by_kernel)), platform="cpu")
