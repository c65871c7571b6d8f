"""`sample` in a framework's own operations, for devices with no kernel. No step reads a value back to the host."""

import math
from typing import Any

from halfmax.core.arguments import TEMPERATURE_LIMIT
from halfmax.core.formulas import Rows
from halfmax.core.scalars import ROW_TEMPERATURE_LIMIT

TOP_BITS, TOTAL_BITS = 28, 61
"""A fixed-point probability has this many bits in its first digit, and at least this many in all."""


def by_sort(rows: Rows, x: Any, count: int) -> Any:
    """The indices of each row's first `count` classes in rank order."""
    (axis,) = rows.request.axes
    return rows.xp.argsort(-x, axis=axis, stable=True)[(slice(None),) * axis + (slice(count),)]


def by_onnx_topk(rows: Rows, x: Any, count: int) -> Any:
    """ONNX has no sort. Its TopK, unlike PyTorch's own, gives ties to the lower index."""
    return x.topk(count, rows.request.axes[0]).indices


def sample_formula(rank: Any, rows: Rows, x: Any, where: Any, uniform: Any, **per_row: Any) -> dict[str, Any]:
    xp, cast, (axis,) = rows.xp, rows.framework.cast, rows.request.axes
    classes, x = rows.shape[axis], rows.masked(rows.read(rows.framework.stop_gradient(x)), -math.inf)
    row_max = rows.max(x)
    is_valid = xp.isfinite(row_max) & (rows.sum(xp.isnan(x)) == 0) & (uniform >= 0) & (uniform < 1)

    settings = {}
    for name, most in {"temperature": math.inf, "top_k": math.inf, "top_p": 1, "min_p": 1}.items():
        values = per_row[name + "s"]
        if values is not None:
            is_valid = is_valid & (values >= 0) & (values <= most) & xp.isfinite(values)
            settings[name] = values
        elif name != "temperature" and rows.uses(name):
            settings[name] = xp.zeros_like(cast(row_max, rows.widest)) + getattr(rows.scalars, name)
    temperature = rows.temperature()
    if "temperature" in settings:
        limit = ROW_TEMPERATURE_LIMIT if rows.dtype == xp.float32 else TEMPERATURE_LIMIT
        temperature = xp.clip(cast(settings["temperature"], rows.dtype), 1 / limit, limit)

    def weights(logits: Any) -> Any:
        return xp.exp((logits / 2 - row_max / 2) / (temperature / 2))

    is_kept = x > -math.inf
    if "top_k" in settings or "top_p" in settings:
        is_kept = is_kept & _cut(rows, x, rank(rows, x, classes), settings, weights)
    if "min_p" in settings:
        is_kept = is_kept & (weights(x) >= settings["min_p"])
    parts = [each for each in (uniform, per_row["uniform_middle"], per_row["uniform_low"]) if each is not None]
    index = _quantile(rows, xp.where(is_kept, weights(x), 0.0), parts)
    if "temperature" in settings:
        index = xp.where(settings["temperature"] == 0, _first(rows, x == row_max), index)
    return {"index": xp.where(is_valid, index, classes)}


def positions_along(rows: Rows, like: Any) -> Any:
    """0, 1, 2 and so on, along the classes' axis of `like`."""
    (axis,) = rows.request.axes
    return rows.framework.arange(like.shape[axis], like).reshape(
        [-1 if each == axis else 1 for each in range(like.ndim)]
    )


