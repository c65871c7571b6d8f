"""Calls with every option, on float64 inputs of shape (3, 4, 5), for the derivative checks of both frameworks."""

import numpy as np

import halfmax as hm

SHAPE = (3, 4, 5)
MASK = np.random.default_rng(0).random((3, 1, 5)) < 0.7
MASK[:, :, 0] = True
MASK[1] = False


def finite(xp, values):
    return xp.where(xp.isfinite(values), values, 0.0)


CALLS = {
    "softmax": lambda xp, x, z: hm.softmax(x) * z,
    "softmax, all options": lambda xp, x, z: hm.softmax(x, (0, 2), where=xp.asarray(MASK), temperature=0.7) * z,
    "softmax, scaled": lambda xp, x, z: hm.softmax(x, alpha=-2.5, temperature=3) * z,
    "log_softmax": lambda xp, x, z: hm.log_softmax(x, 1) * z,
    "log_softmax, all options": lambda xp, x, z: (
        finite(xp, hm.log_softmax(x, (1, 2), where=xp.asarray(MASK), temperature=0.7)) * z
    ),
    "logsumexp": lambda xp, x, z: hm.logsumexp(x * z),
    "logsumexp, all options": lambda xp, x, z: finite(xp, hm.logsumexp(x * z, (1, 2), where=xp.asarray(MASK))),
    "logsumexp, weights": lambda xp, x, z: hm.logsumexp(x, -1, b=z[0] * z[0]),
    "logsumexp, signs": lambda xp, x, z: xp.multiply(*hm.logsumexp(x, -1, b=z, return_sign=True)),
    "softmax_backward": lambda xp, x, z: hm.softmax_backward(x, z, (1, 2), where=xp.asarray(MASK)),
    "log_softmax_backward": lambda xp, x, z: hm.log_softmax_backward(x, z, alpha=0.5),
}


def inputs():
    return list(np.random.default_rng(1).normal(size=(2, *SHAPE)))
