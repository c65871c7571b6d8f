"""One call for each kernel, on NumPy arrays, which judges its results by the bounds and returns them."""

import numpy as np
from gpu.mirror import on_mirrors
from numpy.testing import assert_array_equal
from support import (
    assert_judged_right,
    assert_loss_within_bounds,
    assert_scores_within_bounds,
    assert_within_bound,
    inputs_for,
    labels,
    logits,
    stored,
)

import halfmax as hm
from halfmax.core.declaration import OPS
from halfmax.core.formats import format_of
from halfmax.core.scalars import Scalars
from halfmax.frontends.torch import entry


def _public(op):
    def call(x, axis, lay_out):
        return [assert_within_bound(op, *map(lay_out, inputs_for(op, x, axis)), axis=axis)]

    return call


def _extreme_weights(x, axis, lay_out):
    """Signed weights from all of the format's range, on logits so large that adding log(b) to them rounds."""
    form, rng, x = format_of(x.dtype), np.random.default_rng(1), x.copy()
    for row, spacing in zip(_rows(x, axis), np.resize([128, 1024, 0, 1, 256], x.size), strict=False):
        if spacing and form.name != "float16":
            row[:] = stored(spacing * (1.5 * 2.0 ** (form.precision - 1) - rng.integers(0, 3, len(row))), form)
    sizes = 2.0 ** rng.uniform(form.min_exponent, -form.min_exponent, x.shape)
    b = stored(sizes * rng.choice([-1, 0, 1], x.shape), form)
    value, sign = hm.logsumexp(lay_out(x), axis, b=lay_out(b), return_sign=True)
    assert_judged_right(value, "logsumexp", x, axis=axis, b=b, return_sign=True)
    assert_array_equal(sign.astype(float), hm.reference.logsumexp(x, axis, b=b, return_sign=True)[1])
    return [value, sign]


def _masked_and_blended(x, axis, lay_out):
    where, out = lay_out(logits(x.shape, "float32", seed=1) > -1), lay_out(logits(x.shape, x.dtype, seed=2))
    return [assert_within_bound("softmax", lay_out(x), axis=axis, where=where, out=out, alpha=3.0, beta=0.5)]


def _softmax_gradient(x, axis, lay_out):
    x, dy = _with_winners(x, axis, logits(x.shape, x.dtype, 1.0, 0.3, seed=1))
    y = hm.reference.softmax(x, axis, temperature=0.7, dtype=x.dtype).copy(order="C")
    return _gradient("softmax_gradient", x, dy, axis, y=lay_out(y), dy=lay_out(dy))


def _log_softmax_gradient(x, axis, lay_out):
    x, dy = _with_winners(x, axis, logits(x.shape, x.dtype, 1.0, 0.3, seed=1))
    return _gradient("log_softmax_gradient", x, dy, axis, x=lay_out(x), dy=lay_out(dy))


def _logsumexp_gradient(x, axis, lay_out):
    x, dy = x.copy(), logits(x.shape, x.dtype, 1.0, 0.3, seed=1).take([0], axis)
    _rows(x, axis)[0][:] = -np.inf
    return _gradient("logsumexp_gradient", x, dy, axis, x=lay_out(x), dy=lay_out(dy))


def _biased_gradient(x, axis, lay_out):
    x, dy = _with_winners(x, axis, logits(x.shape, x.dtype, 1.0, 0.3, seed=1))
    bias = logits(x.shape, x.dtype, seed=2).take([0], 1 - axis)
    return _gradient("log_softmax_gradient", x, dy, axis, x=lay_out(x), dy=lay_out(dy), bias=bias)


def _gradient(name, logits, upstream, axis, **inputs):
    """Run one of the ops that autograd calls, without the forward pass."""

    def apply(dy, x=None, y=None, bias=None):
        given = tuple({"x": x, "y": y, "dy": dy, "bias": bias}.get(each.name) for each in OPS[name].inputs)
        return entry.apply(OPS[name], given, axis, Scalars(temperature=0.7), ("dx",), keepdims=True)[0]

    got = on_mirrors(apply)(**inputs)
    assert_judged_right(got, name, logits, upstream, axis=axis, temperature=0.7, bias=inputs.get("bias"))
    return [got]


def _rows(array, axis):
    """A view of each row."""
    moved = np.moveaxis(array, axis, -1)
    return [moved[index] for index in np.ndindex(moved.shape[:-1])]


def _with_winners(x, axis, weights):
    """In every other row, one class has nearly all the probability and all the weight. It comes in a middle tile."""
    x, weights = x.copy(), weights.copy()
    for row, row_weights in list(zip(_rows(x, axis), _rows(weights, axis), strict=True))[::2]:
        winner = len(row) * 4 // 7
        row[winner], row_weights[:] = row.max() + (10 if x.dtype == "float16" else 30), 0
        row_weights[winner] = 1
    return x, weights


def _cross_entropy(x, axis, lay_out):
    return assert_loss_within_bounds(lay_out(x), labels(x.shape, axis), axis=axis, reduction="none")


def _probabilities(x, axis, lay_out):
    x, target = _with_winners(x, axis, stored(hm.reference.softmax(x, axis), x.dtype).copy(order="C"))
    target[np.isinf(x.astype(float))] = 0
    return assert_loss_within_bounds(lay_out(x), lay_out(target), axis=axis, reduction="none")


def _beyond_the_range(x, axis, lay_out):
    """Every class but one has a log-probability that overflows, and so would the z-loss's upstream gradient."""
    form = format_of(x.dtype)
    x, weight = stored(np.full(x.shape, -0.8 * form.largest), form), np.full(x.shape[axis], 0.25, "float32")
    for row in _rows(x, axis):
        row[len(row) * 4 // 7] *= -1
    target, options = labels(x.shape, axis), {"axis": axis, "label_smoothing": 0.1, "reduction": "none"}
    loss = hm.cross_entropy(lay_out(x), target, weight=weight, **options)
    assert_judged_right(loss, "cross_entropy", x, target, weight=weight, **options)
    assert np.isfinite(loss).all()
    options = {"axis": axis, "z_loss": 0.5, "reduction": "none"}
    return [loss, *assert_loss_within_bounds(lay_out(x), target, **options)]


def _smoothed_and_capped(x, axis, lay_out):
    weight = np.abs(logits(x.shape[axis], "float32", seed=4))
    options = {"weight": weight, "label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 30.0, "reduction": "none"}
    return assert_loss_within_bounds(lay_out(x), labels(x.shape, axis), axis=axis, **options)


def _entropy(x, axis, lay_out):
    return assert_scores_within_bounds(lay_out(x), labels(x.shape, axis), axis=axis, temperature=0.7)


CALLS = {
    **{op: _public(op) for op in ("softmax", "log_softmax", "logsumexp", "softmax_backward", "log_softmax_backward")},
    "extreme weights": _extreme_weights,
    "masked and blended": _masked_and_blended,
    "softmax_gradient": _softmax_gradient,
    "log_softmax_gradient": _log_softmax_gradient,
    "logsumexp_gradient": _logsumexp_gradient,
    "cross_entropy": _cross_entropy,
    "probabilities": _probabilities,
    "beyond the range": _beyond_the_range,
    "smoothed and capped": _smoothed_and_capped,
    "entropy": _entropy,
    "biased gradient": _biased_gradient,
}
