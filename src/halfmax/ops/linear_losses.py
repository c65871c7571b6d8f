"""An output layer fused with its loss: the public functions and their declarations. `linear_blocks` computes them."""

from dataclasses import replace
from typing import Any, NamedTuple

from halfmax.core import loss_arguments
from halfmax.core.arguments import Shape
from halfmax.core.array_types import ArrayT, Numbers, Reduction
from halfmax.core.declaration import Op, Operand, declare
from halfmax.core.loss_arguments import LossOptions
from halfmax.core.scalars import Scalars
from halfmax.frontends import frontend_for
from halfmax.frontends.symbolic import traceable
from halfmax.ops import linear_blocks
from halfmax.ops.cross_entropy import LOSSES, OUTPUT_OF_REDUCTION
from halfmax.ops.linear import as_one_row, check_shapes
from halfmax.ops.linear_blocks import LAYER
from halfmax.ops.row_losses import INDEX, WEIGHT, per_row


@traceable
def linear_cross_entropy(
    hidden: ArrayT | Numbers,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> ArrayT:
    """`cross_entropy` of the logits `hidden @ linear_weight.T + linear_bias`, which never exist whole.

    The logits are made in float32, a block of rows at a time, and ignored rows are skipped. Gradients are summed in
    float32 and rounded once.

    Args:
        hidden: Of shape (..., size).
        linear_weight: Of shape (classes, size).
        target: Class indices, in the shape of `hidden` without its last axis.
        linear_bias: Of shape (classes,).

    The other arguments, the result's format and the errors are `cross_entropy`'s.

    >>> print(f"{hm.linear_cross_entropy(np.float16([[2, 4]]), np.float16([[2, 1], [0, 0]]), [0]):.4e}")
    3.3541e-04
    """
    options = LossOptions(ignore_index, reduction, label_smoothing, z_loss, softcap).checked()
    call = _Call(hidden, linear_weight, linear_bias, target, "target", options.ignore_index)
    if weight is not None:
        weight = call.frontend.as_floats(weight, "weight", call.hidden)
        loss_arguments.check_weight_shape(tuple(weight.shape), call.classes)
    scalars = Scalars(
        softcap=options.softcap or 0.0,
        confidence=1 - options.label_smoothing,
        smoothing=options.label_smoothing / max(call.classes, 1),
        z_loss=options.z_loss,
        ignore_index=options.ignore_index,
    )
    op = LINEAR_ROW_LOSSES if reduction == "none" else LINEAR_SUMMED_LOSSES
    return call.run(op, scalars, (OUTPUT_OF_REDUCTION[reduction],), weight if call.classes else None)[0]


@traceable
def linear_log_prob(
    hidden: ArrayT | Numbers,
    linear_weight: Any,
    index: Any,
    *,
    linear_bias: Any = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> ArrayT:
    """`log_prob` of the logits `hidden @ linear_weight.T + linear_bias`, made as in `linear_cross_entropy`.

    >>> hm.linear_log_prob(np.float16([[1, 1], [3, 4]]), np.eye(2, dtype="float16"), [1, -100]).round(3)
    array([-0.693,  0.   ], dtype=float32)
    """
    options = (temperature, softcap, ignore_index)
    return _row_losses(("log_prob",), hidden, linear_weight, linear_bias, index, *options)[0]


@traceable
def linear_log_prob_and_entropy(
    hidden: ArrayT | Numbers,
    linear_weight: Any,
    index: Any,
    *,
    linear_bias: Any = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[ArrayT, ArrayT]:
    """`linear_log_prob`, and each row's entropy from the same logits. Both are 0 for an ignored row.

    >>> hm.linear_log_prob_and_entropy([[1, 2]], np.zeros((4, 2)), [2])
    (array([-1.38629436]), array([1.38629436]))
    """
    options = (temperature, softcap, ignore_index)
    log_prob, entropy = _row_losses(("log_prob", "entropy"), hidden, linear_weight, linear_bias, index, *options)
    return log_prob, entropy


def _row_losses(
    outputs: tuple[str, ...],
    hidden: Any,
    weight: Any,
    bias: Any,
    index: Any,
    temperature: Any,
    softcap: Any,
    ignore: Any,
) -> list[Any]:
    scalars = Scalars(
        temperature=loss_arguments.divisor(temperature, "temperature"),
        softcap=0.0 if softcap is None else loss_arguments.divisor(softcap, "softcap"),
        ignore_index=loss_arguments.ignored_index(ignore),
    )
    return _Call(hidden, weight, bias, index, "index", scalars.ignore_index).run(LINEAR_ROW_LOSSES, scalars, outputs)


class _Logits(NamedTuple):
    """Stands for the logits where the indices are checked."""

    shape: Shape
    device: Any


class _Call:
    """The checked arrays of a call."""

    def __init__(self, hidden: Any, weight: Any, bias: Any, index: Any, argument: str, ignore_index: int) -> None:
        self.frontend = frontend = frontend_for(hidden)
        hidden = frontend.as_floats(hidden, "hidden", None)
        self.is_one_row = hidden.ndim < 2
        self.hidden = as_one_row(hidden, "hidden") if self.is_one_row else hidden
        weight = frontend.as_floats(weight, "linear_weight", hidden)
        bias = None if bias is None else frontend.as_floats(bias, "linear_bias", hidden)
        check_shapes(LAYER, hidden.shape, weight.shape, None if bias is None else bias.shape)
        self.classes, self.parameters = weight.shape[0], (weight, bias)
        logits = _Logits((*hidden.shape[:-1], self.classes), getattr(hidden, "device", None))
        index = frontend.as_index(index, argument, logits, hidden.ndim - 1, ignore_index)
        self.index = index[None] if self.is_one_row else index

    def run(self, op: Op, scalars: Scalars, outputs: tuple[str, ...], weight: Any = None) -> list[Any]:
        results = self.frontend.apply(op, (self.hidden, *self.parameters, weight, self.index), -1, scalars, outputs)
        return [each[0] if self.is_one_row and each.ndim else each for each in results]


_LAYER = (Operand("hidden"), Operand("linear_weight"), Operand("linear_bias", per="class", optional=True))
_ROW_OUTPUTS, _SUMMED_OUTPUTS = per_row("row_loss", "log_prob", "entropy"), LOSSES[1:]
_SCALARS = ("temperature", "softcap", "confidence", "smoothing", "z_loss", "ignore_index")

LINEAR_LOSSES_GRADIENT = declare(
    Op(
        "linear_losses_gradient",
        inputs=(
            *_LAYER,
            WEIGHT,
            INDEX._replace(kind="unchecked_index"),
            *[Operand("unit_d" + name, optional=True) for name in LAYER],
            *[
                Operand("d" + each.name, each.per, optional=True, linear=True)
                for each in _ROW_OUTPUTS + _SUMMED_OUTPUTS
            ],
        ),
        outputs=(Operand("dhidden"), *[Operand("d" + name, like=name) for name in LAYER[1:]]),
        scalars=_SCALARS,
        formula=linear_blocks.gradients,
        kernel=linear_blocks.gradients,
        result_shapes=linear_blocks.result_shapes,
    )
)
LINEAR_ROW_LOSSES = declare(
    Op(
        "linear_row_losses",
        inputs=(*_LAYER, WEIGHT, INDEX._replace(classes_of=("linear_weight", -2))),
        outputs=_ROW_OUTPUTS,
        scalars=_SCALARS,
        formula=linear_blocks.losses,
        kernel=linear_blocks.losses,
        gradient=LINEAR_LOSSES_GRADIENT,
        result_shapes=linear_blocks.result_shapes,
        widens=True,
    )
)
# The upstream gradient of a sum is one number, so its gradients can be formed while each block's logits are at hand,
# and only scaled later. That saves making the logits again, which is one product in four.
LINEAR_SUMMED_LOSSES = declare(
    replace(
        LINEAR_ROW_LOSSES,
        name="linear_summed_losses",
        outputs=_SUMMED_OUTPUTS,
        statistics=tuple([Operand("unit_d" + name, kept_for=name) for name in LAYER]),
    )
)
