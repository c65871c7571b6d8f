"""Rows that are hard to cut, and the ways of running a sampler on NumPy arrays.

Each mix of kernel, format and mask compiles, so these tests keep to the mixes in `MIXES`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from support import stored

from halfmax.verify.arrays import as_numpy, as_tensor

MIXES = [("float32", False), ("bfloat16", False), ("float16", True), ("float64", True)]
"""A format, and whether it comes with a mask."""

SHAPES_OF_ROWS = {
    "normal": lambda rng, shape: rng.normal(0, 3, shape),
    "flat": lambda rng, shape: rng.normal(0, 0.2, shape),
    "equal": lambda rng, shape: np.full(shape, -2.5),
    "few values": lambda rng, shape: rng.integers(-2, 2, shape) * rng.choice([-1.0, 1.0], shape),
    "ascending": lambda rng, shape: np.sort(rng.normal(0, 1, shape)),
    "descending": lambda rng, shape: -np.sort(rng.normal(0, 1, shape)),
    "far from zero": lambda rng, shape: rng.normal(-3000, 4, shape),
    "many scales": lambda rng, shape: rng.normal(0, 1, shape) * 10.0 ** rng.integers(-44, 3, shape),
    "mostly -inf": lambda rng, shape: np.where(rng.random(shape) < 0.97, -np.inf, rng.normal(0, 2, shape)),
    "periodic": lambda rng, shape: rng.normal(0, 0.1, shape) + 4 * (np.arange(shape[1]) % 32 == 0),
}


def rows_of(kind, shape, dtype, has_mask, seed=0):
    """Logits and their mask. Every row has a class left, and what the mask leaves out is NaN."""
    rng = np.random.default_rng(seed)
    x, where = SHAPES_OF_ROWS[kind](rng, shape), rng.random(shape) < 0.8 if has_mask else np.ones(shape, bool)
    some = rng.integers(shape[1])
    x[:, some], where[:, some] = np.where(np.isinf(x[:, some]), 0, x[:, some]), True
    return stored(np.where(where, x, np.nan), dtype), where if has_mask else None


@st.composite
def batches(draw, rows, mixes=MIXES):
    length = draw(st.sampled_from([1, 2, 7, 32, 33, 255, 256, 1000, 2600, 9001]))
    kind, mix = draw(st.sampled_from(list(SHAPES_OF_ROWS))), draw(st.sampled_from(mixes))
    return rows_of(kind, (rows, length), *mix, draw(st.integers(0, 1000)))


def _converted(convert, value):
    return convert(value) if isinstance(value, np.ndarray) else value


def on_tensors(function, x, **options):
    results = function(as_tensor(x), **{name: _converted(_tensor, each) for name, each in options.items()})
    return jax.tree.map(lambda each: as_numpy(each, "result"), results)


def _tensor(array):
    return as_tensor(array) if array.dtype != bool else as_tensor(array.view("int8")).bool()


def on_jax_arrays(function, x, **options):
    """Under `jit`, with the arrays traced. `uniform` stays on the host, where it can be float64."""
    arrays = {name: each for name, each in options.items() if isinstance(each, np.ndarray) and name != "uniform"}
    with jax.enable_x64(x.dtype == "float64"):
        results = jax.jit(lambda x, arrays: function(x, **options | arrays))(jnp.asarray(x), arrays)
    return jax.tree.map(np.asarray, results)


def by_formula(function, x, **options):
    """As on a CUDA device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("halfmax.frontends.torch.private.plain_cpu_layouts", lambda inputs: None)
        patch.setattr("halfmax.frontends.torch.launch.has_kernels", lambda tensor: False)
        return on_tensors(function, x, **options)


def without_float64(function, x, **options):
    """As JAX runs it on an accelerator."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("halfmax.frontends.jax.lowering.plan_for_cpu", lambda *_: (None, None))
        return on_jax_arrays(function, x, **options)


def on_arrays(function, x, **options):
    return function(x, **options)


WAYS = {each.__name__: each for each in (on_arrays, on_tensors, on_jax_arrays, by_formula, without_float64)}
