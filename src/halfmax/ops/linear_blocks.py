"""The fused losses, a block of rows at a time. The same code is their kernel and their formula.

    logits   = hidden @ linear_weight.T + linear_bias       in float32 or wider
    dlogits  = the loss kernels' gradient                   written over the logits
    dhidden  = dlogits @ linear_weight
    dlinear_weight += dlogits.T @ hidden                    in place, and rounded after the last block

A *unit* gradient is that for an upstream gradient of 1, not yet rounded.
"""

import math
from collections.abc import Sequence
from typing import Any

from halfmax.core.arguments import Shape, format_name
from halfmax.core.declaration import Op, Request
from halfmax.core.formulas import Rows, evaluate
from halfmax.ops.cross_entropy import CROSS_ENTROPY
from halfmax.ops.linear import broadcast_leading, gradient_shapes, product, separate_axes
from halfmax.ops.row_losses import ROW_LOSSES, ROW_LOSSES_WITH_ENTROPY

LAYER = ("hidden", "linear_weight", "linear_bias")

BLOCK_BYTES = 160 << 20
"""The most memory for one block. Every block reads the weights and their gradient again, so larger ones are faster."""
FORMULA_TEMPORARIES = 8
"""About how many arrays of the logits' size the losses' formulas hold at once."""


def result_shapes(request: Request, input_shapes: dict[str, Shape]) -> dict[str, Shape]:
    hidden, separate = input_shapes["hidden"], _separate_axes(request, input_shapes)
    gradients = gradient_shapes(input_shapes, separate, hidden, input_shapes["linear_weight"])
    leading = broadcast_leading(input_shapes, separate)
    return {
        **dict.fromkeys(("row_loss", "log_prob", "entropy"), (*leading, *hidden[separate:-1], 1)),
        **dict.fromkeys(("total_loss", "mean_loss"), (*leading, *[1] * (len(hidden) - separate))),
        **{prefix + name: shape for name, shape in zip(LAYER, gradients, strict=True) for prefix in ("d", "unit_d")},
    }


def losses(rows: Rows, **inputs: Any) -> dict[str, Any]:
    output = rows.request.results[0]
    layer = _Layer(rows, output)
    if rows.request.op.result(output).per == "row":
        return layer.run(rows.request.results, {}, {})
    count = layer.divisor()
    kept = [name for name in LAYER if "unit_d" + name in rows.request.results and rows.run is not None]
    values = layer.run(("row_loss",), {"drow_loss": 1 / count} if kept else {}, dict.fromkeys(kept, layer.wide))
    # The mean of huge losses may be finite where their sum is not, so they are scaled down before they are added.
    shrink = 1 / max(layer.row_count, 1) if layer.is_mean else 1.0
    total = rows.framework.sum(rows.framework.cast(values["row_loss"], rows.widest) * shrink, layer.row_axes)
    return {output: total / count / shrink, **{"unit_d" + name: values["d" + name] for name in kept}}


def gradients(rows: Rows, **inputs: Any) -> dict[str, Any]:
    framework, request = rows.framework, rows.request
    wanted = {
        name: request.dtype if name == "hidden" else format_name(inputs[name].dtype, name)
        for name in LAYER
        if "d" + name in request.results
    }
    upstreams = {each.name: inputs[each.name] for each in request.op.inputs if each.linear}
    upstreams = {name: each for name, each in upstreams.items() if each is not None}
    outputs = tuple([name.removeprefix("d") for name in upstreams])
    layer = _Layer(rows, outputs[0])
    if outputs[0] in ("total_loss", "mean_loss"):
        (upstream,) = upstreams.values()
        if rows.run is not None and all([inputs["unit_d" + name] is not None for name in wanted]):
            return {"d" + name: layer.scaled(inputs["unit_d" + name], upstream, wanted[name]) for name in wanted}
        upstreams = {"drow_loss": framework.cast(upstream, rows.widest) / layer.divisor()}
        outputs = ("row_loss",)
    return layer.run(outputs, upstreams, wanted)


