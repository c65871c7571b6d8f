"""Attention and its gradients in a framework's own float32 operations, a block of queries at a time.

A block holds a bounded number of scores, or those of `MIN_QUERIES` queries, so memory is linear in the length.
A product with a probability of 0 would turn a hidden NaN or infinity into NaN. So the products read only finite
numbers, and NaN is then put where a non-finite one was not hidden.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from halfmax.core import shapes
from halfmax.core.formulas import Rows

MAX_SCORES, MAX_SCORES_ON_GPU = 1 << 18, 1 << 24
"""Scores in a block: few enough for a CPU's cache, or many to save GPU launches. JAX's compiled loop uses the first."""
MIN_QUERIES = 64

Arrays: TypeAlias = dict[str, Any]
Results: TypeAlias = tuple[Arrays, Arrays]
"""Of one block: the results that have a row for each query, and the terms of those that are sums over the queries."""


def forward(rows: Rows, query: Any, key: Any, value: Any, where: Any, bias: Any, in_blocks: bool = True) -> Arrays:
    """`in_blocks=False` takes all queries at once, for an exported graph, which has no loop and dynamic lengths."""
    call, xp = _Call(rows, query, key, value, where, bias), rows.xp
    is_bad = rows.framework.cast(~xp.isfinite(value), rows.dtype)

    def step(block: _Block) -> Results:
        softmax = block.softmax()
        y = call.by_key_head(softmax.p, block.keys(call.value))
        if call.is_masked:
            bad_terms = call.by_key_head(rows.framework.cast(softmax.kept, rows.dtype), block.keys(is_bad))
        else:
            bad_terms = call.by_key_head(xp.ones_like(softmax.logsumexp), rows.framework.sum(is_bad, (y.ndim - 2,)))
        return {"y": y * xp.where(bad_terms > 0, math.nan, 1.0), "logsumexp": softmax.logsumexp}, {}

    results = call.over_blocks(step) if in_blocks else step(_Block(call, None, call.queries))[0]
    return results | {"unrounded": results["y"]}


def gradients(rows: Rows, query: Any, key: Any, value: Any, where: Any, bias: Any, dy: Any, **_: Any) -> Arrays:
    """With dp = dy @ value.T, the gradient by the scores is p * (dp - sum(p * dp)). The rest are products."""
    call, xp, wanted = _Call(rows, query, key, value, where, bias), rows.xp, rows.request.results

    def step(block: _Block) -> Results:
        by_query: Arrays = {}
        sums: Arrays = {}
        softmax = block.softmax()
        upstream = xp.where(softmax.has_keys, rows.framework.cast(block.queries(dy), rows.dtype), 0.0)
        if "dvalue" in wanted:
            sums["dvalue"] = block.padded(call.over_queries(softmax.p, upstream), -2)
        if wanted == ("dvalue",):
            return by_query, sums
        dp = call.by_key_head(upstream, block.keys(call.value).mT) + call.per_head(block.keys(call.value_nans).mT)
        dp = call.masked(softmax.kept, dp, 0.0)
        dscores = call.masked(softmax.kept, softmax.p * (dp - call.sum(softmax.p * dp)), 0.0)
        if "dbias" in wanted:
            axes = [axis for axis in range(rows.request.batch_axes, bias.ndim) if bias.shape[axis] == 1]
            dbias = rows.framework.sum(dscores, tuple(axes))
            dbias = dbias if bias.shape[-1] == 1 else block.padded(dbias, -1)
            (sums if bias.shape[-2] == 1 else by_query)["dbias"] = dbias
        if softmax.slope is not None:
            dscores = call.masked(softmax.kept, dscores * softmax.slope, 0.0)
        if "dquery" in wanted:
            by_query["dquery"] = call.by_key_head(dscores, block.keys(call.key)) * call.scale
        if "dkey" in wanted:
            sums["dkey"] = block.padded(call.over_queries(dscores, softmax.scaled_queries), -2)
        return by_query, sums

    return call.over_blocks(step)


def scale_of(rows: Rows, query: Any) -> Any:
    return max(query.shape[-1], 1) ** -0.5 if rows.request.option("scales_by_size") else rows.scalars.scale


class _Softmax(NamedTuple):
    p: Any
    kept: Any
    """False for each hidden key, or None if the call hides none."""
    has_keys: Any
    logsumexp: Any
    slope: Any
    """The soft cap's derivative, or None."""
    scaled_queries: Any


