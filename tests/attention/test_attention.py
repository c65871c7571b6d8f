"""The CPU kernel, through NumPy."""

import math
import tracemalloc

import numpy as np
import pytest
from attention.calls import KERNELS, assert_right, operands, random_call
from support import FORMATS, assert_same_bits, beside_a_guard_page, logits, slow, stored

import halfmax as hm
from halfmax.backends.cpu import targets

QUERIES = [3, 40]
"""With two heads for each key head: few enough rows to read the keys in place, and enough to pack them."""


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("seeds", [range(48), slow(range(48, 120))])
def test_random_calls_are_within_the_bound(dtype, seeds):
    for seed in seeds[:: 4 if dtype == "float64" else 1]:
        inputs, options = random_call(seed, dtype, 300 if dtype == "float64" else 700)
        assert_right(*inputs, **options)


@pytest.mark.parametrize("target", [targets.runnable_targets()[-1].name], indirect=True)
def test_the_target_without_fused_multiply_add(target):
    for seed in range(20):
        inputs, options = random_call(seed, "float32")
        assert_right(*inputs, **options)


def test_formats_and_byte_orders_may_differ():
    for queries in QUERIES:
        query, key, value = operands("float32", queries=queries)
        bias = logits((queries, 300), "float16", seed=5).astype(">f2")
        assert_right(query.astype(">f4"), stored(key, "float16"), stored(value, "bfloat16"), bias=bias)


def test_a_fully_masked_query():
    zeros, value = np.zeros((2, 1), np.float32), np.float32([[1], [3]])
    assert hm.attention(zeros, zeros, value, where=[[True, True], [False, False]]).tolist() == [[2], [0]]


def test_causal_aligns_the_last_query_with_the_last_key():
    key, value = np.zeros((4, 1), np.float32), np.float32([[1], [3], [5], [7]])
    assert hm.attention(key[:2], key, value, causal=True).tolist() == [[3], [4]]
    assert hm.attention(key[:2], key, value, causal=True, window=2).tolist() == [[4], [6]]
    assert hm.attention(key, key[:2], value[:2], causal=True).tolist() == [[0], [0], [1], [2]]


def test_consecutive_heads_share_a_key_head():
    value = np.float32([1, 2]).reshape(2, 1, 1)
    assert hm.attention(np.zeros((4, 1, 1), np.float32), value, value).ravel().tolist() == [1, 1, 2, 2]


def test_the_bias_is_added_after_the_scale_and_the_cap():
    query, key, value = np.float32([[4]]), np.float32([[1], [0]]), np.float32([[1], [0]])
    y = hm.attention(query, key, value, scale=0.5, softcap=3, bias=np.float32([1, 0]))
    assert y.item() == pytest.approx(1 / (1 + math.exp(-3 * math.tanh(2 / 3) - 1)), rel=1e-6)


