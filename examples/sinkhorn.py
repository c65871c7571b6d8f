"""Optimal transport between two clouds of points, by Sinkhorn's iteration in the log domain.

python examples/sinkhorn.py
"""

import numpy as np

import halfmax as hm

POINTS, BLUR, SHIFT = 2000, 0.02, 0.5

rng = np.random.default_rng(0)
source, target = rng.random((POINTS, 2)), rng.random((POINTS, 2)) + np.array([SHIFT, 0])
scores = -np.square(source[:, None] - target).sum(-1).astype("float16")
log_mass = np.float32(-np.log(POINTS))

# The plan is exp(scores / BLUR + u + v). Each half step reads the float16 scores and makes no array of their size.
v = np.zeros((1, POINTS), "float32")
for _ in range(200):
    u = log_mass - hm.logsumexp(scores, 1, temperature=BLUR, bias=v, keepdims=True, dtype="float32")
    v = log_mass - hm.logsumexp(scores, 0, temperature=BLUR, bias=u, keepdims=True, dtype="float32")

destinations = hm.softmax(scores, 1, temperature=BLUR, bias=v, dtype="float32")
print(f"A point receives between {destinations.sum(0).min():.4f} and {destinations.sum(0).max():.4f} points' mass.")
print(f"The mean move is {(destinations @ target - source).mean(0).round(2)}, for a shift of [{SHIFT} 0].")
