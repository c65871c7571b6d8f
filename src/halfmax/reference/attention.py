"""Attention and its gradients as textbook formulas on the whole score matrix, each with its error bound."""

import math
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from halfmax.core import arguments
from halfmax.core.formats import LONG_DOUBLE, Array, require_format
from halfmax.reference.bounds import Terms, bound_of

LONG_SUMS = 16
"""The gradients' sums pass through BLAS, so their E is this many times softmax's: 2**-17 in float32."""


class AttentionOptions(TypedDict, total=False):
    """Those of `halfmax.attention`, and two formats."""

    where: ArrayLike | None
    bias: ArrayLike | None
    causal: bool
    window: int | None
    scale: float | None
    softcap: float | None
    compute: Any
    """The format of every operation. Default: long double."""
    dtype: Any
    """The format of the result. Default: `compute`."""


@np.errstate(all="ignore")
def attention(query: ArrayLike, key: ArrayLike, value: ArrayLike, **options: Unpack[AttentionOptions]) -> Array:
    """softmax(scores) @ value, over the keys that each query sees."""
    call = _Attention(query, key, value, options)
    return call.result.round(call.y())


@np.errstate(all="ignore")
def attention_gradient(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, dy: ArrayLike, by: str, **options: Unpack[AttentionOptions]
) -> Array:
    """The gradient of sum(attention * dy) by "query", "key", "value" or "bias"."""
    call = _Attention(query, key, value, options)
    upstream = call.upstream(dy)
    dp = call.seen(upstream @ call.v.mT)
    dscores = call.seen(call.p * (dp - _row_sum(call.p * dp)))
    return call.result.round(call.gradient(by, call.p, dscores, call.slope * call.scale, call.q, call.k, upstream))


@bound_of("attention")
def _attention(query: ArrayLike, key: ArrayLike, value: ArrayLike, **options: Unpack[AttentionOptions]) -> Terms:
    """A score's rounding error is a multiple of its `size`, and is a relative error in its probability."""
    call = _Attention(query, key, value, options)
    y, weights, magnitudes = call.y(), call.seen(call.p * (1 + call.size())), np.abs(_finite(call.v))
    scale = weights @ magnitudes + _row_sum(weights) * np.abs(y)
    return Terms(y, scale, 1 + call.kept.astype(y.dtype) @ (1 + magnitudes))


@bound_of("attention_gradient")
def _attention_gradient(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, dy: ArrayLike, by: str, **options: Unpack[AttentionOptions]
) -> Terms:
    """The same formula in absolute values, with each probability weighted by its relative error.

    That comes from its own score, and from the row's logsumexp, which is at most sum(p * size) + log(keys).
    """
    call = _Attention(query, key, value, options)
    p, size, (q, k, v) = call.p, call.size(), (np.abs(_finite(each)) for each in (call.q, call.k, call.v))
    upstream = np.abs(call.upstream(dy))
    weights = p * (1 + size + _row_sum(p * size) + math.log(max(p.shape[-1], 1)))
    if call.softcap:
        weights = weights + p * 2 * size / call.softcap  # The relative error of the cap's slope.
    dp = upstream @ v.mT

    def spread(weights: Array) -> Array:
        dscores = weights * (dp + _row_sum(p * dp)) + p * _row_sum(weights * dp)
        return call.gradient(by, weights, dscores, call.slope * abs(call.scale), q, k, upstream)

    ones = call.kept.astype(p.dtype)
    floor_factor = spread(ones) + call.gradient(by, ones, ones, 1 + abs(call.scale), 1 + q, 1 + k, 1 + upstream)
    exact = attention_gradient(query, key, value, dy, by, **options)
    return Terms(exact, 0, 1 + floor_factor, input_scale=LONG_SUMS * spread(weights))