@pytest.mark.parametrize("dtype", KERNELS)
@pytest.mark.parametrize("queries", QUERIES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_is_hidden_changes_no_bit(dtype, queries, poison):
    query, key, value = operands(dtype, queries=queries, keys=600)
    is_kept = (np.arange(600) % 5 > 0) & (np.arange(600) < 333)
    bad_key, bad_value = (np.where(is_kept[:, None], each, stored(poison, dtype)) for each in (key, value))
    bad_bias = stored(np.where(is_kept, 0, poison), dtype)
    expected = assert_right(query, key, value, where=is_kept)
    assert_same_bits(hm.attention(query, bad_key, bad_value, where=is_kept, bias=bad_bias), expected)
    assert_same_bits(
        hm.attention(query, bad_key, bad_value, bias=stored(np.where(is_kept, 0, -np.inf), dtype)), expected
    )

    expected = assert_right(query, key, value, causal=True, window=300)
    for each in (key, value):
        each[:, -1] = each[:, : 600 - queries - 299] = poison
    y = hm.attention(query, key, value, causal=True, window=300)
    assert_same_bits(y[:, :-1], expected[:, :-1])
    assert np.isnan(y[:, -1]).all()


@pytest.mark.parametrize("queries", QUERIES)
def test_special_values_that_are_seen(queries):
    query, key, value = operands("float32", queries=queries)
    query[0, 0, 0], value[0, 7, 1], value[0, 290, 2], value[1, 5, 3] = np.nan, np.inf, -np.inf, np.nan
    bias = np.zeros((queries, 300), np.float32)
    bias[1, 280] = np.inf
    y = assert_right(query, key, value, bias=bias)
    assert np.isnan(y[0, 0]).all() and np.isnan(y[:, 1]).all() and np.isnan(y[2:, :, 3]).all()
    assert y[0, 2, 1:3].tolist() == [np.inf, -np.inf]


@pytest.mark.parametrize("dtype", KERNELS)
@pytest.mark.parametrize("queries", QUERIES)
def test_the_ends_of_the_range(dtype, queries):
    query, key, value = operands(dtype, queries=queries, keys=600)
    huge = stored(np.where(value > -0.5, 3e38, -3e38), dtype)
    assert np.isfinite(assert_right(query, key, huge, scale=0.01).astype(np.float32)).all()
    assert_right(query, key, stored(value.astype(float) * 1e-30, dtype))
    for scale in (0, 1e-12, 1e4, 1e15):
        assert_right(query, key, value, scale=scale)
    # Models mask with their format's lowest number, and a padded query then has it on every key.
    lowest = stored(np.where(np.arange(600) < 150 * np.arange(queries)[:, None], 0, -3.38e38), dtype)
    y = assert_right(query, key, value, bias=lowest)
    np.testing.assert_allclose(y[::2, 0].astype(float), value.astype(float).mean(1), rtol=0.01)


@pytest.mark.parametrize("dtype", KERNELS)
@pytest.mark.parametrize("queries", [1, 17])
def test_long_sums_do_not_drift(dtype, queries):
    """Equal terms round the same way every time, and a slowly rising maximum rescales the sums in every block."""
    keys = 40_000
    value = np.broadcast_to(stored(np.linspace(0.1, 0.9, 16), dtype), (keys, 16))
    query, key = np.ones((queries, 1), value.dtype), stored(np.linspace(0, 2, keys)[:, None], dtype)
    assert_right(query, key, value, scale=0)
    assert_right(query, key, stored(np.linspace(0, 1, keys)[:, None], dtype))


@pytest.mark.parametrize("queries", [16, 200])
def test_a_sink_does_not_swallow_the_other_keys(queries):
    """Beside one large term, each of the others is near half a unit in the last place of the sum."""
    bias = np.float32(np.where(np.arange(300) > 0, -np.linspace(12, 21, queries)[:, None], 0))
    value = np.broadcast_to(np.linspace(1, 2, 64, dtype=np.float32), (300, 64))
    assert_right(np.zeros((queries, 1), np.float32), np.zeros((300, 1), np.float32), value, bias=bias)


@pytest.mark.parametrize("queries", [8, 20])
@pytest.mark.parametrize("size", [128, 1024])
def test_long_scores_do_not_drift(queries, size):
    """Two keys nearly tie, and each score is a sum of equal products."""
    rng = np.random.default_rng(0)
    query = np.float32(rng.uniform(1, 2, (100, queries, 1))).repeat(size, -1)
    key = np.float32(rng.uniform(1, 2, (100, 1, 1)) + np.array([[0], [0.003]])).repeat(size, -1)
    assert_right(query, key, np.broadcast_to(np.float32([[1], [-1]]), (100, 2, 1)))


@pytest.mark.parametrize("dtype", KERNELS)
@pytest.mark.parametrize("queries", QUERIES)
def test_any_layout_gives_the_same_bits(dtype, queries):
    inputs = [*operands(dtype, queries=queries, batch=(2,)), logits((2, 4, queries, 300), dtype, seed=7)]
    inputs.append(inputs[-1] > -4)

    def attend(query, key, value, bias, where):
        return hm.attention(query, key, value, bias=bias, where=where, causal=True)

    expected = assert_right(*inputs[:3], bias=inputs[3], where=inputs[4], causal=True)
    for relaid in (
        lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
        lambda x: x.swapaxes(2, 3).copy().swapaxes(2, 3),
        lambda x: x[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1],
        lambda x: x.repeat(3, -1)[..., ::3],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: beside_a_guard_page(x, "start"),
        lambda x: beside_a_guard_page(x, "end"),
    ):
        assert_same_bits(attend(*map(relaid, inputs)), expected)


@pytest.mark.parametrize("queries", QUERIES)
def test_partial_vectors_stay_inside_their_arrays(queries):
    assert_right(*[beside_a_guard_page(each, "end") for each in operands("bfloat16", (2, 1), queries, 37, (13, 5))])


def test_leading_axes_broadcast():
    query, key, value = operands("float32", batch=(2, 3), keys=20)
    assert assert_right(query[:, :1], key[0], value[:1]).shape == (2, 3, 4, 5, 24)
    assert assert_right(query[0, 0, 0], key[0, :, :1], value[0, 0, 0]).shape == (3, 1, 5, 24)


@pytest.mark.parametrize("dtype", KERNELS)
@pytest.mark.parametrize(("heads", "queries"), [((4, 1), 1), ((6, 3), 2), ((2, 1), 40), ((1, 1), 300)])
def test_bits_do_not_depend_on_the_threads(dtype, heads, queries, threads):
    query, key, value = operands(dtype, heads, queries, 3000, (64, 64), spread=4)
    value[0, 2000, 0] = value[0, 2001, 0] = 3e38
    for options in ({}, {"causal": True, "window": 1000}, {"where": np.arange(3000) // 700 == 2}):
        threads(1)
        expected = hm.attention(query, key, value, **options)
        for count in (2, 5):
            threads(count)
            assert_same_bits(hm.attention(query, key, value, **options), expected)


@pytest.mark.parametrize("dtype", KERNELS)
@pytest.mark.parametrize(("queries", "fewer"), [(8, 1), (150, 9)])
def test_bits_do_not_depend_on_other_rows(dtype, queries, fewer):
    query, key, value = operands(dtype, queries=queries, keys=700, batch=(3,))
    starts = np.random.default_rng(0).integers(0, 650, (queries, 1))
    where = (starts <= np.arange(700)) & (np.arange(700) < starts + 300)
    y = hm.attention(query, key, value, where=where)
    assert_same_bits(hm.attention(query[1, :, -fewer:], key[1], value[1], where=where[-fewer:]), y[1, :, -fewer:])


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "sizes"),
    [
        ((4, 2), 0, 5, (3, 3)),
        ((4, 2), 5, 0, (3, 3)),
        ((4, 2), 5, 5, (0, 3)),
        ((4, 2), 5, 5, (3, 0)),
        ((0, 0), 2, 2, (1, 1)),
    ],
)
def test_empty_inputs(heads, queries, keys, sizes):
    for causal in (False, True):
        y = assert_right(*operands("float32", heads, queries, keys, sizes), causal=causal)
        assert y.shape == (heads[0], queries, sizes[1])


@pytest.mark.parametrize("size", [2500, 9000])
def test_heads_as_large_as_the_scratch_and_larger(size):
    assert_right(*operands("bfloat16", (1, 1), 20, 260, (size, size)), causal=True)


def test_only_the_result_is_allocated():
    inputs = [each.swapaxes(0, 1) for each in operands("bfloat16", (2048, 2048), 2, 2, (64, 64))]
    hm.attention(*inputs, causal=True)
    tracemalloc.start()
    y = hm.attention(*inputs, causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes + 10_000


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": np.zeros(8)}, ValueError, r"query has shape \(8,\)"),
        ({"key": np.zeros((2, 2, 7, 9))}, ValueError, r"key has shape \(2, 2, 7, 9\); its last size"),
        ({"value": np.zeros((2, 2, 6, 8))}, ValueError, "value has shape .* heads and length of key"),
        ({"value": np.zeros((2, 1, 7, 8))}, ValueError, "value has shape .* heads and length of key"),
        ({"query": np.zeros((2, 3, 5, 8))}, ValueError, "key has 2 heads; accepted: a divisor of the query's 3"),
        ({"query": np.zeros((3, 4, 5, 8))}, ValueError, "key has shape .* leading axes"),
        ({"where": np.ones((7, 5), bool)}, ValueError, r"where has shape \(7, 5\).*\(2, 4, 5, 7\)"),
        ({"bias": np.ones((1, 2, 4, 5, 7))}, ValueError, "bias has shape"),
        ({"where": np.ones((5, 7))}, TypeError, "where holds float64"),
        ({"bias": np.ones((5, 7), bool)}, TypeError, "bias holds booleans"),
        ({"key": np.zeros((2, 2, 7, 8), complex)}, TypeError, "key holds complex128"),
        ({"window": 3}, ValueError, "needs causal=True"),
        ({"window": 0, "causal": True}, ValueError, "window is 0"),
        ({"window": 2.5, "causal": True}, TypeError, "window is 2.5"),
        ({"causal": "yes"}, TypeError, "causal is 'yes'"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
    ],
)
def test_bad_input_is_refused(changes, error, message):
    given = {"query": np.zeros((2, 4, 5, 8)), "key": np.zeros((2, 2, 7, 8)), "value": np.zeros((2, 2, 7, 8))}
    with pytest.raises(error, match=message):
        hm.attention(**given | changes)


def test_the_bound_rejects_rounded_probabilities_and_a_lost_key():
    query, key, value = operands("bfloat16", (1, 1), 40, 30)
    p = hm.reference.softmax(query.astype(float) @ key.astype(float).mT / math.sqrt(24)).astype(float)
    for weights, is_right in ((p, True), (stored(p, "bfloat16").astype(float), False), (p * (p > 0.002), False)):
        y = stored(weights @ value.astype(float), "bfloat16")
        assert hm.reference.violations(y, "attention", query, key, value).any() != is_right
