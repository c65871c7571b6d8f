"""`sample` with given uniform numbers, against a float64 sort."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling.cases import MIXES, SHAPES_OF_ROWS, WAYS, batches, by_formula, on_arrays, rows_of
from support import beside_a_guard_page, stored

import halfmax as hm
from halfmax.reference.sampling import TOLERANCE

BELOW_ONE = 1 - 2.0**-53
CHOICES = {
    "temperature": [1.0, 1.0, 0.0, 0.05, 0.7, 30.0],
    "top_k": [0, 0, 1, 2, 5, 40, 700, 10**6],
    "top_p": [1.0, 1.0, 0.0, 1e-4, 0.3, 0.5, 0.9, 0.9999],
    "min_p": [0.0, 0.0, 0.0, 1e-9, 0.05, 0.7, 1.0],
}
OPTIONS = st.fixed_dictionaries(
    {name: st.sampled_from(each) for name, each in CHOICES.items()} | {"keep_ties": st.booleans()}
)


def assert_draws_right(x, uniform, way=on_arrays, **options):
    drawn = way(hm.sample, x, uniform=np.asarray(uniform), **options)
    wrong = hm.reference.wrong_draws(drawn, x, uniform=uniform, **options)
    assert not wrong.any(), (drawn[wrong], hm.reference.sample(x, uniform=uniform, **options)[wrong])


def drawn_at(uniform, row, way=on_arrays, where=None, **options):
    """One row, at many values of u."""
    rows = np.broadcast_to(row, (len(uniform), len(row)))
    rows = rows if way is on_arrays else rows.copy()
    return way(hm.sample, rows, uniform=np.asarray(uniform), where=where, **options)


def kept_set(row, way=on_arrays, **options):
    return set(drawn_at(np.linspace(0, BELOW_ONE, 200), row, way, **options).tolist())


@settings(max_examples=250)
@given(batches(6), OPTIONS, st.integers(0, 99))
def test_the_draw_is_that_of_a_sort(batch, options, seed):
    uniform = [0.0, BELOW_ONE, *np.random.default_rng(seed).random(4)]
    assert_draws_right(batch[0], uniform, where=batch[1], **options)
    assert_draws_right(batch[0], uniform, by_formula, where=batch[1], **options)


@settings(max_examples=150)
@given(batches(1), OPTIONS)
def test_the_kept_set_is_that_of_a_sort(batch, options):
    """u goes to the middle of the least likely kept classes. One class more or fewer at the cut would move it off."""
    (row,), where = batch
    fewest, p = (
        hm.reference.sampling_probabilities(batch[0], where=where, slack=slack, **options)[0]
        for slack in (-TOLERANCE, TOLERANCE)
    )
    if np.count_nonzero(fewest) == np.count_nonzero(p):
        wide = np.flatnonzero(p > 4 * TOLERANCE)
        classes = wide[np.argsort(-p[wide], kind="stable")][-60:]
        middles = (np.cumsum(p) - p / 2)[classes]
        assert drawn_at(middles, row, where=where, **options).tolist() == classes.tolist()


@pytest.mark.parametrize("kind", SHAPES_OF_ROWS)
def test_a_large_vocabulary(kind):
    x, _ = rows_of(kind, (5, 200_003), "float32", False)
    top_k, top_p = np.array([0, 0, 50, 150_000, 9000]), np.array([0.5, 0.98, 0.9, 0.9, 1])
    assert_draws_right(x, [0.3, 0.999, 0.5, 0.8, 0.6], top_k=top_k, top_p=top_p)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("dtype", "has_mask"), MIXES[1:3])
def test_each_row_has_its_own_settings(way, dtype, has_mask):
    rng, (x, where) = np.random.default_rng(1), rows_of("normal", (300, 700), dtype, has_mask)
    options = {name: rng.choice(each, len(x)) for name, each in CHOICES.items()}
    assert_draws_right(x, rng.random(len(x)), WAYS[way], where=where, keep_ties=has_mask, **options)


@pytest.mark.parametrize("way", WAYS)
def test_ties_go_to_the_lower_index(way):
    row = np.float32([3, 2, 2, 2, 0])
    assert kept_set(row, WAYS[way], top_k=2) == {0, 1}
    assert kept_set(row, WAYS[way], top_k=2, keep_ties=True) == {0, 1, 2, 3}
    assert kept_set(np.float32([-0.0, 0, -0.0, 0]), WAYS[way], top_p=0.5) == {0, 1}
    assert WAYS[way](hm.sample, row, top_k=2, uniform=0.999) == 1


@pytest.mark.parametrize("way", WAYS)
def test_a_tiny_top_p_keeps_one_class(way):
    assert kept_set(stored([0, 2, 1, -1], "bfloat16"), WAYS[way], top_p=1e-4) == {1}


def test_settings_are_read_from_their_own_row():
    x, uniform = np.broadcast_to(np.float32([2, 1, 0, -1]), (100, 2, 4)), np.linspace(0, BELOW_ONE, 200).reshape(100, 2)
    drawn = hm.sample(x, min_p=[[0.5, 0.1]] * 100, uniform=uniform)
    assert (set(drawn[:, 0]), set(drawn[:, 1])) == ({0}, {0, 1, 2})


@pytest.mark.parametrize("way", WAYS)
def test_a_class_of_probability_1e_12_gets_its_share(way):
    """A search finds the least u that gives each rare class, and the least that gives a later one."""
    row, rare, points = rows_of("normal", (1, 600), "float32", False)[0][0], np.array([0, 255, 300, 599]), 64
    row[rare] = np.log(1e-12 * np.exp(row.astype(float)).sum())
    low, wanted = np.zeros(8, np.int64), np.concatenate([rare, rare + 1])
    for step in 2 ** np.arange(48, -1, -6):
        tried = np.minimum(low[:, None] + step * np.arange(points), 2**53 - 1)
        drawn = drawn_at(tried.ravel() / 2**53, row, WAYS[way]).reshape(tried.shape)
        low = np.where(drawn < wanted[:, None], tried, 0).max(1)
    p = hm.reference.sampling_probabilities(row)[rare]
    assert np.all(abs((low[4:] - low[:4]) / 2**53 - p) <= 1e-4 * p + 2.0**-50)


@pytest.mark.parametrize("way", [on_arrays, by_formula])
@pytest.mark.parametrize(
    ("scale", "temperature"), [(1e38, 1e38), (1e-40, 1e-40), (1e300, 1e300), (1e38, 1), (1, 1e-300)]
)
def test_extreme_logits_and_temperatures(way, scale, temperature):
    x, where = np.random.default_rng(2).uniform(-3, 3, (40, 50)) * scale, np.ones(50, bool)
    x, where = (x, where) if scale > 1e38 else (x.astype(np.float32), None)
    assert_draws_right(
        x, np.linspace(0, BELOW_ONE, 40), way, temperature=temperature, top_p=0.8, min_p=0.01, where=where
    )


def test_layouts_batches_and_threads_change_nothing(threads):
    (x, where), u = rows_of("flat", (12, 40_001), "float16", True), np.random.default_rng(3).random(12)
    options = {"top_p": 0.7, "temperature": 0.6}
    expected = [
        hm.sample(row, where=mask, uniform=each, **options) for row, mask, each in zip(x, where, u, strict=True)
    ]
    threads(3)
    assert hm.sample(x, where=where, uniform=u, **options).tolist() == expected
    assert hm.sample(x.T.copy(), 0, where=where.T, uniform=u, **options).tolist() == expected
    cube, mask = (np.flip(each, 1).copy()[:, ::-1].reshape(3, 4, -1).transpose(1, 2, 0) for each in (x, where))
    assert hm.sample(cube, dim=1, where=mask, uniform=u.reshape(3, 4).T, **options).T.ravel().tolist() == expected


def test_a_strided_row_that_is_too_long_to_copy():
    x, _ = rows_of("normal", (2, 400_000), "float32", False)
    assert_draws_right(np.asfortranarray(x), [0.4, 0.7], top_p=0.9, top_k=np.array([0, 30]))


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("length", [3, 1000, 2601])
def test_nothing_outside_the_row_is_read(side, length):
    x, where = (beside_a_guard_page(each, side) for each in rows_of("normal", (3, length), "float16", True))
    assert_draws_right(x, [0.0, 0.5, BELOW_ONE], where=where, top_k=20, top_p=0.9)


def test_every_target(target):
    for kind in ("few values", "normal"):
        x, _ = rows_of(kind, (4, 9001), "bfloat16", False)
        assert_draws_right(x, [0.1, 0.4, 0.7, 0.9], top_k=np.array([0, 0, 30, 3000]), top_p=np.array([1, 0.8, 0.8, 1]))


def test_the_judge_refuses_wrong_draws():
    x, u = np.log([[0.5, 0.25, 0.25]] * 3), [0.49, 0.51, 0.99]
    assert hm.reference.sample(x, uniform=u).tolist() == [0, 1, 2]
    assert hm.reference.wrong_draws([1, 0, 1], x, uniform=u).all()
    assert hm.reference.wrong_draws([0, 0, 2], x, uniform=u, top_k=2).tolist() == [False, False, True]
