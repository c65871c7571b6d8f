"""`sample`'s sources of randomness, its errors, and the frameworks' compilers and transforms."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from sampling.cases import by_formula, on_jax_arrays, without_float64
from scipy.stats import chisquare

import halfmax as hm
from halfmax.frontends import frontend_for

ROW = np.float32([0.5, 2, -1, 1, 1, -np.inf, 0, -3, 1.5])
ROWS = np.tile(ROW, (8000, 1))
OPTIONS = {"temperature": 1.3, "top_k": 7, "top_p": 0.95}
ARRAYS = {"numpy": np.asarray, "torch": torch.from_numpy, "jax": jnp.asarray}


def _by_default():
    np.random.seed(1)  # noqa: NPY002
    torch.manual_seed(1)


SOURCES = {
    "default": _by_default,
    "seed": lambda: 2,
    "NumPy generator": lambda: np.random.default_rng(3),
    "PyTorch generator": lambda: torch.Generator().manual_seed(4),
    "JAX key": lambda: jax.random.key(5),
    "raw JAX key": lambda: jax.random.PRNGKey(6),
}
PAIRS = [
    (library, name) for library in ARRAYS for name in SOURCES if library != "jax" or "JAX" in name or name == "seed"
]


def assert_distributed_right(drawn):
    p, counts = hm.reference.sampling_probabilities(ROW, **OPTIONS), np.bincount(np.asarray(drawn), minlength=len(ROW))
    assert not counts[p == 0].any()
    assert chisquare(counts[p > 0], p[p > 0] * counts.sum()).pvalue > 1e-3


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(("library", "source"), PAIRS)
def test_each_source_is_unbiased_and_repeatable(library, source):
    x = ARRAYS[library](ROWS)
    drawn, again = (hm.sample(x, rng=SOURCES[source](), **OPTIONS) for _ in range(2))
    assert type(drawn) is type(x)
    assert np.array_equal(drawn, again)
    assert_distributed_right(drawn)


@pytest.mark.parametrize(
    ("library", "source"), [each for each in PAIRS if each[1] == "default" or "generator" in each[1]]
)
def test_a_generator_advances(library, source):
    x, rng = ARRAYS[library](ROWS), SOURCES[source]()
    assert not np.array_equal(hm.sample(x, rng=rng), hm.sample(x, rng=rng))


@pytest.mark.parametrize(("library", "source"), PAIRS)
def test_each_source_has_53_bits(library, source):
    x = ARRAYS[library](ROWS)
    parts = frontend_for(x).random_uniform(SOURCES[source](), (400,), x)
    bits = (sum(np.asarray(each, float) for each in parts if each is not None) * 2**53).astype(np.int64)
    assert np.all(abs((bits[:, None] >> np.arange(53) & 1).mean(0) - 0.5) < 0.12)


def test_torch_compile_draws_afresh():
    torch.manual_seed(0)
    function, x = compiled(partial(hm.sample, **OPTIONS)), torch.from_numpy(ROWS)
    assert not torch.equal(function(x), function(x))
    assert_distributed_right(function(x))


@pytest.mark.parametrize(
    "options", [{"rng": 3, "top_k": torch.tensor([1, 5, 0])}, {"uniform": [0.1, 0.5, 0.9], "top_p": [0.5, 0.7, 1]}]
)
def test_torch_compile_agrees_with_eager(options):
    function, x = partial(hm.sample, **options), torch.from_numpy(ROWS[:3])
    assert torch.equal(compiled(function)(x), function(x))


def test_torch_compile_takes_new_sizes_and_settings():
    function = compiled(lambda x, top_p, seed: hm.sample(x, top_p=top_p, rng=seed))
    for count in (2, 3, 4):
        x, top_p = torch.from_numpy(ROWS[:count]), count / 5
        assert torch.equal(function(x, top_p, count), hm.sample(x, top_p=top_p, rng=count))


def test_numpy_settings_of_any_layout_serve_tensors():
    options = {
        "uniform": np.linspace(0, 0.99, 9)[::-1],
        "top_p": np.broadcast_to(0.9, 9),
        "top_k": np.arange(9, dtype=">i2"),
    }
    assert (
        hm.sample(torch.from_numpy(ROWS[:9]), **options).tolist() == hm.reference.sample(ROWS[:9], **options).tolist()
    )


def test_vmap():
    torch.manual_seed(0)
    assert_distributed_right(torch.vmap(partial(hm.sample, **OPTIONS), randomness="different")(torch.from_numpy(ROWS)))
    keys = jax.random.split(jax.random.key(0), len(ROWS))
    assert_distributed_right(jax.jit(jax.vmap(lambda key: hm.sample(jnp.asarray(ROW), rng=key, **OPTIONS)))(keys))


def test_a_traced_number_serves_every_row():
    function = jax.jit(lambda options: hm.sample(jnp.asarray(ROWS), rng=jax.random.key(0), **options))
    assert_distributed_right(function(OPTIONS))


def test_it_stays_out_of_derivatives():
    x = torch.tensor(ROW, requires_grad=True)
    assert not hm.sample(x).requires_grad
    gradient = jax.grad(lambda x: x[hm.sample(x, temperature=0, uniform=0.5)])(jnp.asarray(ROW))
    assert gradient.tolist() == np.eye(len(ROW))[1].tolist()


def test_another_device_never_reads_a_value():
    """A meta tensor has none to read."""
    x = torch.empty(3, 50, device="meta", dtype=torch.bfloat16)
    drawn = hm.sample(x, top_k=[1, 2, 3], top_p=x[:, 0], min_p=0.1, where=x > 0)
    assert (drawn.shape, drawn.dtype, drawn.device) == ((3,), torch.int64, x.device)


@pytest.mark.parametrize("bad", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3])
def test_an_invalid_row(bad):
    x = np.float32([[0, 9, 0], bad])
    for convert in ARRAYS.values():
        with pytest.raises(ValueError, match="row 1 of logits"):
            hm.sample(convert(x), rng=0, top_k=2)
    with pytest.raises(ValueError, match="row 1 of logits"):
        by_formula(hm.sample, x, top_p=0.5)
    for way in (on_jax_arrays, without_float64):
        assert way(hm.sample, x, uniform=0.5, top_p=0.5).tolist() == [1, 3]


def test_a_row_that_is_all_masked():
    with pytest.raises(ValueError, match="no class left"):
        hm.sample(np.float16([1, 2]), where=[False, False])


@pytest.mark.parametrize("way", [on_jax_arrays, without_float64])
def test_a_bad_traced_setting_gives_the_number_of_classes(way):
    options = {
        "temperature": [-1, 1, 1, 1, 0],
        "top_k": [0, -1, 0, 0, 0],
        "top_p": [1, 1, np.nan, 1, 1],
        "min_p": [0, 0, 0, 2, 0],
    }
    drawn = way(hm.sample, ROWS[:5], uniform=0.5, **{name: np.array(each) for name, each in options.items()})
    assert drawn.tolist() == [9, 9, 9, 9, 1]


@pytest.mark.parametrize("library", ARRAYS)
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("temperature", -1, ValueError),
        ("temperature", np.nan, ValueError),
        ("temperature", np.inf, ValueError),
        ("temperature", np.float32([1, -2]), ValueError),
        ("temperature", "1", TypeError),
        ("top_k", -1, ValueError),
        ("top_k", 2.5, TypeError),
        ("top_k", True, TypeError),
        ("top_k", np.float32([1, 2]), TypeError),
        ("top_k", np.int32([1, 2, 3]), ValueError),
        ("top_p", 1.5, ValueError),
        ("top_p", [0.5, np.nan], ValueError),
        ("min_p", np.float32([0.5, np.nan]), ValueError),
        ("min_p", -0.1, ValueError),
        ("uniform", 1.0, ValueError),
        ("uniform", np.float32([0.5, 1]), ValueError),
        ("rng", -1, ValueError),
        ("rng", 0.5, TypeError),
        ("axis", 2, ValueError),
        ("axis", None, TypeError),
        ("where", np.ones(3, bool), ValueError),
    ],
)
def test_a_bad_argument_is_named(library, name, value, error):
    value = ARRAYS[library](value) if isinstance(value, np.ndarray) else value
    with pytest.raises(error, match=name):
        hm.sample(ARRAYS[library](ROWS[:2]), **({} if name == "uniform" else {"rng": 0}) | {name: value})


def test_sources_that_are_refused():
    with pytest.raises(TypeError, match="pass one"):
        hm.sample(ROW, rng=0, uniform=0.5)
    for rng in (None, np.random.default_rng(0)):
        with pytest.raises(TypeError, match="a key"):
            hm.sample(jnp.asarray(ROW), rng=rng)


@pytest.mark.parametrize("library", ARRAYS)
def test_empty_input(library):
    assert hm.sample(ARRAYS[library](ROWS[:0]), rng=0, top_p=0.5).shape == (0,)
    with pytest.raises(ValueError, match="no classes"):
        hm.sample(ARRAYS[library](ROWS[:2, :0]), rng=0)
