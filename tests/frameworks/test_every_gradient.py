"""Every way of taking a gradient is held to the reference, on seeded rows of the kinds that break gradients."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np
import pytest
from frameworks.ways import BY_FORMULA, WAYS, two_devices
from jax.sharding import PartitionSpec
from support import slow, stored

import halfmax as hm

ROWS, CLASSES = 24, 6


def draw(dtype, seed=0):
    """Operands by name. The rows cycle through eight kinds."""
    rng, lowest = np.random.default_rng(seed), float(ml_dtypes.finfo(dtype).min)
    x, rows, winner = rng.normal(0, 2, (ROWS, CLASSES)), np.arange(ROWS), rng.integers(CLASSES, size=ROWS)
    is_winner, kind = winner[:, None] == np.arange(CLASSES), rows[:, None] % 8
    is_masked = ~is_winner & (rng.random(x.shape) < 0.5)
    is_dominant = is_winner & np.isin(kind, (1, 2, 3, 4))
    x += is_dominant * rng.uniform(8, 45, (ROWS, 1)) + (kind == 2) * 300
    x[is_masked & np.isin(kind, (3, 5))] = -np.inf
    x[is_masked & np.isin(kind, (4, 6))] = lowest
    x[7], x[15] = -np.inf, lowest

    # The first two thirds of the rows ask about their winner alone, where the textbook formulas cancel.
    asks_winner = rows < 2 * ROWS // 3
    probabilities = np.where(asks_winner[:, None], is_winner, rng.dirichlet(np.ones(CLASSES), ROWS) * ~is_masked)
    per_row = "float64" if dtype == "float64" else "float32"
    return {
        "x": stored(x, dtype),
        "where": is_winner | (kind == 7) | (rng.random(x.shape) < 0.7),
        "b": stored(np.where(is_masked, 0, rng.uniform(0.1, 3, x.shape)), dtype),
        "index": np.where(rows == 17, -100, np.where(asks_winner, winner, rng.integers(CLASSES, size=ROWS))),
        "probabilities": stored(probabilities, dtype),
        "weight": stored([0.5, 0, 2, 1, 0, 3], per_row),
        "dy": stored(np.where(asks_winner[:, None], 4 * is_winner, rng.normal(size=x.shape)), dtype),
        "dy of a row": stored(rng.choice([4, -1, 0.375], ROWS), dtype),
        "dloss": stored(rng.choice([4, -1, 0.375], ROWS), per_row),
    }


class Case(NamedTuple):
    operands: tuple[str, ...]
    """The first is differentiated."""
    upstream: str
    function: Callable
    exact_and_bound: Callable
    """(dy, dtype, **operands)"""
    temperature: float = 1.0


def _softmax_case(op, *names, **options):
    def function(x, *others):
        return getattr(hm, op)(x, where=others[0] if others else None, **options)

    def exact_and_bound(dy, dtype, x, **others):
        return hm.reference.exact_and_bound(f"{op}_gradient", x, dy, dtype=dtype, **others, **options)

    return Case(("x", *names), "dy", function, exact_and_bound, options.get("temperature", 1.0))


def _logsumexp_case(*names, **options):
    def function(*operands):
        return hm.logsumexp(**{names[i]: each for i, each in enumerate(operands)}, axis=-1, **options)

    def exact_and_bound(dy, dtype, x, **others):
        others |= {"axis": -1, "by": names[0], "dtype": dtype}
        return hm.reference.exact_and_bound("logsumexp_gradient", x, dy, **others, **options)

    return Case(names, "dy of a row", function, exact_and_bound, options.get("temperature", 1.0))


def _cross_entropy_case(target, *names, **options):
    def function(x, target, weight=None):
        return hm.cross_entropy(x, target, weight=weight, reduction="none", **options)

    def exact_and_bound(dy, dtype, x, **others):
        labels, others = others.pop(target), others | {"reduction": "none", "grad_scale": dy, "dtype": dtype}
        return hm.reference.exact_and_bound("cross_entropy_grad", x, labels, **others, **options)

    return Case(("x", target, *names), "dloss", function, exact_and_bound)


def _log_prob_bound(dy, dtype, x, index):
    return hm.reference.exact_and_bound("log_prob_and_entropy_backward", x, index, dy, 0, temperature=0.7, dtype=dtype)


def _entropy_bound(dy, dtype, x):
    return hm.reference.exact_and_bound("log_prob_and_entropy_backward", x, None, 0, dy, dtype=dtype)


CASES = {
    "softmax": _softmax_case("softmax"),
    "softmax, mask": _softmax_case("softmax", "where", temperature=0.7),
    "log_softmax": _softmax_case("log_softmax"),
    "log_softmax, mask": _softmax_case("log_softmax", "where", temperature=0.7),
    "logsumexp": _logsumexp_case("x"),
    "logsumexp, mask": _logsumexp_case("x", "where", temperature=0.7),
    "weighted logsumexp by x": _logsumexp_case("x", "b"),
    "weighted logsumexp by b": _logsumexp_case("b", "x"),
    "cross_entropy": _cross_entropy_case("index"),
    "cross_entropy, probabilities": _cross_entropy_case("probabilities"),
    "cross_entropy, options": _cross_entropy_case("index", "weight", label_smoothing=2**-20, z_loss=1e-9),
    "log_prob": Case(("x", "index"), "dloss", lambda x, i: hm.log_prob(x, i, temperature=0.7), _log_prob_bound, 0.7),
    "entropy": Case(("x",), "dloss", lambda x: hm.entropy(x), _entropy_bound),
}


def cost_of_rounding_the_shift(case, dy, dtype, operands):
    """How far the gradient can move when a formula rounds (x - max) / temperature, which kernels never do.

    Each rounding moves an exponent by at most u of its size, as moving x by u * |x - max| would. There are three
    with a temperature (the difference, the temperature, the quotient) and one without. The classes' effects add up.
    """
    x, u = operands["x"].astype(np.longdouble), 2.0**-53 if dtype == "float64" else 2.0**-24
    row_max = x.max(-1, keepdims=True, where=operands.get("where", True), initial=-np.inf)
    exact, cost = case.exact_and_bound(dy, dtype, **operands)[0], 0
    with np.errstate(invalid="ignore"):
        steps = (1 if case.temperature == 1 else 3) * u * np.nan_to_num(np.abs(x - row_max), posinf=0)
        for is_moved in np.eye(CLASSES):
            moved = case.exact_and_bound(dy, dtype, **operands | {"x": x - is_moved * steps})[0]
            cost = cost + np.nan_to_num(np.abs(moved - exact))
    return cost


def assert_within(got, exact, allowed):
    assert got.shape == exact.shape
    wrong = hm.reference.errors(got, exact) > allowed
    assert not wrong.any(), f"at {np.argwhere(wrong).tolist()}: {got[wrong]}, not {exact[wrong].astype(float)}"


def assert_right_gradient(way, dtype, name, is_formula):
    case, drawn = CASES[name], draw(dtype, seed=list(WAYS).index(way))
    dy, operands = drawn[case.upstream], {each: drawn[each] for each in case.operands}
    got = WAYS[way](case.function, dy, *operands.values())
    exact, allowed = case.exact_and_bound(dy, dtype, **operands)
    if is_formula:
        allowed = allowed + cost_of_rounding_the_shift(case, dy, dtype, operands)
    assert got.dtype == dtype
    assert_within(got, exact, allowed)


OTHER_FORMATS = [("torch", "bfloat16"), slow("jax.jit", "float64"), slow("another device", "float64")]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("way", "dtype"), [(way, "float32") for way in WAYS] + OTHER_FORMATS)
def test_a_gradient_keeps_its_bound_and_special_values(way, dtype, name):
    assert_right_gradient(way, dtype, name, way in BY_FORMULA)


def test_so_does_jaxs_formula_for_other_devices(without_kernels):
    for name in CASES:
        assert_right_gradient("jax.jit", "float32", name, is_formula=True)


MIXES = [
    pytest.param(name, varies, id=f"{name}, varying {[*itertools.compress(case.operands, varies)]}")
    for name, case in CASES.items()
    for varies in itertools.product([False, True], repeat=len(case.operands))
]


@pytest.mark.parametrize(("name", "varies"), MIXES)
def test_shard_map_with_each_mix_of_replicated_and_varying_operands(name, varies):
    case, draws = CASES[name], [draw("float32", seed) for seed in (20, 21)]
    dy, flags = draws[0][case.upstream], dict(zip(case.operands, varies, strict=True))
    by_device = [{key: (own if flag else draws[0])[key] for key, flag in flags.items()} for own in draws]
    whole = [np.concatenate([own[key] for own in draws]) if flag else draws[0][key] for key, flag in flags.items()]
    specs = tuple(PartitionSpec("devices" if flag else None) for flag in varies)
    mapped = jax.shard_map(case.function, mesh=two_devices(), in_specs=specs, out_specs=PartitionSpec("devices"))
    got = WAYS["jax.jit"](mapped, np.concatenate([dy, dy]), *whole)

    exact, allowed = zip(*[case.exact_and_bound(dy, "float32", **own) for own in by_device], strict=True)
    if varies[0]:
        assert_within(got, np.concatenate(exact), np.concatenate(allowed))
    else:  # The devices' gradients are added, with one more rounding.
        assert_within(got, sum(exact), sum(allowed) + 2.0**-24 * np.abs(sum(exact)))