def _separate_axes(request: Request, input_shapes: dict[str, Shape]) -> int:
    parameters = ("linear_weight", "linear_bias", "weight")
    return separate_axes(request, [input_shapes[name] for name in parameters if name in input_shapes])


class _Layer:
    """A call's parameters, with the shapes that suit a block: the separate axes, and then two."""

    def __init__(self, rows: Rows, output: str) -> None:
        self.is_mean = output == "mean_loss"
        self.rows, self.hidden, self.index = rows, rows.inputs["hidden"], rows.inputs["index"]
        input_shapes = {name: each.shape for name, each in rows.inputs.items() if each is not None}
        self.separate = separate = _separate_axes(rows.request, input_shapes)
        self.batch = math.prod(broadcast_leading(input_shapes, separate))
        self.row_axes = tuple(range(separate, self.hidden.ndim))
        self.row_count = math.prod(self.hidden.shape[separate:-1])
        self.wide = "float32" if rows.dtype == rows.xp.float32 else "float64"
        self.linear_weight, self.linear_bias, self.weight = [
            None if each is None else each.reshape(*each.shape[:separate], *each.shape[-2:])
            for each in [rows.inputs[name] for name in ("linear_weight", "linear_bias", "weight")]
        ]
        if rows.run is None:
            # If the formula is differentiated, each block adds to the gradients of these, which must not be 16-bit.
            self.linear_weight, self.linear_bias, self.weight = [
                each if each is None or each.dtype.itemsize > 2 else rows.framework.cast(each, rows.dtype)
                for each in (self.linear_weight, self.linear_bias, self.weight)
            ]
        if self.weight is not None and self.is_mean and not rows.uses("z_loss"):
            # Such a mean does not depend on the weights' scale, so it is chosen to keep each row's loss in range.
            xp, weight = rows.xp, rows.framework.cast(self.weight, rows.widest)
            largest = rows.framework.max(xp.abs(rows.framework.stop_gradient(weight)), (separate + 1,))
            self.weight = weight / xp.where(xp.isfinite(largest) & (largest > 0), largest, 1.0)

    def divisor(self) -> Any:
        """What the sum of the rows' losses is divided by."""
        rows, xp, framework = self.rows, self.rows.xp, self.rows.framework
        if not self.is_mean:
            return 1.0
        shares = framework.cast(self.index != rows.scalars.ignore_index, rows.widest)
        if self.weight is not None:
            index = xp.clip(self.index, 0, self.weight.shape[-1] - 1)
            picked = framework.take_along_axis(self._aligned(self.weight), index, index.ndim - 1)
            shares = xp.where(shares > 0, framework.cast(picked, rows.widest), 0.0)
        return framework.sum(shares, self.row_axes)

    def scaled(self, values: Any, factor: Any, dtype: str) -> Any:
        """factor * values, rounded to `dtype`. As a matrix product with one term a sum, it needs no temporary."""
        leading, own = values.shape[: self.separate], values.shape[self.separate :]
        factor, row = factor.reshape(*factor.shape[: self.separate], 1, 1), values.reshape(*leading, 1, math.prod(own))
        result = product(self.rows, factor, row, None, dtype, ("weight",))
        return result.reshape(*result.shape[:-2], *own)

    def run(self, outputs: tuple[str, ...], upstreams: dict[str, Any], wanted: dict[str, str]) -> dict[str, Any]:
        """Each row's outputs and, given their upstream gradients, the gradients by the `wanted` inputs.

        That by `hidden` has the format that `wanted` gives it. The others are not yet rounded.
        """
        rows, xp = self.rows, self.rows.xp
        is_counted = self.index != rows.scalars.ignore_index
        columns = [each + xp.zeros_like(self.index, dtype=rows.dtype) for each in upstreams.values()]

        def step(block: Sequence[Any], totals: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
            hidden, index, is_counted, *columns = block
            # An ignored row may hold NaN, which would reach the weight's gradient even with a factor of 0.
            hidden = xp.where(is_counted, hidden, xp.zeros_like(hidden))
            index = xp.where(is_counted, index, rows.scalars.ignore_index)
            values, dlogits = self._losses(hidden, index, outputs, dict(zip(upstreams, columns, strict=True)))
            if "hidden" in wanted:
                values["dhidden"] = product(
                    rows, dlogits, self.linear_weight, None, wanted["hidden"], ("weight",), True
                )
            sums = {}
            if "linear_weight" in wanted:
                total = totals.get("dlinear_weight")
                sums["dlinear_weight"] = product(rows, dlogits, hidden, total, self.wide, ("x", "weight"), True, total)
            if "linear_bias" in wanted:
                sums["dlinear_bias"] = rows.framework.sum(dlogits, (self.separate,)) + totals.get("dlinear_bias", 0.0)
            return values, sums

        # Skipping rows makes shapes depend on values, which a transform of the formula, or a batch, cannot follow.
        is_wanted = is_counted[..., 0] if rows.run is not None and self.separate == 0 else None
        arrays = [self.hidden, self.index, is_counted, *columns]
        values, sums = rows.framework.matrices.map_rows(step, arrays, self.separate, self._block_rows(), is_wanted)
        return values | {name: self._aligned(each) for name, each in sums.items()}

    def _losses(self, hidden: Any, index: Any, outputs: tuple[str, ...], upstreams: dict[str, Any]) -> tuple[Any, Any]:
        """A block's outputs, and the gradient by its logits if there are upstream gradients."""
        op: Any = CROSS_ENTROPY if "row_loss" in outputs else ROW_LOSSES
        statistics = ("row_max", "rest", *(("mass", "mass_below") if self.rows.uses("smoothing") else ()))
        if "entropy" in outputs:
            op, statistics = ROW_LOSSES_WITH_ENTROPY, (*statistics, "mean_depth")
        logits = product(self.rows, hidden, self.linear_weight, self.linear_bias, self.wide, (), True)
        known = {"logits": logits, "index": index, "weight": self.weight}
        known |= self._call(op, (*outputs, *statistics), known, self.rows.run)
        values = {name: known[name] for name in outputs}
        if not upstreams:
            return values, None
        run = self._over_the_logits if self.rows.run is not None and self.separate == 0 else self.rows.run
        return values, self._call(op.gradient, ("dlogits",), known | upstreams, run)["dlogits"]

    def _call(self, op: Op, results: tuple[str, ...], known: dict[str, Any], run: Any) -> dict[str, Any]:
        rows, inputs = self.rows, [known.get(each.name) for each in op.inputs]
        request = rows.request.for_op(op, results, self.wide)
        request = request._replace(axes=(self.separate + 1,), keepdims=True, batch_axes=self.separate)
        if run is None or callable(op.kernel):
            return dict(zip(results, evaluate(rows.framework, request, rows.scalars, inputs, run), strict=True))
        return dict(zip(results, run(request, rows.scalars, inputs), strict=True))

    def _over_the_logits(self, request: Request, scalars: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        run: Any = self.rows.run
        return run(request, scalars, inputs, inputs[0])

    def _block_rows(self) -> int:
        classes, size = self.rows.inputs["linear_weight"].shape[-2:]
        copies = FORMULA_TEMPORARIES if self.rows.run is None else 2 if self.separate else 1
        # Beside its logits, a row has a few copies of its hidden state, and its statistics.
        row_bytes = (copies * classes + 4 * size + 64) * (4 if self.wide == "float32" else 8)
        return max(1, BLOCK_BYTES // (row_bytes * max(self.batch, 1)))

    def _aligned(self, parameter: Any) -> Any:
        """With the axes back that `__init__` removed."""
        return parameter[(..., *[None] * (len(self.row_axes) - 2), slice(None), slice(None))]
