"""`halfmax.scores` for logits whose classes are shared out among the ranks of a process group.

Each rank scores its own classes. One all-gather then gives every rank the same few numbers a row, and each merges
them in the same way. With the merged statistics the gradient is local.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from halfmax.core import loss_arguments
from halfmax.core.old_scores import ScoreRequest
from halfmax.frontends.losses import Inputs
from halfmax.frontends.requests import format_name
from halfmax.frontends.torch import scores as local
from halfmax.frontends.torch.score_operators import compute_gradient, compute_scores

IGNORED, ELSEWHERE = -1, -2
"""Local indices."""


@dataclass(frozen=True)
class Shards:
    """A `losses.Scorer`, but for `gradient`."""

    group: Any
    sizes: tuple[int, ...]
    rank: int

    FRAMEWORK = local.FRAMEWORK
    as_floats, as_index = staticmethod(local.as_floats), staticmethod(local.as_index)
    widest, run = staticmethod(local.widest), staticmethod(local.run)

    @torch.compiler.disable
    def scores(self, request: ScoreRequest, inputs: Inputs) -> Sequence[Tensor]:
        if not local.has_kernels(inputs.logits):
            raise ValueError(f"logits are on {inputs.logits.device}; sharded losses need a device with kernels")
        if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs[2:]):
            raise ValueError("target or weight requires a gradient; sharded losses have one only for the logits")
        return _Sharded.apply(*inputs, request, self)


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, index: Any, soft: Any, weight: Any, request: ScoreRequest, shards: Shards
    ) -> Any:
        start, width = sum(shards.sizes[: shards.rank]), logits.shape[request.axis]
        weight = None if weight is None else weight[start : start + width]
        own_index = None
        if index is not None:
            own_index = torch.where((start <= index) & (index < start + width), index - start, ELSEWHERE)
            own_index = torch.where(index == request.ignore_index, IGNORED, own_index)
        ctx.request = request._replace(ignore_index=IGNORED)
        fits = width == shards.sizes[shards.rank]  # If not, every rank learns of it below.
        own = _own_numbers(ctx.request, Inputs(logits, own_index, soft, weight), fits and width > 0)
        everyones = _gathered(shards, own if index is None else {**own, "index": index}, width, request)
        merged = _merged(request, everyones, _faults(request, shards, everyones))
        results = {name: each.to(getattr(torch, request.dtype)) for name, each in merged.items()}
        ctx.save_for_backward(logits, own_index, soft, weight, *[results[name] for name in request.statistics])
        return tuple(results[name] for name in request.wanted)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        return _Gradient.apply(ctx.request, *ctx.saved_tensors, *upstreams), *[None] * 5


class _Gradient(torch.autograd.Function):
    """`once_differentiable` would let a second derivative pass as zero, unless an upstream gradient needs one."""

    @staticmethod
    def forward(ctx: Any, request: ScoreRequest, *tensors: Tensor) -> Tensor:
        return compute_gradient(request, tensors[:4], tensors[4:], format_name(tensors[0].dtype, "logits"))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        raise RuntimeError("sharded losses have no second derivative; gather the logits and use halfmax's own loss")


def _own_numbers(request: ScoreRequest, inputs: Inputs, has_classes: bool) -> dict[str, Tensor]:
    """The scores and statistics of this rank's classes alone. Class 0 stands in for a target elsewhere."""
    logits, index, soft, weight = inputs
    if has_classes:
        readable = None if index is None else torch.where(index == ELSEWHERE, 0, index)
        return dict(zip(request.results, compute_scores(request, (logits, readable, soft, weight)), strict=True))
    zeros = logits.new_zeros(request.per_row(logits.shape), dtype=torch.float64)
    return {**dict.fromkeys(request.results, zeros), "peak": zeros - math.inf}


def _gathered(shards: Shards, own: dict[str, Tensor], width: int, request: ScoreRequest) -> dict[str, Tensor]:
    """The same tensors in float64, with a first axis of ranks; each rank's width; and a digest of its options."""
    table = torch.stack([each.double() for each in own.values()])
    options = hash((request.temperature, request.softcap, request.keep, request.ignore_index % 2**32)) % 2**53
    packet = torch.cat([table.reshape(-1), table.new_full((1,), options), table.new_full((1,), width)])
    packets = packet.new_empty(len(shards.sizes), len(packet))
    torch.distributed.all_gather(list(packets), packet, group=shards.group)
    tables = packets[:, :-2].reshape(len(packets), *table.shape)
    return {**dict(zip(own, tables.unbind(1), strict=True)), "options": packets[:, -2], "width": packets[:, -1]}


