"""The operators that programs exported by halfmax 0.1 call, each as a migration to today's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from halfmax.core.declaration import OPS, Request
from halfmax.core.scalars import Scalars
from halfmax.frontends.torch import operators

_ROW_OPTIONS = "str op, int[] axes, float temperature, float alpha, str dtype"
_LOSS_INPUTS = "Tensor logits, Tensor? index, Tensor? soft, Tensor? weight"
_LOSS_OPTIONS = (
    "int axis, str wanted, float temperature, float softcap, int ignore_index, float keep, float spread, str dtype"
)
_PER_ROW = ", ".join(f"Tensor? per_row_{place}" for place in range(6))
_WEIGHTED_RESULTS = {"weighted_logsumexp": "y", "weighted_log_magnitude": "log_magnitude", "weighted_sign": "sign"}


def _call(
    name: str,
    inputs: dict[str, Any],
    axes: Sequence[int],
    results: Sequence[str],
    dtype: str,
    scalars: Scalars,
    keepdims: bool,
) -> list[Tensor]:
    request = Request(OPS[name], tuple(axes), tuple(results), dtype, keepdims=keepdims)
    return operators.call(request, scalars, [inputs.get(each.name) for each in request.op.inputs])


def rows(
    first: Tensor, second: Any, mask: Any, name: str, axes: Sequence[int], temperature: float, alpha: float, dtype: str
) -> Tensor:
    """Its gradient ops took 1 / temperature as `alpha`, which today's apply themselves."""
    op = OPS["weighted_logsumexp" if name in _WEIGHTED_RESULTS else name]
    inputs = {op.inputs[0].name: first, "b": second, "dy": second, "where": mask}
    result = _WEIGHTED_RESULTS.get(name, op.outputs[0].name)
    return _call(op.name, inputs, axes, [result], dtype, Scalars(temperature, alpha), True)[0]


def scores(logits: Tensor, index: Any, soft: Any, weight: Any, axis: int, wanted: str, *options: Any) -> list[Tensor]:
    """The wanted outputs, and then their statistics."""
    inputs = {"logits": logits, "index": index, "soft": soft, "weight": weight}
    values = _row_losses(inputs, axis, wanted.split(), *options)
    return [each for name, each in values.items() if name != "mass_below"]


def score_gradient(logits: Tensor, index: Any, soft: Any, weight: Any, *arguments: Any) -> Tensor:
    """It was given the statistics and then the upstream gradients. Today's needs one more statistic for `cross`."""
    per_row, (result_dtype, axis, wanted, *options) = arguments[:6], arguments[6:]
    inputs, outputs = {"logits": logits, "index": index, "soft": soft, "weight": weight}, wanted.split()
    names = [name for name in _statistics(outputs) if name != "mass_below"] + ["d" + name for name in outputs]
    saved = dict(zip(names, per_row, strict=False))
    if "cross" in outputs:
        saved["mass_below"] = _row_losses(inputs, axis, outputs, *options)["mass_below"]
    return _call(
        "row_losses_gradient", inputs | saved, [axis], ["dlogits"], result_dtype, _scalars(*options[:5]), False
    )[0]


def _row_losses(inputs: dict[str, Any], axis: int, outputs: list[str], *options: Any) -> dict[str, Tensor]:
    name = "row_losses" + "".join(f"_with_{each}" for each in ("entropy", "cross") if each in outputs)
    results = outputs + _statistics(outputs)
    return dict(
        zip(results, _call(name, inputs, [axis], results, options[5], _scalars(*options[:5]), False), strict=True)
    )


def _statistics(outputs: list[str]) -> list[str]:
    return ["row_max", "rest"] + ["mean_depth"] * ("entropy" in outputs) + ["mass", "mass_below"] * ("cross" in outputs)


def _scalars(temperature: float, softcap: float, ignore_index: int, keep: float, spread: float) -> Scalars:
    return Scalars(temperature, softcap=softcap, confidence=keep, smoothing=spread, ignore_index=ignore_index)


MIGRATIONS = {
    f"rows(Tensor first, Tensor? second, Tensor? mask, {_ROW_OPTIONS}) -> Tensor": rows,
    f"scores({_LOSS_INPUTS}, {_LOSS_OPTIONS}) -> Tensor[]": scores,
    f"score_gradient({_LOSS_INPUTS}, {_PER_ROW}, str result_dtype, {_LOSS_OPTIONS}) -> Tensor": score_gradient,
}
