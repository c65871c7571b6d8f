"""`accelerate` on models that are not from transformers."""

import copy

import pytest
import torch
from tiny_models import assert_close, assert_same_gradients, reasons
from torch import nn
from torch.nn import functional as F

import halfmax as hm


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.weight, self.options = nn.Parameter(torch.randn(96, 32) / 4), options
        self.output = nn.Linear(32, 32)

    def forward(self, x):
        query, key, value = F.linear(x, self.weight).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        return self.output(
            F.scaled_dot_product_attention(query[:, :, :6], key, value, **self.options).transpose(1, 2).view(2, 6, 32)
        )


def both(model):
    fast = copy.deepcopy(model)
    return fast, hm.accelerate(fast)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


MODELS = {
    "causal, with fewer queries than keys": lambda: Attention(is_causal=True, scale=0.6),
    "boolean mask": lambda: Attention(attn_mask=torch.rand(6, 9) < 0.6),
    "additive mask": lambda: Attention(attn_mask=torch.randn(2, 1, 6, 9)),
    "encoder layer": lambda: nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True).eval(),
}


@pytest.mark.parametrize("name", MODELS)
def test_attention_and_its_gradients(name, every_call, calls):
    stock, x = MODELS[name](), torch.randn(2, 9, 32)
    fast, _ = both(stock)
    with torch.no_grad():
        assert_close(fast(x), stock(x))
    assert (calls.count("attention"), calls.count("linear")) == (1, 4 if name == "encoder layer" else 2)
    (fast(x).sin().sum() + stock(x).sin().sum()).backward()
    assert_same_gradients(fast, stock)


def test_multihead_attention_still_gives_its_weights(every_call):
    stock, x = nn.MultiheadAttention(32, 4), torch.randn(9, 2, 32)
    for ours, theirs in zip(both(stock)[0](x, x, x), stock(x, x, x), strict=True):
        assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_encoder_that_nests_its_padded_input_still_runs(every_call):
    stock = nn.TransformerEncoder(MODELS["encoder layer"](), 2).eval()
    x, padding = torch.randn(2, 9, 32), torch.arange(9) >= torch.tensor([[9], [5]])
    with torch.no_grad():
        assert_close(both(stock)[0](x, src_key_padding_mask=padding), stock(x, src_key_padding_mask=padding))


def test_a_16_bit_linear_layer_is_halfmaxs_and_its_result_can_be_changed_in_place():
    model, x = nn.Sequential(nn.Linear(32, 48), nn.ReLU(inplace=True)).bfloat16(), torch.randn(2, 9, 32).bfloat16()
    assert hm.accelerate(model).replaced == {"linear": 1}
    result = model(x)
    result.sum().backward()
    assert torch.equal(result, hm.linear(x, model[0].weight, model[0].bias).relu())
    assert torch.equal(model[0].bias.grad, (result > 0).sum((0, 1)).bfloat16())


@pytest.mark.parametrize(
    ("dtype", "native", "reason"),
    [(torch.float32, (), "float32"), (torch.bfloat16, (torch.bfloat16,), "matrix instructions")],
)
def test_what_would_be_no_faster_is_left(dtype, native, reason, monkeypatch, calls):
    monkeypatch.setattr("halfmax.models.choices.NATIVE_FORMATS", native)
    stock, x = nn.Linear(32, 48).to(dtype), torch.randn(200, 32).to(dtype)
    fast, report = both(stock)
    assert torch.equal(fast(x), stock(x))
    assert not calls
    assert reason in str(report)


@pytest.mark.parametrize(("size", "rows", "is_taken"), [(512, 2, True), (512, 17, False), (32, 2, False)])
def test_float32_takes_the_kernel_for_a_few_rows_of_a_large_layer(size, rows, is_taken, calls):
    with torch.no_grad():
        both(nn.Linear(size, size))[0](torch.randn(rows, size))
    assert bool(calls) == is_taken


@pytest.mark.parametrize("x", [torch.ones(3, 32), torch.ones(3, 31).bfloat16()], ids=["format", "size"])
def test_bad_input_gets_pytorchs_error(x):
    with pytest.raises(RuntimeError):
        both(nn.Linear(32, 48).bfloat16())[0](x)


@pytest.mark.parametrize(("cls", "name"), [(nn.Softmax, "softmax"), (nn.LogSoftmax, "log_softmax")])
def test_softmax_modules(cls, name, calls):
    x = torch.randn(300, 100).T
    result = both(cls(dim=0))[0](x)
    assert_close(result, cls(dim=0)(x))
    assert (calls, result.stride()) == ([name], cls(dim=0)(x).stride())


def test_layers_with_other_behaviour_are_left():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(Doubling(4, 4), parametrized, nn.LazyLinear(4), nn.Linear(4, 4, device="meta"), nn.Softmax())
    report = hm.accelerate(model)
    assert [each.module for each in report.left] == list("01234")
    assert "nothing was replaced" in str(report)
    assert "forward of its own" in reasons(report, "linear")


def test_undo_keeps_a_parametrization_that_was_added_later(calls):
    model, x = nn.Linear(32, 48).bfloat16(), torch.randn(3, 32).bfloat16()
    report = hm.accelerate(model)
    nn.utils.parametrize.register_parametrization(model, "weight", nn.Tanh())
    report.undo()
    assert torch.equal(model(x), F.linear(x, model.parametrizations.weight.original.tanh(), model.bias))
    assert not calls
    assert type(nn.utils.parametrize.remove_parametrizations(model, "weight")) is nn.Linear


EXPORTERS = {
    "trace": torch.jit.trace,
    "script": lambda model, x: torch.jit.script(model),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_an_accelerated_model_can_be_exported(exporter):
    stock, x = nn.Sequential(nn.Linear(32, 48), nn.Softmax(-1)), torch.randn(2, 32)
    assert_close(EXPORTERS[exporter](both(stock)[0], x)(x), stock(x))


def test_a_module_with_functional_calls_compiles_whole(every_call):
    stock, x, graphs = Attention(is_causal=True), torch.randn(2, 9, 32), []
    compiled = torch.compile(both(stock)[0], fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(compiled(x), stock(x))
    assert "halfmax.linear" in graphs[0].code
