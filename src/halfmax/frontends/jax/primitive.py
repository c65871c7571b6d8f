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
from halfmax.core.arguments import Shape
from halfmax.core.declaration import Op, Operand, Request
from halfmax.core.formulas import Rows
from halfmax.frontends.derivatives import gradient_calls, has_gradient_kernel, input_gradients
from halfmax.frontends.jax.lowering import FRAMEWORK, by_formula, by_kernel
from halfmax.frontends.jax.meshes import varying_alike
from halfmax.frontends.requests import batched


def bind(request: Request, scalars: Any, inputs: Sequence[Any]) -> list[Any]:
    """`scalars` is their operand, or None for the defaults. The primitive takes only the operands that are given."""
    operands = [scalars, *varying_alike(inputs)]
    given = tuple([each is not None for each in operands])
    return ROWS.bind(*[each for each in operands if each is not None], request=request, given=given)


jitted = jax.jit(bind, static_argnums=0, inline=True)


def _spread(operands: Sequence[Any], given: tuple[bool, ...]) -> list[Any]:
    """Put None back for the operands that a call lacks."""
    remaining = iter(operands)
    return [next(remaining) if is_given else None for is_given in given]


def _abstract(*operands: Any, request: Request, given: tuple[bool, ...]) -> list[Any]:
    op, inputs, results = request.op, _spread(operands, given)[1:], []
    named = {operand.name: (operand, each) for operand, each in zip(op.inputs, inputs, strict=True) if each is not None}
    sharding = max((each.sharding for _, each in named.values()), key=lambda each: not each.mesh.empty)
    for name, shape in shapes.result_shapes(request, shapes.shapes_of(inputs)).items():
        # On each axis, the result takes the explicit sharding of an input that has the same size on that axis.
        spec: list[Any] = [None] * len(shape)
        for operand, each in (
            named.values() if op.result_shapes is None else [named[op.result(name).like or op.inputs[0].name]]
        ):
            missing = shapes.missing_axes(operand, each.ndim, len(shape), request.axes)
            own = zip(
                spec,
                shapes.with_axes(each.sharding.spec, missing, None),
                shapes.with_axes(each.shape, missing, 1),
                shape,
                strict=True,
            )
            spec = [known or (axes if size == result_size else None) for known, axes, size, result_size in own]
        dropped = shapes.dropped_axes(request, name, len(shape))
        dtype = jax.dtypes.canonicalize_dtype(
            shapes.result_format(request, name, [each and each.dtype for each in inputs])
        )
        own_sharding = sharding.update(spec=jax.P(*shapes.without_axes(spec, dropped)))
        results.append(inputs[0].update(shapes.without_axes(shape, dropped), dtype, False, sharding=own_sharding))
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
    outputs = [name for name in request.results if op.result(name) in op.outputs and op.result(name).kind == "float"]
    moving = {
        each.name: change
        for each, change in zip(op.inputs, changes, strict=True)
        if change is not None and not isinstance(change, ad.Zero)
    }
    keeping = request.keeping_for(moving)
    results = bind(keeping, scalars, inputs)
    known = dict(zip([*[each.name for each in op.inputs], *keeping.results], [*inputs, *results], strict=True))
    results = results[: len(request.results)]
    by_formulas = [
        place
        for place, each in enumerate(op.inputs)
        if each.name in moving and not has_gradient_kernel(request, each.name) and outputs
    ]
    known |= {"d" + name: change for name, change in moving.items()}
    terms = []
    for names in gradient_calls(op, [name for name in moving if has_gradient_kernel(request, name)]):
        tangent = request.for_op(_tangent_op(op, names), tuple(["d" + name for name in outputs]), request.dtype)
        terms.append(bind(tangent, scalars, [known.get(each.name) for each in tangent.op.inputs]))
    if by_formulas:
        formula = _formula_of(request._replace(results=tuple(outputs)), scalars, inputs, by_formulas)
        terms.append(
            jax.jvp(formula, [inputs[each] for each in by_formulas], [changes[each] for each in by_formulas])[1]
        )
    totals = {name: sum(each[1:], each[0]) for name, each in zip(outputs, zip(*terms, strict=True), strict=False)}
    zeros = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    return results, [totals.get(name, zero) for name, zero in zip(request.results, zeros, strict=True)]


_FORWARD_OF: dict[Op, Op] = {}
"""For each tangent op, the op whose tangent it is."""


