"""The losses for logits whose classes are shared out among the ranks of a process group.

Each rank runs the row kernel on its own classes. An all-gather then gives every rank the same few numbers a row, and
each merges them in the same way. With the merged statistics the gradient is local.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from halfmax.core import formulas, loss_arguments, shapes
from halfmax.core.declaration import Op, Request
from halfmax.core.scalars import Scalars
from halfmax.frontends.derivatives import input_gradients
from halfmax.frontends.requests import checked_request
from halfmax.frontends.torch import conversions, launch
from halfmax.frontends.torch.autograd import wants_gradient

IGNORED, ELSEWHERE = -1, -2
"""Local indices: for an ignored row, and for a target that another rank holds."""


@dataclass(frozen=True)
class Shards:
    """A front end for the ops whose inputs are (logits, soft, weight, index)."""

    group: Any
    sizes: tuple[int, ...]
    rank: int

    FRAMEWORK = launch.FRAMEWORK
    as_floats, as_index = staticmethod(conversions.as_floats), staticmethod(conversions.as_index)

    @torch.compiler.disable
    def apply(
        self, op: Op, inputs: Any, axis: int, scalars: Scalars, results: tuple[str, ...], dtype: Any = None
    ) -> Any:
        if not launch.has_kernels(inputs[0]):
            raise ValueError(f"logits are on {inputs[0].device}; sharded losses need a device with kernels")
        if wants_gradient(inputs[1:]):
            raise ValueError("target or weight requires a gradient; sharded losses have one only for the logits")
        described = tuple([None if each is None else (each.shape, each.dtype) for each in inputs])
        return _Sharded.apply(
            checked_request(op, described, axis, scalars, results, dtype, None, False), scalars, self, *inputs
        )

    @staticmethod
    def serves(op: Op) -> bool:
        return [each.name for each in op.inputs[:4]] == ["logits", "soft", "weight", "index"]

    def run(self, request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[Tensor]:
        """A row kernel over all the ranks' classes, on arguments that are known to agree between the ranks."""
        if request.op.has_sums:
            return _row_losses(request, scalars, self, inputs, inputs[0].new_zeros((), dtype=torch.bool))
        return launch.unchecked(request, *self.local(request, scalars, inputs))

    def local(self, request: Request, scalars: Scalars, inputs: Sequence[Any]) -> tuple[Scalars, list[Any]]:
        """A row kernel's scalars and inputs, with this rank's weights, and indices counted from its first class."""
        logits, soft, weight, index, *others = shapes.aligned(request, inputs)
        start, width = sum(self.sizes[: self.rank]), self.sizes[self.rank]
        if weight is not None:
            weight = weight.narrow(request.axes[0], start, width)
        if index is not None:
            own = torch.where((start <= index) & (index < start + width), index - start, ELSEWHERE)
            index = torch.where(index == scalars.ignore_index, IGNORED, own)
        return scalars._replace(ignore_index=IGNORED), [logits, soft, weight, index, *others]


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, scalars: Scalars, shards: Shards, *inputs: Any) -> Any:
        disagree = _ranks_disagree(request, scalars, shards, inputs)

        def run(inner: Request, _: Scalars, arrays: Sequence[Any]) -> list[Tensor]:
            return _row_losses(inner, scalars, shards, arrays, disagree)

        results = _through(run, request, scalars, inputs)
        names = [each.name for each in request.op.inputs] + list(request.results)
        ctx.call = request, scalars, shards, names
        ctx.mark_non_differentiable(
            *[
                each
                for name, each in zip(request.results, results, strict=True)
                if request.op.result(name) in request.op.statistics
            ]
        )
        ctx.save_for_backward(*inputs, *results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        return None, None, None, _Gradient.apply(ctx.call, *ctx.saved_tensors, *upstreams), None, None, None


class _Gradient(torch.autograd.Function):
    """A Function of its own so that a second derivative raises. With `once_differentiable` it could pass as zero."""

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Any) -> Tensor:
        request, scalars, shards, names = call
        known, logits = dict(zip(names + ["d" + name for name in request.results], tensors, strict=True)), tensors[0]
        if logits.numel() == 0:
            return torch.empty_like(logits)
        wanted = {"logits": (logits.shape, logits.dtype)}
        run = partial(_through, shards.run)
        return input_gradients(launch.FRAMEWORK, run, request, scalars, known, wanted)["logits"]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        raise RuntimeError("sharded losses have no second derivative; gather the logits and use halfmax's own loss")


