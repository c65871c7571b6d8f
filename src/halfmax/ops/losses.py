"""The public losses."""

from types import EllipsisType
from typing import Any

from halfmax.core.arguments import alias
from halfmax.core.loss_arguments import LossOptions
from halfmax.frontends import losses, scorer_for


def cross_entropy(
    logits: Any,
    target: Any,
    axis: int = -1,
    *,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    dim: int | EllipsisType = ...,
) -> Any:
    """The cross-entropy of softmax(logits) against `target`, with no temporary of the logits' size.

    Args:
        logits: float16, bfloat16, float32 or float64, in any layout. They are never written.
        target: Class indices of any integer type, in the logits' shape without `axis`; or probabilities, in the
            logits' shape.
        axis: The classes' axis. It is the last by default, where PyTorch's is the second. `dim` is another name.
        weight: One number for each class. With class indices, the mean divides by the targets' total weight.
        ignore_index: A row with this target adds nothing and gets a zero gradient, whatever it holds.
        reduction: "mean", "sum", or "none" for one loss a row.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp**2` to each counted row.
        softcap: First maps the logits to `softcap * tanh(logits / softcap)`.

    Returns:
        float32, or float64 for float64 logits. The mean over no counted rows is NaN.

    Raises:
        IndexError: for a class index out of range. On a GPU or under `jax.jit`, that row's loss is NaN instead.
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    options = LossOptions(ignore_index, reduction, label_smoothing, z_loss, softcap)
    return losses.cross_entropy(scorer_for(logits), logits, target, axis, weight, options, None)


def cross_entropy_and_grad(
    logits: Any,
    target: Any,
    axis: int = -1,
    *,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    grad_scale: Any = 1.0,
    grad_dtype: Any = None,
    dim: int | EllipsisType = ...,
) -> tuple[Any, Any]:
    """`cross_entropy`, and `grad_scale` times its gradient by the logits, with no need for autograd.

    The gradient is scaled before its one rounding to `grad_dtype`, by default the logits' format. With
    `reduction="none"` each row gets the gradient of its own loss, and `grad_scale` may hold one number a row.
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    options = LossOptions(ignore_index, reduction, label_smoothing, z_loss, softcap)
    return losses.cross_entropy(scorer_for(logits), logits, target, axis, weight, options, (grad_scale, grad_dtype))


def log_prob(
    logits: Any,
    index: Any,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    dim: int | EllipsisType = ...,
) -> Any:
    """log_softmax(logits / temperature) at each row's `index`, and 0 where that is `ignore_index`.

    `softcap` applies before `temperature`. The other arguments, the formats and the errors are `cross_entropy`'s.
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    return losses.scores(scorer_for(logits), ("log_prob",), logits, index, axis, temperature, softcap, ignore_index)[0]


def entropy(
    logits: Any,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    dim: int | EllipsisType = ...,
) -> Any:
    """-sum(p * log(p)) for p = softmax(logits / temperature), in nats. A class at -inf adds nothing."""
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    return losses.scores(scorer_for(logits), ("entropy",), logits, None, axis, temperature, softcap, -100)[0]


def log_prob_and_entropy(
    logits: Any,
    index: Any,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    dim: int | EllipsisType = ...,
) -> tuple[Any, Any]:
    """`log_prob` and `entropy` from one reading of the logits. Both are 0 for an ignored row."""
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    wanted = ("log_prob", "entropy")
    return losses.scores(scorer_for(logits), wanted, logits, index, axis, temperature, softcap, ignore_index)