def _cut(rows: Rows, x: Any, order: Any, settings: dict[str, Any], weights: Any) -> Any:
    """True for the classes that top-k and top-p keep, which are those up to some last rank."""
    xp, take, (axis,) = rows.xp, rows.framework.take_along_axis, rows.request.axes
    positions, classes = positions_along(rows, x), rows.shape[axis]
    ranked, last = take(x, order, axis), classes - 1
    if "top_k" in settings:
        k = settings["top_k"]
        last = rows.framework.cast(xp.where((k >= 1) & (k < classes), k, classes), xp.int32) - 1
        last = xp.clip(last, 0, classes - 1)
        if rows.request.option("keep_ties"):
            last = xp.clip(_count(rows, ranked >= take(ranked, last, axis)) - 1, 0, classes - 1)
    if "top_p" in settings:
        # `_quantile` tests mass > u, and top-p needs mass >= top_p, so u is set just below top_p.
        top_p, kept = settings["top_p"], xp.where(positions <= last, weights(ranked), 0.0)
        reached = xp.clip(_quantile(rows, kept, [top_p * (1 - 2.0**-23)]), 0, classes - 1)
        last = xp.where(top_p < 1, reached, last)
    value = take(ranked, last, axis)
    return (x > value) | ((x == value) & (positions <= take(order, last, axis)))


def _count(rows: Rows, flags: Any) -> Any:
    return rows.framework.sum(flags, rows.request.axes)


def _first(rows: Rows, flags: Any) -> Any:
    """The index of each row's first True, or the number of classes."""
    classes = rows.shape[rows.request.axes[0]]
    return -rows.framework.max(-rows.xp.where(flags, positions_along(rows, flags), classes), rows.request.axes)


def _quantile(rows: Rows, weights: Any, parts: list[Any]) -> Any:
    """The first class whose share of the cumulative weight exceeds u, which is the sum of `parts`."""
    xp, cast, axes = rows.xp, rows.framework.cast, rows.request.axes
    if rows.widest != xp.float64:
        return _quantile_in_fixed_point(rows, weights, parts)
    # A parallel scan can round differently at a class with no weight, so those are left out.
    cumulative = xp.where(weights > 0, xp.cumsum(cast(weights, xp.float64), axes[0]), 0.0)
    u = sum([cast(each, xp.float64) for each in parts])
    return _first(rows, cumulative > u * rows.framework.max(cumulative, axes))


def _quantile_in_fixed_point(rows: Rows, weights: Any, parts: list[Any]) -> Any:
    """A float32 running sum would swallow every class below 2**-24. Sums of int32 digits are exact."""
    xp, cast, axes, total = rows.xp, rows.framework.cast, rows.request.axes, rows.framework.sum
    classes = rows.shape[axes[0]]
    bits = 11 if classes <= 1 << 18 else 5 if classes <= 1 << 24 else 1  # So that a row's digits sum within int32.
    widths = [TOP_BITS] + [bits] * math.ceil((TOTAL_BITS - TOP_BITS) / bits)

    def digits(*terms: Any) -> list[Any]:
        """Of the sum of the terms, without carries."""
        sums: list[Any] = [0] * len(widths)
        for rest in terms:
            for place, width in enumerate(widths):
                whole = xp.trunc(rest * 2.0**width)
                sums[place], rest = sums[place] + cast(whole, xp.int32), rest * 2.0**width - whole
        return sums

    def excess(numbers: list[Any]) -> list[Any]:
        """The digits of a row's sum less 1."""
        return [total(each, axes) - (0 if place else 1 << TOP_BITS) for place, each in enumerate(numbers)]

    # The rounded probabilities miss a sum of 1 by about 2**-24. A second term mends that, and the largest class takes
    # the little that is left, so that they fill [0, 1) exactly.
    p = weights / total(weights, axes)
    error = sum([cast(each, xp.float32) * 2.0 ** -sum(widths[: n + 1]) for n, each in enumerate(excess(digits(p)))])
    shares = digits(p, -p * error)
    from_largest = positions_along(rows, p) >= _first(rows, weights == rows.framework.max(weights, axes))
    difference: Any = 0  # u less the cumulative probability, with its lower digits carried in and then dropped.
    for share, left, u in reversed(list(zip(shares, excess(shares), digits(*parts), strict=True))):
        difference = (difference >> bits) + u - (xp.cumsum(share, axes[0]) - xp.where(from_largest, left, 0))
    return _count(rows, difference >= 0)
