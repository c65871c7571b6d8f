"""Loops that live on `bias=`: a Sinkhorn iteration and a matrix product, both in the log domain, against jitted JAX."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import halfmax as hm
from halfmax.cli.bench.races import Race

EPSILON = 0.05
"""The strength of the entropic regularisation."""
LogSumExp = Callable[..., Any]


def races(seed: int, quick: bool) -> Iterator[Race]:
    rng, size = np.random.default_rng(seed), 400 if quick else 2000
    rows, columns = rng.integers(size // 2, size * 3 // 2, 2) if seed else (size, size)
    n, k, m = rng.integers(size // 20, size // 5, 3) if seed else (size // 8,) * 3
    with jax.enable_x64(True):
        for dtype in ("float32",) if quick else ("float32", "float64"):
            x = -np.square(rng.random((rows, 1, 2)) - rng.random((columns, 2))).sum(-1).astype(dtype)
            g, group = rng.normal(size=columns).astype(dtype), f"Sinkhorn, {rows} x {columns}"
            yield from _races(group, dtype, _iteration, x / EPSILON, g)
            yield from _races(f"{group}, with temperature=", dtype, partial(_iteration, temperature=EPSILON), x, g)
            a, b = (rng.normal(0, 3, shape).astype(dtype) for shape in ((n, k), (k, m)))
            yield from _races(f"log-domain product, {n} x {k} x {m}", dtype, _product, a, b)


def _iteration(logsumexp: LogSumExp, x: Any, g: Any, temperature: float = 1.0) -> Any:
    """Both potentials' updates, for uniform marginals. x is minus the cost."""
    f = -logsumexp(x, 1, bias=g, temperature=temperature)
    return -logsumexp(x, 0, bias=f[:, None], temperature=temperature)


def _product(logsumexp: LogSumExp, a: Any, b: Any) -> Any:
    return logsumexp(a[:, :, None], 1, bias=b)


def _races(group: str, dtype: str, job: Callable[..., Any], *inputs: Any) -> Iterator[Race]:
    arrays = [jax.numpy.asarray(each) for each in inputs]
    ours, theirs = (jax.jit(partial(job, logsumexp)) for logsumexp in (hm.logsumexp, _jax_logsumexp))
    peers = {"jax": lambda: theirs(*arrays).block_until_ready()}
    verdicts: list[bool] = []
    job(partial(_judged, verdicts), *inputs)
    yield Race(group, f"{dtype}, NumPy", partial(job, hm.logsumexp, *inputs), peers, lambda: all(verdicts))

    def has_the_same_bits() -> bool:
        return all(verdicts) and np.array_equal(ours(*arrays), job(hm.logsumexp, *inputs))

    yield Race(group, f"{dtype}, jitted", lambda: ours(*arrays).block_until_ready(), peers, has_the_same_bits)


def _jax_logsumexp(x: Any, axis: int, bias: Any, temperature: float = 1.0) -> Any:
    return jax.nn.logsumexp(x / temperature + bias, axis)


def _judged(verdicts: list[bool], x: Any, axis: int, **options: Any) -> Any:
    """`hm.logsumexp`, with its first few results held to their bound."""
    result, first = hm.logsumexp(x, axis, **options), np.s_[:, :8] if axis == 0 else np.s_[:8]
    verdicts.append(not hm.reference.violations(result[:8], "logsumexp", x[first], axis=axis, **options).any())
    return result
