"""`x @ weight.T + bias` and its gradients, which are products of the same kind."""

import math
from dataclasses import replace
from typing import Any

from halfmax.core.arguments import Shape, format_name
from halfmax.core.array_types import ArrayT, Numbers
from halfmax.core.declaration import Op, Operand, Request, declare
from halfmax.core.formulas import Rows, evaluate
from halfmax.core.scalars import DEFAULT_SCALARS
from halfmax.core.shapes import broadcast
from halfmax.frontends import frontend_for
from halfmax.frontends.symbolic import traceable


@traceable
def linear(x: ArrayT | Numbers, weight: Any, bias: Any = None, *, dtype: Any = None) -> ArrayT:
    """x @ weight.T + bias, summed in float32 or wider and rounded once.

    Args:
        x: Of shape (..., inputs), in float16, bfloat16, float32 or float64, and in any layout.
        weight: Of shape (outputs, inputs), as in `torch.nn.Linear`. Its format may differ from x's.
        bias: Of shape (outputs,).
        dtype: The result's format. By default it is the narrowest that holds both x and `weight`.

    >>> hm.linear(np.float16([[1024, 1, -1024]]), np.float16([[64, 1, 64]]), [0.5])
    array([[1.5]], dtype=float16)
    """
    frontend = frontend_for(x)
    array: Any = x if hasattr(x, "ndim") else frontend.as_floats(x, "x", None)
    if array.ndim < 2:
        return linear(as_one_row(array, "x"), weight, bias, dtype=dtype)[0]
    y = frontend.FRAMEWORK.matrices.native_linear(array, weight, bias) if dtype is None else None
    return frontend.apply(LINEAR, (array, weight, bias), -1, DEFAULT_SCALARS, ("y",), dtype)[0] if y is None else y


def as_one_row(vector: Any, argument: str) -> Any:
    if vector.ndim == 0:
        raise ValueError(f"{argument} is 0-d; accepted: shape (..., inputs)")
    return vector[None]


def check_shapes(names: tuple[str, str, str], x: Shape, weight: Shape, bias: Shape | None) -> None:
    if len(weight) != 2 or weight[1] != x[-1]:
        raise ValueError(
            f"{names[1]} has shape {tuple(weight)}; for {names[0]} with {x[-1]} numbers a row, "
            f"it must have shape (outputs, {x[-1]})"
        )
    if bias is not None and tuple(bias) != (weight[0],):
        raise ValueError(
            f"{names[2]} has shape {tuple(bias)}; it must have one number for each row of {names[1]}, "
            f"so shape ({weight[0]},)"
        )


def product(
    rows: Rows,
    x: Any,
    weight: Any,
    bias: Any,
    dtype: str,
    transposes: tuple[str, ...] = (),
    packs: bool = False,
    out: Any = None,
) -> Any:
    """`x @ weight.T + bias` within another op, after transposing the operands named. `out` may be `bias`."""
    options = ("x" in transposes, "weight" in transposes, packs)
    request = Request(PRODUCT, (x.ndim - 1,), ("y",), dtype, options=options)
    if rows.run is None:
        return evaluate(rows.framework, request, DEFAULT_SCALARS, [x, weight, bias])[0]
    return rows.run(request, DEFAULT_SCALARS, [x, weight, bias], out)[0]


def broadcast_leading(input_shapes: dict[str, Shape], count: int) -> Shape:
    """What the inputs' first `count` axes broadcast to."""
    full = (1,) * count
    for own in input_shapes.values():
        full = broadcast(full, own[:count])
    return full


def separate_axes(request: Request, parameters: list[Shape]) -> int:
    """How many leading axes count separate layers, each with gradients of its own. Only `vmap` adds such axes."""
    varying = [axis + 1 for shape in parameters for axis, size in enumerate(shape[:-2]) if size != 1]
    return max([request.batch_axes, *varying])


def gradient_shapes(input_shapes: dict[str, Shape], separate: int, x: Shape, weight: Shape) -> tuple[Shape, ...]:
    """Of the gradients by x, the weight and the bias."""
    leading = broadcast_leading(input_shapes, separate)
    ones = (1,) * (len(x) - 2 - separate)
    return (*leading, *x[separate:]), (*leading, *ones, *weight[-2:]), (*leading, *ones, 1, weight[-2])


