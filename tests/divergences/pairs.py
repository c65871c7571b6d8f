"""Pairs of rows that are hard for a divergence, and the judging of its value and gradients."""

import numpy as np
import torch
from support import stored

import halfmax as hm
from halfmax.core.formats import format_of
from halfmax.verify.arrays import as_numpy, as_tensor

KL, JS = "kl_divergence", "js_divergence"
SIDES = ("p_logits", "q_logits")


def hard_pairs(length, dtype, seed=0):
    """p's and q's logits, each (40, length), for a length of at least 4."""
    rng, form, pairs = np.random.default_rng(seed), format_of(dtype), []

    def row(spread=3.0):
        return rng.normal(0, spread, length)

    def having(logits, value, places=length * 4 // 7):
        logits = logits.copy()
        logits[places] = value
        return logits

    for distance in (3, 0.7, 1e-1, 1e-2, 1e-3, 1e-5, 1e-7, 1e-12):  # The sides converge, alone or with a constant gap.
        x = row()
        pairs += [(x, x + row(distance)), (x, x + 7.3 + row(distance))]
    x, flat, some, most = row(), np.zeros(length), slice(1, None, 3), form.largest
    pairs += [
        (x, x),
        (row(30), row(30)),
        (x + 900, x - 3000),
        (flat + most / 2, row(0.01)),
        (having(flat, most), having(flat - most, most)),
        (flat, having(flat, 1.0)),
        (flat, having(flat, 2.0**-10)),
        (having(x, 40), having(x, 41)),  # One class has nearly all the probability on both sides, or on one.
        (having(x, 30), x),
        (x, having(x, 200)),
        (having(flat, 9), having(flat, 10.01)),
        (having(x, -np.inf, some), having(row(), -np.inf, some)),
        (having(x, -np.inf, some), row()),
        (x, having(row(), -np.inf)),
        (having(x, -2000), having(x, -np.inf)),  # KL is infinite, though p underflows there.
        (having(x, -most, some), having(row(), -most, some)),
        (having(x, x.max() - 9), having(x, -most)),
        (having(x, x.max() + form.min_exponent * 0.72), having(x, -most)),  # p underflows, but p * d does not.
        (flat - np.inf, flat - np.inf),
        (flat - np.inf, x),
        (x, flat - np.inf),
        (having(x, np.nan), having(x, -np.inf)),
        (having(x, -np.inf), having(x, np.nan)),
        (x, having(x, np.inf)),
    ]
    return [stored(np.array(side), dtype) for side in zip(*pairs, strict=True)]


def run(op, p, q, dy, sides=SIDES, device="cpu", **options):
    """The value, and the gradient by each of `sides`, through PyTorch."""
    tensors = {name: as_tensor(each).to(device) for name, each in zip(SIDES, (p, q), strict=True)}
    if "where" in options:
        options["where"] = as_tensor(options["where"]).to(device)
    wanted = [tensors[name].requires_grad_() for name in sides]
    value = getattr(hm, op)(**tensors, **options)
    gradients = torch.autograd.grad(value, wanted, as_tensor(dy).to(device)) if sides else ()
    return [as_numpy(each.detach(), "a result") for each in (value, *gradients)]


def upstream(p, q, axis=-1):
    dtype = "float64" if 8 in (p.itemsize, q.itemsize) else "float32"
    return np.array(np.random.default_rng(1).normal(0.3, 1, np.delete(p.shape, axis)), dtype)


def assert_right(got, op, *inputs, **options):
    wrong = hm.reference.violations(got, op, *inputs, **options)
    exact = hm.reference.exact_and_bound(op, *inputs, **options)[0] if wrong.any() else None
    assert exact is None, f"{op}: {wrong.sum()} wrong, from {np.argwhere(wrong)[0]}: {got[wrong]} {exact[wrong]}"


def assert_within_bounds(op, p, q, sides=SIDES, device="cpu", **options):
    """Run an op, judge its value and gradients, and return them."""
    dy = upstream(p, q, options.get("axis", -1))
    value, *gradients = run(op, p, q, dy, sides, device, **options)
    assert value.dtype == dy.dtype and not np.signbit(value[~np.isnan(value)]).any()
    assert_right(value, op, p, q, **options)
    for by, gradient in zip(sides, gradients, strict=True):
        assert gradient.dtype == (p if by == "p_logits" else q).dtype
        assert_right(gradient, f"{op}_gradient", p, q, dy, by=by, **options)
    return value, *gradients
