"""The losses for PyTorch logits that are sharded by class over a `torch.distributed` group.

Rank r holds the r-th stretch of the classes, for all the rows. Class indices count over all classes and, like
`weight`, are passed whole on every rank; probabilities are sharded like the logits. Each function makes two
small all-gathers, and its gradient none. Every rank gets the same bits, and the same errors.

Beside the arguments of their namesakes in `halfmax`, they take:

    group: The process group. By default, all ranks.
    shard_sizes: How many classes each rank holds, which may be none. By default all hold equally many.
"""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

from halfmax.core import loss_arguments
from halfmax.core.arguments import alias, as_integer
from halfmax.core.array_types import Reduction
from halfmax.core.extras import import_extra
from halfmax.core.loss_arguments import LossOptions
from halfmax.ops.cross_entropy import LossCall
from halfmax.ops.row_losses import row_losses

torch = import_extra("torch", "torch")


def cross_entropy(
    logits: Any,
    target: Any,
    axis: int = -1,
    *,
    group: Any = None,
    shard_sizes: Sequence[int] | None = None,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    dim: int | EllipsisType = ...,
) -> Any:
    """`halfmax.cross_entropy` over all the ranks' classes. Label smoothing spreads over them all."""
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    shards = _shards(logits, axis, group, shard_sizes, weight)
    options = LossOptions(ignore_index, reduction, label_smoothing, z_loss, softcap)
    return LossCall(shards, logits, target, axis, weight, options, sum(shards.sizes)).loss()[0]


def log_prob(logits: Any, index: Any, axis: int = -1, **options: Any) -> Any:
    """`halfmax.log_prob` over all the ranks' classes."""
    return _row_losses(("log_prob",), logits, index, axis, **options)[0]


def entropy(logits: Any, axis: int = -1, **options: Any) -> Any:
    """`halfmax.entropy` over all the ranks' classes."""
    return _row_losses(("entropy",), logits, None, axis, **options)[0]


def log_prob_and_entropy(logits: Any, index: Any, axis: int = -1, **options: Any) -> tuple[Any, Any]:
    """`halfmax.log_prob_and_entropy` over all the ranks' classes."""
    return _row_losses(("log_prob", "entropy"), logits, index, axis, **options)


def _row_losses(
    wanted: tuple[str, ...],
    logits: Any,
    index: Any,
    axis: int,
    *,
    group: Any = None,
    shard_sizes: Sequence[int] | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    dim: int | EllipsisType = ...,
) -> Any:
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    shards = _shards(logits, axis, group, shard_sizes, None)
    return row_losses(shards, wanted, logits, index, axis, temperature, softcap, ignore_index)


def _shards(logits: Any, axis: Any, group: Any, sizes: Any, weight: Any) -> Any:
    """Only mistakes that every rank can see raise here. Otherwise the ranks that saw none would wait for ever."""
    from halfmax.frontends.torch.sharded import Shards

    if not isinstance(logits, torch.Tensor):
        raise TypeError(f"logits is a {type(logits).__name__}; accepted: a PyTorch tensor")
    ranks, rank = torch.distributed.get_world_size(group), torch.distributed.get_rank(group)
    if rank < 0:
        raise ValueError("group does not include this process")
    if sizes is None:
        width = logits.shape[loss_arguments.class_axis(axis, logits.ndim)]
        if weight is not None and loss_arguments.rank_of(weight, "weight") == 1:
            width, left_over = divmod(len(weight), ranks)
            if left_over:
                raise ValueError(
                    f"weight has {len(weight)} classes, which {ranks} ranks cannot share equally; pass shard_sizes"
                )
        return Shards(group, (width,) * ranks, rank)
    whole = [as_integer(each) for each in sizes] if hasattr(sizes, "__iter__") else []
    counts = tuple(each for each in whole if each is not None and each >= 0)
    if not len(counts) == len(whole) == ranks:
        raise ValueError(f"shard_sizes is {sizes!r}; accepted: a count of classes for each of the {ranks} ranks")
    return Shards(group, counts, rank)