def as_matrices(array: Any, separate: int) -> Any:
    """The array with one axis of rows after the `separate` leading ones."""
    return array.reshape(*array.shape[:separate], math.prod(array.shape[separate:-1]), array.shape[-1])


def _is_transposed(request: Request, name: str) -> bool:
    return request.op is PRODUCT and bool(request.option("transposes_" + name))


def _result_shapes(request: Request, input_shapes: dict[str, Shape]) -> dict[str, Shape]:
    rows, columns = [input_shapes[name][-1 if _is_transposed(request, name) else -2] for name in ("x", "weight")]
    return {"y": (*broadcast_leading(input_shapes, len(input_shapes["x"]) - 2), rows, columns)}


def _product(rows: Rows, x: Any, weight: Any, bias: Any) -> dict[str, Any]:
    x = x.mT if _is_transposed(rows.request, "x") else x
    y = rows.framework.matmul(x, weight if _is_transposed(rows.request, "weight") else weight.mT, rows.dtype)
    return {"y": y if bias is None else y + rows.framework.cast(bias, rows.dtype)}


def _separate_axes(request: Request, input_shapes: dict[str, Shape]) -> int:
    return separate_axes(request, [input_shapes[name] for name in ("weight", "bias") if name in input_shapes])


def _gradient_shapes(request: Request, input_shapes: dict[str, Shape]) -> dict[str, Shape]:
    separate = _separate_axes(request, input_shapes)
    weight = input_shapes["weight"]
    shapes = gradient_shapes(input_shapes, separate, (*input_shapes["dy"][:-1], weight[-1]), weight)
    return dict(zip(("dx", "dweight", "dbias"), shapes, strict=True))


def _gradients(rows: Rows, dy: Any, x: Any, weight: Any, bias: Any) -> dict[str, Any]:
    request, values = rows.request, {}
    separate = _separate_axes(request, {name: each.shape for name, each in rows.inputs.items() if each is not None})
    new_axes = (..., *[None] * (dy.ndim - 2 - separate), slice(None), slice(None))
    if "dx" in request.results:
        values["dx"] = product(rows, dy, weight, None, request.dtype, ("weight",))
    if "dweight" in request.results:
        factors, dtype = (as_matrices(dy, separate), as_matrices(x, separate)), format_name(weight.dtype, "weight")
        values["dweight"] = product(rows, *factors, None, dtype, ("x", "weight"))[new_axes]
    if "dbias" in request.results:
        dy = as_matrices(dy, separate)
        ones = rows.xp.ones_like(rows.framework.matrices.zeros((*[1] * (separate + 1), dy.shape[-2]), dy))
        values["dbias"] = product(rows, ones, dy, None, format_name(bias.dtype, "bias"), ("weight",))[new_axes]
    return values


X, WEIGHT, BIAS = Operand("x"), Operand("weight"), Operand("bias", per="class", optional=True)

LINEAR_GRADIENT = declare(
    Op(
        "linear_gradient",
        inputs=(Operand("dy", linear=True), X._replace(optional=True, kept_for="weight"), WEIGHT, BIAS),
        outputs=(Operand("dx"), Operand("dweight", like="weight"), Operand("dbias", like="bias")),
        formula=_gradients,
        kernel=_gradients,
        result_shapes=_gradient_shapes,
    )
)
LINEAR = declare(
    Op(
        "linear",
        inputs=(X, WEIGHT, BIAS),
        outputs=(Operand("y"),),
        formula=_product,
        kernel=None,
        planner="halfmax.backends.cpu.linear.plan:make_plan",
        gradient=LINEAR_GRADIENT,
        check=lambda x, weight, bias: check_shapes(("x", "weight", "bias"), x, weight, bias),
        result_shapes=_result_shapes,
    )
)
# Transposing is an option and not a view, since XLA would copy the array. With `packs`, the kernel sums in the same
# order for any number of rows.
PRODUCT = declare(
    replace(
        LINEAR,
        name="linear_product",
        inputs=(X, WEIGHT, BIAS._replace(per="element")),
        options=("transposes_x", "transposes_weight", "packs"),
        gradient=None,
        check=None,
    )
)
