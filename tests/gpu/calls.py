"""One call for each kernel, on NumPy arrays, which judges its results by the bounds and returns them."""

import numpy as np
from gpu.mirror import on_mirrors
from support import (
    assert_judged_right,
    assert_loss_within_bounds,
    assert_scores_within_bounds,
    assert_within_bound,
    inputs_for,
    labels,
    logits,
)

import halfmax as hm
from halfmax.core.old_ops import Request
from halfmax.frontends.torch.operator import compute


def _public(op):
    def call(x, axis, lay_out):
        return [assert_within_bound(op, *map(lay_out, inputs_for(op, x, axis)), axis=axis)]

    return call


def _weighted(x, axis, lay_out):
    b = np.abs(logits(x.shape, x.dtype, seed=1))
    return [assert_within_bound("logsumexp", lay_out(x), axis=axis, b=lay_out(b))]


def _masked_and_blended(x, axis, lay_out):
    where, out = lay_out(logits(x.shape, "float32", seed=1) > -1), lay_out(logits(x.shape, x.dtype, seed=2))
    return [assert_within_bound("softmax", lay_out(x), axis=axis, where=where, out=out, alpha=3.0, beta=0.5)]


def _gradient_of(op):
    def call(x, axis, lay_out):
        dy = logits(x.shape, x.dtype, 1.0, 0.3, seed=1)
        upstream = dy if op == "log_softmax" else dy.take([0], axis)
        request = Request(f"{op}_gradient", (axis,), 1.0, 1.0, x.dtype.name)
        got = on_mirrors(lambda x, upstream: compute(request, x, upstream, None))(lay_out(x), lay_out(upstream))
        exact = hm.reference.log_softmax(x, axis)
        if op == "log_softmax":
            assert not hm.reference.violations(got, "log_softmax_backward", exact, dy, axis=axis).any()
        else:
            # A product with each row's upstream gradient, so the bound of softmax times alpha, row by row.
            for row, x_row, scale in zip(*(_rows(each, axis) for each in (got, x, upstream)), strict=True):
                assert_judged_right(row, "softmax", x_row, alpha=float(scale[0]))
        return [got]

    return call


def _rows(array, axis):
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _cross_entropy(x, axis, lay_out):
    return assert_loss_within_bounds(lay_out(x), labels(x.shape, axis), axis=axis, reduction="none")


def _smoothed_and_capped(x, axis, lay_out):
    weight = np.abs(logits(x.shape[axis], "float32", seed=4))
    options = {"weight": weight, "label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 30.0, "reduction": "none"}
    return assert_loss_within_bounds(lay_out(x), labels(x.shape, axis), axis=axis, **options)


def _entropy(x, axis, lay_out):
    return assert_scores_within_bounds(lay_out(x), labels(x.shape, axis), axis=axis, temperature=0.7)


CALLS = {
    **{op: _public(op) for op in ("softmax", "log_softmax", "logsumexp", "softmax_backward", "log_softmax_backward")},
    "weighted": _weighted,
    "masked and blended": _masked_and_blended,
    "log_softmax_gradient": _gradient_of("log_softmax"),
    "logsumexp_gradient": _gradient_of("logsumexp"),
    "cross_entropy": _cross_entropy,
    "smoothed and capped": _smoothed_and_capped,
    "entropy": _entropy,
}