def _faults(request: ScoreRequest, shards: Shards, everyones: dict[str, Tensor]) -> Tensor:
    """Raises on the CPU. Elsewhere that would wait for the device, so it gives the rows that must be NaN."""
    widths, indices, classes = everyones["width"], everyones.get("index"), sum(shards.sizes)
    options_differ = (everyones["options"] != everyones["options"][0]).any()
    if widths.is_cpu:
        if options_differ:
            raise ValueError("the ranks were given different temperature, softcap, label_smoothing or ignore_index")
        if widths.tolist() != list(shards.sizes):
            raise ValueError(f"the ranks hold {widths.long().tolist()} classes; pass that list as shard_sizes")
        for index in () if indices is None else indices:
            loss_arguments.check_index_range(index.long().numpy(), classes, request.ignore_index)
        if indices is not None and (indices != indices[0]).any():
            raise ValueError("the ranks were given different targets; each needs them all, numbered over all classes")
    faults = torch.stack([options_differ, *(w != size for w, size in zip(widths, shards.sizes, strict=True))]).any()
    if indices is None:
        return faults
    is_stray = ((indices < 0) | (indices >= classes)) & (indices != request.ignore_index)
    return faults | (is_stray | (indices != indices[0])).any(0)


def _merged(request: ScoreRequest, everyones: dict[str, Tensor], faults: Tensor) -> dict[str, Tensor]:
    peaks, rests = everyones["peak"], everyones["rest"]
    peak, winner = peaks.max(0)
    gaps, levels = _gaps_and_exponentials(peaks, peak, request.temperature)
    ranks = torch.arange(len(peaks), device=peaks.device).reshape(-1, *[1] * peak.ndim)
    rest = torch.where(faults, math.nan, (levels * (rests + (ranks != winner))).sum(0))
    log_sum = rest.log1p()
    log_shares = gaps + (rests.log1p() - log_sum)

    def over_ranks(terms: Tensor, where_all_masked: Any) -> Tensor:
        """A shard of nothing but -inf has NaN scores of its own."""
        return torch.where(peaks == -math.inf, where_all_masked, terms).sum(0) + 0 * log_sum

    merged = {"peak": peak, "rest": rest, "logsumexp": peak / request.temperature + log_sum}
    if "log_prob" in request.wanted:
        ends = everyones["width"].cumsum(0).reshape(ranks.shape)
        is_owner = ranks == (ends <= everyones["index"]).sum(0)
        log_probs = torch.where(is_owner, everyones["log_prob"] + log_shares, 0.0)
        merged["log_prob"] = over_ranks(log_probs, torch.where(is_owner, -math.inf, 0.0))
    if "entropy" in request.wanted:
        depths = torch.where(levels == 0, 0.0, levels * (1 + rests) * (everyones["depth"] - gaps))
        merged["depth"] = over_ranks(depths, 0.0) / (1 + rest)
        merged["entropy"] = log_sum + merged["depth"]
    if "cross" in request.wanted:
        masses = everyones["mass"]
        merged["mass"] = masses.sum(0)
        crosses = everyones["cross"] + torch.where(masses == 0, 0.0, masses * log_shares)
        merged["cross"] = over_ranks(crosses, torch.where(masses == 0, 0.0, -math.inf))
    if "index" not in everyones:
        return merged
    is_ignored = (everyones["index"] == request.ignore_index).all(0)
    return {name: torch.where(is_ignored, 0.0, each) for name, each in merged.items()}


def _gaps_and_exponentials(peaks: Tensor, peak: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """(peaks - peak) / temperature, and its exponential with what the subtraction lost put back."""
    peaks, peak, temperature = peaks / 2, peak / 2, temperature / 2  # So that the difference cannot overflow.
    gaps = peaks - peak
    from_peak = gaps - peaks
    lost = ((peaks - (gaps - from_peak)) - (peak + from_peak)).nan_to_num(0.0, 0.0, 0.0)
    levels = (gaps / temperature).exp()
    return gaps / temperature, levels + torch.where(levels == 0, 0.0, levels * lost / temperature)