def _through(run: formulas.Runner, request: Request, scalars: Scalars, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """An op's results, with `run` in place of each row kernel."""
    if callable(request.op.kernel):
        return formulas.evaluate(launch.FRAMEWORK, request, scalars, inputs, run)
    return run(request, scalars, inputs)


def _gathered(shards: Shards, own: Tensor) -> Tensor:
    """Every rank's tensor, along a new first axis."""
    everyones = own.new_empty(len(shards.sizes), *own.shape)
    torch.distributed.all_gather(list(everyones), own.contiguous(), group=shards.group)
    return everyones


def _ranks_disagree(request: Request, scalars: Scalars, shards: Shards, inputs: Sequence[Any]) -> Tensor:
    """Compare the ranks' arguments in a message of fixed size, before any whose size could differ between them.

    On the CPU a difference raises. On a GPU that would wait for the device, so the caller gives NaN instead.
    """
    logits, soft, weight, _ = inputs
    rows = shapes.without_axes(logits.shape, request.axes)
    options = repr((request.op, request.results, request.dtype, scalars._replace(smoothing=0.0), soft is None))
    checksum = logits.new_zeros((), dtype=torch.int64)
    if weight is not None:  # Integer sums wrap round, and so are exact in any order.
        halves = weight.double().contiguous().view(torch.int32).long()
        checksum = (halves * torch.arange(1, len(halves) + 1, device=logits.device)).sum() + 1
    digests = [zlib.crc32(repr(each).encode()) for each in (rows, options, shards.sizes)]
    own = torch.stack([*[checksum.new_full((), each) for each in (logits.shape[request.axes[0]], *digests)], checksum])
    everyones = _gathered(shards, own)
    widths, differ = everyones[:, 0], (everyones != everyones[0]).any(0)[1:]
    has_wrong_width = torch.stack([width != size for width, size in zip(widths, shards.sizes, strict=True)]).any()
    if logits.is_cpu:
        if differ[2] or has_wrong_width:
            raise ValueError(f"the ranks hold {widths.tolist()} classes; pass that list as shard_sizes on every rank")
        causes = (
            "shapes of rows",
            "formats, temperature, softcap, label_smoothing, z_loss, reduction or ignore_index",
            "",
            "weight",
        )
        for cause, differs in zip(causes, differ, strict=True):
            if differs:
                raise ValueError(f"the ranks were given different {cause}")
    return differ.any() | has_wrong_width


def _row_losses(
    request: Request, scalars: Scalars, shards: Shards, inputs: Sequence[Any], disagree: Tensor
) -> list[Tensor]:
    """A row kernel's results over all the ranks' classes."""
    index = shapes.aligned(request, inputs)[3]
    own = _own_numbers(request, scalars, shards, inputs) | ({} if index is None else {"index": index})
    tables = _gathered(shards, torch.stack([each.double() for each in own.values()]))
    everyones = dict(zip(own, tables.unbind(1), strict=True))
    is_faulty = disagree if index is None else disagree | _has_bad_index(request, scalars, shards, everyones["index"])
    merged = _merged(scalars, shards, everyones, is_faulty)
    dtype, dropped = getattr(torch, request.dtype), () if request.keepdims else request.axes
    return [shapes.squeezed(merged[name].to(dtype), dropped) for name in request.results]


def _own_numbers(request: Request, scalars: Scalars, shards: Shards, inputs: Sequence[Any]) -> dict[str, Tensor]:
    """The results for this rank's classes alone. Class 0 stands in for a target that is elsewhere."""
    halved = {"log_prob": "half_log_prob", "entropy": "mean_depth", "logsumexp": "rest"}
    names = tuple(dict.fromkeys([halved.get(name, name) for name in request.results]))
    logits, width = inputs[0], shards.sizes[shards.rank]
    if width == 0 or logits.shape[request.axes[0]] != width:
        zeros = logits.new_zeros(shapes.aligned_result_shape(request, "rest", logits.shape), dtype=torch.float64)
        return {**dict.fromkeys(names, zeros), "row_max": zeros - math.inf}
    scalars, (logits, soft, weight, index) = shards.local(request, scalars, inputs)
    index = None if index is None else torch.where(index == ELSEWHERE, 0, index)
    values = launch.unchecked(request._replace(results=names, keepdims=True), scalars, [logits, soft, weight, index])
    return dict(zip(names, values, strict=True))


def _has_bad_index(request: Request, scalars: Scalars, shards: Shards, indices: Tensor) -> Tensor:
    """Raises on the CPU. On a GPU it gives the rows that must be NaN."""
    classes = sum(shards.sizes)
    if indices.is_cpu:
        for index in indices:
            loss_arguments.check_index_range(index.squeeze(request.axes).long().numpy(), classes, scalars.ignore_index)
        if (indices != indices[0]).any():
            raise ValueError("the ranks were given different targets; each needs them all, numbered over all classes")
    is_stray = ((indices < 0) | (indices >= classes)) & (indices != scalars.ignore_index)
    return (is_stray | (indices != indices[0])).any(0)


def _merged(scalars: Scalars, shards: Shards, everyones: dict[str, Tensor], is_faulty: Tensor) -> dict[str, Tensor]:
    """The online softmax merge: each rank's sums are rescaled from its own maximum to the row's."""
    maxima, rests, temperature = everyones["row_max"], everyones["rest"], scalars.temperature
    row_max, winner = maxima.max(0)
    half_gaps, scales = _half_gaps_and_exponentials(maxima, row_max, temperature)
    ranks = torch.arange(len(maxima), device=maxima.device).reshape(-1, *[1] * row_max.ndim)
    rest = (scales * (rests + (ranks != winner))).sum(0) if sum(shards.sizes) else torch.zeros_like(row_max)
    rest = torch.where(is_faulty, math.nan, rest)
    log_sum = rest.log1p()
    half_log_shares = half_gaps + (rests.log1p() - log_sum) / 2  # Of each rank's share of the probability.

    def over_ranks(terms: Tensor, where_all_masked: Any) -> Tensor:
        """Sum over the ranks. A shard that is all -inf has NaN terms, which `where_all_masked` replaces."""
        return torch.where(maxima == -math.inf, where_all_masked, terms).sum(0) + 0 * log_sum

    merged = {"row_max": row_max, "rest": rest, "logsumexp": row_max / temperature + log_sum}
    if "half_log_prob" in everyones:
        owner = sum([everyones["index"] >= sum(shards.sizes[: rank + 1]) for rank in range(len(shards.sizes))])
        halves = torch.where(ranks == owner, everyones["half_log_prob"] + half_log_shares, 0.0)
        merged["half_log_prob"] = over_ranks(halves, torch.where(ranks == owner, -math.inf, 0.0))
        merged["log_prob"] = 2 * merged["half_log_prob"]
    if "mean_depth" in everyones:
        depths = torch.where(scales == 0, 0.0, scales * (1 + rests) * (everyones["mean_depth"] - 2 * half_gaps))
        merged["mean_depth"] = over_ranks(depths, 0.0) / (1 + rest)
        merged["entropy"] = log_sum + merged["mean_depth"]
    if "half_cross" in everyones:
        masses = everyones["mass"]
        merged["mass"] = masses.sum(0)
        merged["mass_below"] = torch.where(maxima == row_max, everyones["mass_below"], masses).sum(0)
        halves = everyones["half_cross"] + torch.where(masses == 0, 0.0, masses * half_log_shares)
        merged["half_cross"] = over_ranks(halves, torch.where(masses == 0, 0.0, -math.inf))
    if "index" not in everyones:
        return merged
    is_ignored = (everyones["index"] == scalars.ignore_index).all(0)
    return {name: torch.where(is_ignored, 0.0, each) for name, each in merged.items()}


def _half_gaps_and_exponentials(maxima: Tensor, row_max: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Half of (maxima - row_max) / temperature, which cannot overflow; and the exponential of the whole.

    The subtraction's rounding error is found by Knuth's two-sum, and put back to first order.
    """
    maxima, row_max = maxima / 2, row_max / 2
    gaps = maxima - row_max
    from_row_max = gaps - maxima
    lost = ((maxima - (gaps - from_row_max)) - (row_max + from_row_max)).nan_to_num(0.0, 0.0, 0.0)
    scales = (gaps / (temperature / 2)).exp()
    return gaps / temperature, scales + torch.where(scales == 0, 0.0, scales * lost / (temperature / 2))
