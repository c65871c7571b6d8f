"""An accelerated model computes what the stock one does."""

import pytest
import torch
from tiny_models import (
    DECODERS,
    FAMILIES,
    UNKNOWN_ATTENTION,
    assert_close,
    assert_same_gradients,
    build,
    inputs,
    pair,
    prompt,
    reasons,
)

import halfmax as hm

pytestmark = pytest.mark.usefixtures("every_call")


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_the_stock_models(family, padded, calls):
    stock, fast, report = pair(family)
    with torch.no_grad():
        assert_close(fast(**inputs(fast, padded)).logits, stock(**inputs(stock, padded)).logits)
    assert calls.count("attention") == report.replaced["attention"]
    assert calls.count("linear") == report.replaced["linear"]


@pytest.mark.parametrize("family", ["llama", "mistral", "bert", "vit"])
def test_eager_attention_is_replaced_too(family, calls):
    stock, fast, _ = pair(family, attn_implementation="eager")
    assert_close(fast(**inputs(fast)).logits, stock(**inputs(stock)).logits)
    assert "attention" in calls


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_its_gradients_are_the_stock_models(family, calls):
    stock, fast, _ = pair(family)
    losses = [model(**inputs(model, labels=True)).loss for model in (fast, stock)]
    assert_close(*losses)
    sum(losses).backward()
    assert_same_gradients(fast, stock)
    assert bool({"linear_cross_entropy", "linear_log_prob"} & set(calls)) == (family in DECODERS)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "t5"])
def test_16_bit_logits_are_as_near_to_float32s_as_the_stock_ones(family):
    """Both sides' errors are mostly the roundings between layers, which they share, so they agree only roughly."""
    stock, fast, _ = pair(family, torch.bfloat16)
    with torch.no_grad():
        ours, theirs = (model(**inputs(model, padded=False)).logits for model in (fast, stock))
        exact = stock.float()(**inputs(stock, padded=False)).logits
    assert ours.dtype == torch.bfloat16
    assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("family", [*DECODERS, "t5", "bart"])
def test_greedy_text_is_the_same(family, options):
    stock, fast, _ = pair(family)
    for padded in (False, True):
        ours, theirs = (model.generate(**prompt(model, padded), max_new_tokens=8, **options) for model in (fast, stock))
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_a_mixtures_experts_are_replaced(implementation, calls):
    stock, fast, _ = pair("mixtral", experts_implementation=implementation)
    x, chosen = torch.randn(3, 32), torch.tensor([[0, 3], [3, 1], [1, 0]])
    ours, theirs = (model.model.layers[0].mlp.experts(x, chosen, x[:, :2].abs()) for model in (fast, stock))
    assert_close(ours, theirs)
    assert calls.count("linear") == 6
    (ours.sin().sum() + theirs.sin().sum()).backward()
    assert_same_gradients(fast, stock)


@pytest.mark.parametrize("family", UNKNOWN_ATTENTION)
def test_an_unknown_variant_of_attention_is_left(family, calls):
    stock, fast, report = pair(family)
    assert_close(fast(**inputs(fast)).logits, stock(**inputs(stock)).logits)
    assert "attention" not in calls
    assert "unknown variant" in reasons(report, "attention")


def test_an_eager_function_that_computes_something_else_is_left(monkeypatch):
    from transformers.models.llama import modeling_llama

    standard = modeling_llama.eager_attention_forward
    monkeypatch.setattr(
        modeling_llama,
        "eager_attention_forward",
        lambda module, query, *args, **kwargs: standard(module, query.clamp(-1, 1), *args, **kwargs),
    )
    assert "attention" not in hm.accelerate(build("llama", attn_implementation="eager")).replaced


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_dropout_runs_the_stock_attention(implementation, calls):
    stock, fast, report = pair("llama", attention_dropout=0.5, attn_implementation=implementation)
    results = []
    for model in (fast, stock):
        torch.manual_seed(0)
        results.append(model.train()(**inputs(model)).logits)
    assert_close(*results)
    assert "attention" not in calls
    assert "dropout" in reasons(report, "attention")


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert"])
def test_attention_weights_are_given_to_whoever_asks(family, calls):
    stock, fast, report = pair(family, attn_implementation="eager")
    ours, theirs = (model(**inputs(model), output_attentions=True).attentions for model in (fast, stock))
    assert_close(torch.stack(ours), torch.stack(theirs))
    assert "attention weights" in reasons(report, "attention")
    fast(**inputs(fast), output_hidden_states=True)
    assert "attention" in calls


def test_a_hook_on_eager_attention_sees_its_weights():
    _, fast, _ = pair("llama", attn_implementation="eager")
    seen = []
    fast.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: seen.append(output[1]))
    fast(**inputs(fast))
    assert seen[0].shape == (3, 4, 13, 13)


def test_the_implementation_can_still_be_changed():
    _, fast, _ = pair("llama")
    fast.set_attn_implementation("eager")
    assert len(fast(**inputs(fast), output_attentions=True).attentions) == 2


def test_packed_sequences_do_not_see_each_other():
    stock, fast, _ = pair("llama")
    given = {"input_ids": inputs(fast)["input_ids"], "position_ids": torch.arange(13)[None] % 5, "use_cache": False}
    assert_close(fast(**given).logits, stock(**given).logits)


def test_a_compiled_decoding_step_has_no_graph_break():
    stock, fast, _ = pair("llama", num_hidden_layers=1)
    graphs = []
    fast.forward = torch.compile(fast.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    options = {"max_new_tokens": 4, "cache_implementation": "static"}
    assert torch.equal(fast.generate(**prompt(fast), **options), stock.generate(**prompt(stock), **options))
    assert all("halfmax.attention" in graph.code and "halfmax.linear" in graph.code for graph in graphs)
    assert graphs
