"""Sampling and the cache in `generate`."""

import pytest
import torch
import transformers as hf
from tiny_models import assert_close, pair, prompt, reasons

from halfmax.cli.bench.model_tasks import cache_argument
from halfmax.models.huggingface.cache import Buffer
from halfmax.models.huggingface.generation import with_draw

DRAWS = 20_000
SCORES = torch.tensor([1.0, 3.0, 2.0, -1.0, 2.0, 0.5, 2.0, -torch.inf, 0.0])
FILTERS = {
    "none": [],
    "ties at the k-th": [hf.TopKLogitsWarper(2)],
    "k above the classes": [hf.TopKLogitsWarper(50)],
    "all four": [
        hf.TemperatureLogitsWarper(2.0),
        hf.TopKLogitsWarper(7),
        hf.TopPLogitsWarper(0.9),
        hf.MinPLogitsWarper(0.3),
    ],
    "top-p of 0": [hf.TopPLogitsWarper(0.0)],
    "another order": [hf.TopPLogitsWarper(0.95), hf.TemperatureLogitsWarper(5.0)],
    "a filter that stays": [hf.TemperatureLogitsWarper(2.0), hf.EpsilonLogitsWarper(0.08)],
    "at least four": [hf.TopPLogitsWarper(0.1, min_tokens_to_keep=4)],
    "a finite filler": [hf.TopKLogitsWarper(1, filter_value=0.0)],
}


@pytest.mark.parametrize("name", FILTERS)
def test_tokens_have_transformers_distribution(name):
    expected = DRAWS * hf.LogitsProcessorList(FILTERS[name])(None, SCORES[None])[0].softmax(-1)
    torch.manual_seed(0)
    counts = with_draw(FILTERS[name])(None, SCORES.repeat(DRAWS, 1)).argmax(-1).bincount(minlength=len(SCORES))
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt()).all()


def test_generate_draws_from_the_filtered_logits(calls):
    _, fast, _ = pair("llama")
    options = {
        "do_sample": True,
        "top_k": 3,
        "max_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    torch.manual_seed(0)
    result = fast.generate(**prompt(fast), **options)
    logits, tokens = torch.stack(result.logits, 1), result.sequences[:, -6:, None]
    ranks = (logits > logits.gather(-1, tokens)).sum(-1)
    assert set(ranks.flatten().tolist()) == {0, 1, 2}
    assert calls.count("sample") == 6
    torch.manual_seed(0)
    assert torch.equal(fast.generate(**prompt(fast), **options).sequences, result.sequences)


class Halve(hf.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores / 2


@pytest.mark.parametrize(
    ("options", "reason"), [({"output_scores": True}, "scores"), ({"logits_processor": [Halve()]}, "Halve")]
)
def test_scores_or_a_custom_processor_get_the_stock_sampler(options, reason):
    stock, fast, report = pair("llama")
    results = []
    for model in (fast, stock):
        torch.manual_seed(0)
        results.append(
            model.generate(
                **prompt(model), do_sample=True, top_p=0.9, max_new_tokens=5, return_dict_in_generate=True, **options
            )
        )
    assert torch.equal(results[0].sequences, results[1].sequences)
    torch.testing.assert_close(results[0].scores, results[1].scores, rtol=0, atol=1e-3)
    assert reason in reasons(report, "sampling")


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_cache_is_afterwards_what_the_stock_model_leaves(family, monkeypatch):
    monkeypatch.setattr("halfmax.models.huggingface.cache._MIN_ROOM", 2)
    caches = []
    for model in pair(family)[:2]:
        cache, tokens = hf.DynamicCache(config=model.config), prompt(model)["input_ids"]
        for _ in range(2):
            tokens = model.generate(tokens, max_new_tokens=9, **{cache_argument(model): cache})
        caches.append(cache)
    for theirs, ours in zip(caches[0].layers, caches[1].layers, strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
        assert ours.get_seq_length() == theirs.get_seq_length()
        assert ours.keys.is_contiguous()
        assert_close(ours.keys, theirs.keys)
        assert_close(ours.values, theirs.values)


def test_a_buffer_appends_in_place_and_never_rewrites_what_it_gave_out():
    buffer, tokens = Buffer(), torch.arange(10.0).view(1, 1, 10, 1)
    first = buffer.cat(tokens[:, :, :3], tokens[:, :, 3:4])
    second = buffer.cat(first, tokens[:, :, 4:5])
    assert second.data_ptr() == first.data_ptr()
    after_a_crop = buffer.cat(second[:, :, :2], tokens[:, :, 9:])
    assert (second.flatten().tolist(), after_a_crop.flatten().tolist()) == ([0, 1, 2, 3, 4], [0, 1, 9])