@cache
def _tangent_op(forward: Op, by: tuple[str, ...]) -> Op:
    """The JVP as an op: it takes the gradient op's saved arrays and the tangents of the inputs named in `by`."""
    gradient: Any = forward.gradient
    names = tuple(["d" + name for name in by])

    def formula(rows: Rows, **inputs: Any) -> dict[str, Any]:
        def gradient_formula(upstreams: dict[str, Any]) -> list[Any]:
            arguments = {each.name: (inputs | upstreams).get(each.name) for each in gradient.inputs}
            request = rows.request.for_op(gradient, names, rows.request.dtype)
            values = gradient.formula(Rows(FRAMEWORK, request, rows.scalars, arguments, None), **arguments)
            return [values[name] for name in names]

        # The gradient op is linear in the upstream gradients, so its VJP at any point, here 0, is its transpose.
        result_shapes = shapes.result_shapes(rows.request, shapes.shapes_of(list(inputs.values())))
        zeros = {name: jnp.zeros_like(inputs[names[0]], rows.dtype, shape) for name, shape in result_shapes.items()}
        values, transpose = jax.vjp(gradient_formula, zeros)
        return transpose(
            [inputs[name].astype(each.dtype) + jnp.zeros_like(each) for name, each in zip(names, values, strict=True)]
        )[0]

    def result_shapes(request: Request, input_shapes: dict[str, Shape]) -> dict[str, Shape]:
        # Under vmap the tangents may be the only inputs that have the batch axis.
        given = input_shapes | {
            name: tuple(map(max, input_shapes["d" + name], input_shapes.get(name, input_shapes["d" + name])))
            for name in by
        }
        return {"d" + name: shape for name, shape in forward.result_shapes(request._replace(op=forward), given).items()}  # type: ignore[misc]

    op = Op(
        f"{forward.name}_tangent",
        inputs=(
            *[each for each in gradient.inputs if not each.linear],
            *[Operand(name, linear=True) for name in names],
        ),
        outputs=tuple([each._replace(name="d" + each.name) for each in forward.outputs]),
        scalars=forward.scalars,
        options=forward.options,
        formula=formula,
        kernel=None,
        result_shapes=forward.result_shapes and result_shapes,
    )
    _FORWARD_OF[op] = forward
    return op


def _transpose(upstreams: Any, *operands: Any, request: Request, given: tuple[bool, ...]) -> list[Any]:
    scalars, *inputs = _spread(operands, given)
    places = [place for place, each in enumerate(inputs) if ad.is_undefined_primal(each)]
    if request.op in _FORWARD_OF:
        known = {operand.name: each for operand, each in zip(request.op.inputs, inputs, strict=True)}
        nonzero = {
            name: each for name, each in zip(request.results, upstreams, strict=True) if not isinstance(each, ad.Zero)
        }
        avals = {request.op.inputs[place].name.removeprefix("d"): inputs[place].aval for place in places}
        wanted = {name: (aval.shape, aval.dtype) for name, aval in avals.items() if nonzero}
        found = input_gradients(
            FRAMEWORK, bind, request._replace(op=_FORWARD_OF[request.op]), scalars, known | nonzero, wanted
        )
        gradients = [found.get(name) for name in avals]
    else:  # A gradient op, under `jax.linear_transpose`.
        zeros = [ad.instantiate_zeros(ad.Zero(inputs[place].aval)) for place in places]
        gradients = jax.vjp(_formula_of(request, scalars, inputs, places), *zeros)[1](
            list(map(ad.instantiate_zeros, upstreams))
        )
    by_place = dict(zip(places, gradients, strict=True))
    return [by_place.get(place - 1) for place, is_given in enumerate(given) if is_given]


def lower_to(how: Callable[..., list[Any]], platform: str | None) -> None:
    mlir.register_lowering(ROWS, mlir.lower_fun(partial(_lowered, how)), platform=platform)


ROWS = Primitive("halfmax")
ROWS.multiple_results = True
ROWS.def_impl(_eagerly)
ROWS.def_abstract_eval(_abstract)
ad.primitive_jvps[ROWS] = _jvp
ad.primitive_transposes[ROWS] = _transpose
batching.primitive_batchers[ROWS] = _batch
lower_to(by_formula, None)
lower_to(by_kernel, "cpu")