class _Call:
    """What all blocks share."""

    def __init__(self, rows: Rows, query: Any, key: Any, value: Any, where: Any, bias: Any) -> None:
        self.rows, self.xp, self.query, self.where, self.bias = rows, rows.xp, query, where, bias
        (self.key, self.key_nans), (self.value, self.value_nans) = self.finite(key), self.finite(value)
        self.heads, self.queries = query.shape[-3], query.shape[-2]
        self.key_heads, self.keys = key.shape[-3], key.shape[-2]
        self.group = self.heads // max(self.key_heads, 1)
        self.causal, self.window = rows.request.option("causal"), rows.request.option("window")
        self.is_masked = self.causal or where is not None or bias is not None
        scale = scale_of(rows, query)
        self.scale = rows.framework.cast(scale, rows.dtype) if hasattr(scale, "dtype") else scale
        given = shapes.shapes_of(list(rows.inputs.values()))
        self.batch = shapes.full_shape(rows.request.op, given, rows.request.axes)[:-3]

    def over_blocks(self, step: Callable[["_Block"], Results]) -> Arrays:
        xp, scan = self.xp, self.rows.framework.scan
        most = MAX_SCORES if getattr(self.query, "is_cpu", True) else MAX_SCORES_ON_GPU
        size = max(MIN_QUERIES, most // max(math.prod(self.batch) * self.heads * self.keys, 1))
        later_blocks = max(self.queries - 1, 0) // size
        first = self.queries - later_blocks * size
        by_query, sums = step(_Block(self, 0, first))
        pieces = [by_query]

        def add_block(sums: Arrays, start: Any) -> Results:
            by_query, terms = step(_Block(self, start, size))
            return {name: sums[name] + terms[name] for name in sums}, by_query

        if scan is not None and later_blocks:
            sums, stacked = scan(add_block, sums, first + size * xp.arange(later_blocks))
            stacked = {name: xp.moveaxis(each, 0, -3) for name, each in stacked.items()}
            length = later_blocks * size
            pieces.append({name: x.reshape(*x.shape[:-3], length, x.shape[-1]) for name, x in stacked.items()})
        else:
            for number in range(later_blocks):
                sums, by_query = add_block(sums, first + number * size)
                pieces.append(by_query)
        return sums | {name: xp.concatenate([each[name] for each in pieces], -2) for name in pieces[0]}

    def finite(self, values: Any) -> tuple[Any, Any]:
        """The values, widened, with 0 for each that is not finite; and for each row, NaN if it had one, or else 0."""
        values = self.rows.framework.cast(values, self.rows.dtype)
        nans = self.sum(self.rows.framework.stop_gradient(values) * 0)
        return self.xp.where(self.xp.isfinite(values), values, 0.0), nans

    def by_key_head(self, a: Any, b: Any) -> Any:
        """a @ b, where `a` has a matrix for each head, and `b` for each key head."""
        return self.rows.framework.matmul(self._grouped(a), b).reshape(*self.batch, *a.shape[-3:-1], b.shape[-1])

    def over_queries(self, a: Any, b: Any) -> Any:
        """a.T @ b, summed over the heads that share a key head."""
        return self.rows.framework.matmul(self._grouped(a).mT, self._grouped(b))

    def per_head(self, a: Any) -> Any:
        """Repeat each key head's matrix for its heads."""
        repeated = self.xp.broadcast_to(a[..., None, :, :], (*a.shape[:-2], self.group, *a.shape[-2:]))
        return repeated.reshape(*a.shape[:-3], self.heads, *a.shape[-2:])

    def sum(self, terms: Any) -> Any:
        return self.rows.framework.sum(terms, (terms.ndim - 1,))

    def masked(self, kept: Any, values: Any, hidden: float) -> Any:
        return values if kept is None else self.xp.where(kept, values, hidden)

    def _grouped(self, a: Any) -> Any:
        a = self.xp.broadcast_to(a, (*self.batch, *a.shape[-3:]))
        return a.reshape(*self.batch, self.key_heads, self.group * a.shape[-2], a.shape[-1])


class _Block:
    """`count` queries from `start` on, and the keys that they may see.

    `start` is an int; an array, inside `scan`; or None for all queries and keys.
    """

    def __init__(self, call: _Call, start: Any, count: int) -> None:
        self.call, self.first_key, self.end_key = call, 0, call.keys
        self.positions = call.rows.framework.arange(count, call.query) + (0 if start is None else start)
        self.own_queries = slice(None) if start is None else self.positions
        if isinstance(start, int):
            self.own_queries = slice(start, start + count)
        if isinstance(start, int) and call.causal:
            seen_by_first = start + call.keys - call.queries + 1
            self.first_key = max(seen_by_first - call.window, 0) if call.window else 0
            self.end_key = max(min(seen_by_first + count - 1, call.keys), self.first_key)

    def queries(self, array: Any) -> Any:
        return array if array.shape[-2] != self.call.queries else array[..., self.own_queries, :]

    def keys(self, array: Any) -> Any:
        return array[..., self.first_key : self.end_key, :]

    def scores(self, array: Any) -> Any:
        """The block's share of a mask or a bias."""
        own = self.queries(array)
        return own if array.shape[-1] != self.call.keys else own[..., self.first_key : self.end_key]

    def padded(self, array: Any, axis: int) -> Any:
        """With zeros along `axis`, for the keys that the block does not see."""
        xp, missing = self.call.xp, (self.first_key, self.call.keys - self.end_key)
        if missing == (0, 0):
            return array
        zeros, outer, inner = self.call.rows.framework.matrices.zeros, array.shape[:axis], array.shape[axis:][1:]
        before, after = [zeros((*outer, size, *inner), array) for size in missing]
        return xp.concatenate([before, array, after], axis)

    def softmax(self) -> _Softmax:
        call, rows, xp = self.call, self.call.rows, self.call.xp
        queries, query_nans = call.finite(self.queries(call.query))
        queries, slope = queries * call.scale, None
        scores = call.by_key_head(queries, self.keys(call.key).mT)
        if rows.uses("softcap"):
            softcap = rows.scalars.softcap
            softcap = rows.framework.cast(softcap, rows.dtype) if hasattr(softcap, "dtype") else softcap
            decay = xp.exp(-2 * xp.abs(scores / softcap))
            scores, slope = softcap * xp.tanh(scores / softcap), 4 * decay / (1 + decay) ** 2
        scores, kept = scores + (query_nans + call.per_head(self.keys(call.key_nans).mT)), self._kept()
        if call.bias is not None:
            scores = scores + rows.framework.cast(self.scores(call.bias), rows.dtype)
        kept = None if kept is None else xp.broadcast_to(kept, scores.shape)
        scores = call.masked(kept, scores, -math.inf)
        constant = rows.framework.stop_gradient(scores)
        row_max = (
            rows.framework.max(constant, (scores.ndim - 1,)) if scores.shape[-1] else call.sum(constant) - math.inf
        )
        has_keys = row_max != -math.inf
        shift = xp.where(has_keys, row_max, 0.0)
        exps = xp.exp(scores - shift)
        total = xp.where(has_keys, call.sum(exps), 1.0)
        return _Softmax(call.masked(kept, exps / total, 0.0), kept, has_keys, shift + xp.log(total), slope, queries)

    def _kept(self) -> Any:
        call, conditions = self.call, []
        if call.causal:
            keys = call.rows.framework.arange(self.end_key - self.first_key, call.query) + self.first_key
            age = (self.positions + (call.keys - call.queries))[:, None] - keys
            conditions.append((age >= 0) & (age < call.window) if call.window else age >= 0)
        if call.where is not None:
            conditions.append(self.scores(call.where))
        if call.bias is not None:
            conditions.append(self.scores(call.bias) != -math.inf)
        kept = None
        for each in conditions:
            kept = each if kept is None else kept & each
        return kept
