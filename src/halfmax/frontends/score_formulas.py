"""`halfmax.scores` in a framework's own operations, for the same uses as `formulas`, and for empty logits."""

import math
from typing import Any

from halfmax.core.old_ops import Request
from halfmax.core.old_scores import ScoreRequest
from halfmax.frontends.formulas import Framework, evaluate


def scores(framework: Framework, request: ScoreRequest, logits: Any, index: Any, soft: Any, weight: Any) -> list[Any]:
    """The wanted scores, without the statistics."""
    xp, axes, dtype = framework.xp, (request.axis,), getattr(framework.xp, request.dtype)
    classes = logits.shape[request.axis]
    along_classes = (classes,) + (1,) * (logits.ndim - request.axis - 1)
    z = framework.cast(logits, dtype)
    if index is not None:
        index = index[(slice(None),) * request.axis + (None,)]
        is_counted = index != request.ignore_index
        # As a factor, NaN reaches the gradient too.
        is_stray = is_counted & ((index < 0) | (index >= classes))
        nan_if_stray = xp.where(is_stray, math.nan, xp.ones_like(index, dtype=dtype))
        z = xp.where(is_counted, z, 0.0) * nan_if_stray
    if request.softcap:
        z = request.softcap * xp.tanh(z / request.softcap)
    log_p = evaluate(framework, Request("log_softmax", axes, request.temperature, 1.0, request.dtype), z, None, None)

    values = []
    if "log_prob" in request.wanted:
        is_target = index == framework.count_to(classes, logits).reshape(along_classes)
        values.append(framework.sum(xp.where(is_target, log_p, 0.0), axes))
    if "entropy" in request.wanted:
        values.append(framework.sum(-xp.exp(log_p) * xp.where(log_p == -math.inf, 0.0, log_p), axes))
    if "cross" in request.wanted:
        q = request.spread if soft is None else request.keep * framework.cast(soft, dtype) + request.spread
        q = q if weight is None else q * weight.reshape(along_classes)
        values.append(framework.sum(q * xp.where((q == 0) & (log_p == -math.inf), 0.0, log_p), axes))
    if "logsumexp" in request.wanted:
        logsumexp = Request("logsumexp", axes, 1.0, 1.0, request.dtype)
        values.append(evaluate(framework, logsumexp, z / request.temperature, None, None))
    for place, value in enumerate(values):
        counted = value if index is None else xp.where(is_counted, value * nan_if_stray, 0.0)
        values[place] = counted.squeeze(request.axis)
    return values


def results(framework: Framework, request: ScoreRequest, *inputs: Any) -> list[Any]:
    """The scores, with zeros for the statistics: without a kernel, a gradient starts again from the logits."""
    wanted = scores(framework, request, *inputs)
    return wanted + [framework.xp.zeros_like(wanted[0]) for _ in request.statistics]
