"""Calls of attention for the tests. Each mix of formats compiles a kernel, so there are few: see `KERNELS`."""

import numpy as np
from support import assert_judged_right, logits, stored

import halfmax as hm

KERNELS = ["bfloat16", "float32"]
"""The formats that most tests use. Masks, sizes and strides are run-time values, and compile nothing."""


def operands(dtype, heads=(4, 2), queries=5, keys=300, sizes=(24, 24), batch=(), spread=1.0, seed=0):
    """Values do not average to 0, so that a lost or misweighted key shows."""
    return (
        logits((*batch, heads[0], queries, sizes[0]), dtype, spread, 0.0, seed),
        logits((*batch, heads[1], keys, sizes[0]), dtype, spread, 0.0, seed + 1),
        logits((*batch, heads[1], keys, sizes[1]), dtype, 1.0, 0.5, seed + 2),
    )


def random_call(seed, dtype, most_keys=700):
    """Any sizes, and any mix of the options."""
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    key_heads, group, size = one_of(1, 2, 3), one_of(1, 1, 2, 3, 7), one_of(1, 5, 16, 33, 64, 80)
    queries, keys = one_of(1, 1, 2, 5, 17, 70), int(rng.integers(1, one_of(9, 70, most_keys)))
    keys, batch = one_of(keys, keys, queries), one_of((), (1,), (2,), (2, 1))
    sizes = size, one_of(size, size, 3, 72)
    inputs = operands(dtype, (key_heads * group, key_heads), queries, keys, sizes, batch, one_of(0.1, 1, 4), seed)
    scores = (*batch, key_heads * group, queries, keys)

    def mask_shape():
        return [one_of(1, size, size) for size in scores][rng.integers(len(scores)) :]

    options = {"scale": one_of(None, None, 0.3, -1.0), "softcap": one_of(None, None, None, 2.0, 50.0)}
    if rng.random() < 0.5:
        options |= {"causal": True, "window": one_of(None, None, 1, 7, 290)}
    if rng.random() < 0.5:
        shape = mask_shape()
        start, end = np.sort(rng.integers(0, keys + 1, (2, *shape[:-1], 1)), axis=0)
        in_range = (start <= np.arange(keys)) & (np.arange(keys) <= end)
        options["where"] = one_of(in_range, rng.random(shape) < one_of(0.01, 0.7))
    if rng.random() < 0.4:
        bias = rng.normal(0, 3, mask_shape())
        options["bias"] = stored(np.where(rng.random(bias.shape) < one_of(0, 0.2, 0.99), -np.inf, bias), dtype)
    return inputs, options


def assert_right(*inputs, **options):
    """Run attention on NumPy arrays, judge every element, and return the result."""
    y = hm.attention(*inputs, **options)
    assert y.dtype == inputs[0].dtype.newbyteorder("=")
    assert_judged_right(y, "attention", *inputs, **options)
    return y