class _Attention:
    """The operands, with a key head for each head, and the probabilities."""

    def __init__(self, query: ArrayLike, key: ArrayLike, value: ArrayLike, options: AttentionOptions) -> None:
        if unknown := options.keys() - AttentionOptions.__annotations__.keys():
            raise TypeError(
                f"unknown argument {min(unknown)!r}; accepted: {', '.join(AttentionOptions.__annotations__)}"
            )
        self.compute = require_format(options.get("compute") or LONG_DOUBLE, "compute")
        self.result = require_format(options.get("dtype") or self.compute, "dtype")
        bias, where, scale = options.get("bias"), options.get("where"), options.get("scale")
        given = {"query": query, "key": key, "value": value, "bias": 0 if bias is None else bias}
        self.inputs = {name: self.compute.round(arguments.real_array(each, name)) for name, each in given.items()}
        self.q, self.k, self.v, self.bias = self.inputs.values()
        heads, key_heads = (each.shape[-3] if each.ndim > 2 else 1 for each in (self.q, self.k))
        self.group = heads // key_heads if key_heads > 1 else 1
        if self.group > 1:
            self.k, self.v = np.repeat(self.k, self.group, -3), np.repeat(self.v, self.group, -3)
        self.scale: Any = 1 / np.sqrt(self.compute.round(max(self.q.shape[-1], 1))) if scale is None else scale
        self.softcap = options.get("softcap")
        self.slope: Any = 1

        scores = self.scale * (self.q @ self.k.mT)
        if self.softcap:
            scores, self.slope = self.softcap * np.tanh(scores / self.softcap), np.cosh(scores / self.softcap) ** -2
        queries, keys = scores.shape[-2:]
        shape = (*np.broadcast_shapes(scores.shape[:-2], self.v.shape[:-2]), queries, keys)
        self.kept = np.broadcast_to(self.bias != -np.inf, shape)
        if where is not None:
            self.kept = self.kept & arguments.mask_array(where, shape)
        if options.get("causal"):
            age = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
            self.kept = self.kept & (age >= 0) & (age < (options.get("window") or math.inf))
        scores = np.where(self.kept, scores + self.bias, -np.inf)
        exps = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        self.p = np.where(self.kept & (scores != -np.inf).any(-1, keepdims=True), exps / _row_sum(exps), 0)

    def seen(self, table: Array) -> Array:
        return np.where(self.kept, table, 0)

    def size(self) -> Array:
        """What each score would be if nothing in it cancelled."""
        size = abs(self.scale) * (np.abs(self.q) @ np.abs(self.k).mT) + np.abs(self.bias)
        return np.where(self.p > 0, size, 0)

    def y(self) -> Array:
        return _product(self.p, self.kept, self.v)

    def upstream(self, dy: ArrayLike) -> Array:
        return np.where(self.kept.any(-1, keepdims=True), self.compute.round(arguments.real_array(dy, "dy")), 0)

    def gradient(self, by: str, p: Array, dscores: Array, factor: Any, q: Array, k: Array, dy: Array) -> Array:
        """From the gradient by the scores. `factor` is the scores' derivative by q.k."""
        if by not in self.inputs:
            raise ValueError(f"by is {by!r}; accepted: {', '.join(self.inputs)}")
        if by == "bias":
            return _summed_to(dscores, self.bias.shape)
        if by == "query":
            return _summed_to(_product(dscores * factor, self.kept, k), self.q.shape)
        left, right = (dscores * factor, q) if by == "key" else (p, dy)
        by_head = _product(left.mT, self.kept.mT, right)
        if self.group > 1:
            *batch, heads, keys, size = by_head.shape
            by_head = by_head.reshape(*batch, heads // self.group, self.group, keys, size).sum(-3)
        return _summed_to(by_head, self.inputs[by].shape)


def _product(left: Array, kept: Array, right: Array) -> Array:
    """left @ right, without the terms that are not kept, whatever they hold."""
    left = np.where(kept, left, 0)
    product, is_special = left @ _finite(right), ~np.isfinite(right)
    for at in np.flatnonzero(is_special.any(axis=(*range(right.ndim - 2), -1))):
        terms = left[..., at, None] * right[..., None, at, :]
        product = product + np.where(kept[..., at, None] & is_special[..., None, at, :], terms, 0)
    return product


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _row_sum(table: Array) -> Array:
    return table.sum(-1, keepdims=True)


def _summed_to(values: Array, shape: tuple[int, ...]) -> Array:
    own = (1,) * (values.ndim - len(shape)) + shape
    return values.sum(tuple(axis for axis, size in enumerate(own) if size == 1), keepdims=True).reshape(shape)
