"""What `accelerate` must leave as it was, and `undo`."""

import copy
import inspect
import json
import pickle
import subprocess
import sys

import pytest
import torch
from tiny_models import build, inputs, pair

import halfmax as hm
from halfmax.cli.bench.model import bench_model

pytestmark = pytest.mark.usefixtures("every_call")


def described(model):
    return [(type(each), sorted(vars(each)), type(vars(each).get("config"))) for each in model.modules()]


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_undo_restores_everything(family, calls):
    model = build(family)
    logits, before = model(**inputs(model)).logits, described(model)
    report = hm.accelerate(model)
    assert hm.accelerate(model).replaced == report.replaced
    model(**inputs(model, labels=True))
    report.undo()
    calls.clear()
    assert described(model) == before
    assert torch.equal(model(**inputs(model)).logits, logits)
    assert not calls
    assert "restored" in str(report)


def test_modules_parameters_hooks_and_signatures_stay():
    def identity(model):
        members = [*model.named_modules(), *model.named_parameters(remove_duplicate=False)]
        return (
            [(name, id(each)) for name, each in members],
            list(model.state_dict()),
            repr(model),
            model.config.to_dict(),
        )

    model, seen = build("llama"), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: seen.append(1))
    before, signature = identity(model), inspect.signature(model.forward)
    hm.accelerate(model)
    model(**inputs(model))
    assert (identity(model), inspect.signature(model.forward), seen) == (before, signature, [1])


def test_a_model_with_the_same_config_does_not_change(calls):
    model = build("llama")
    other = type(model)(model.config)
    hm.accelerate(model)
    other(**inputs(other, labels=True))
    other.generate(**inputs(other), do_sample=True, max_new_tokens=2)
    assert not calls
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_is_accelerated_and_independent(clone, calls):
    stock, fast, report = pair("llama")
    logits, other = fast(**inputs(fast, labels=True)).logits.clone(), clone(fast)
    report.undo()
    torch.nn.init.zeros_(fast.lm_head.weight)
    calls.clear()
    assert torch.equal(other(**inputs(other, labels=True)).logits, logits)
    assert {"attention", "linear", "linear_cross_entropy"} <= set(calls)
    assert other.lm_head.weight is other.model.embed_tokens.weight
    hm.accelerate(other).undo()
    assert described(other) == described(stock)
    assert other.model.layers[0].self_attn.config is other.config


def test_a_saved_model_is_the_stock_one(tmp_path):
    stock, fast, _ = pair("llama")
    stock.save_pretrained(tmp_path / "stock")
    fast.save_pretrained(tmp_path / "fast")
    ours, theirs = (
        {each.name: each.read_bytes() for each in (tmp_path / name).iterdir()} for name in ("fast", "stock")
    )
    assert ours == theirs


def test_an_exported_model_has_only_standard_operators():
    stock, fast, _ = pair("llama", num_hidden_layers=1, use_cache=False)
    program = torch.export.export(fast, (), inputs(fast))
    assert "torch.ops.halfmax" not in program.graph_module.code
    assert torch.equal(program.module()(**inputs(fast)).logits, stock(**inputs(stock)).logits)


def test_importing_halfmax_imports_no_framework_and_other_objects_are_refused():
    code = "import sys, halfmax; assert not {'torch', 'transformers'} & set(sys.modules); halfmax.accelerate([])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith("TypeError: model is a list; accepted: a torch.nn.Module\n")


@pytest.mark.parametrize(("family", "tasks"), [("llama", ["decoding", "prompt,"]), ("vit", ["forward"])])
def test_the_benchmark_times_a_saved_model(family, tasks, tmp_path, capsys):
    build(family, max_position_embeddings=64).save_pretrained(tmp_path)
    bench_model(str(tmp_path), "bfloat16", quick=True, seed=0, as_json=True)
    results = json.loads(capsys.readouterr().out)
    assert [row["task"].split()[0] for row in results["tasks"]] == tasks
    assert 0 < results["errors"]["after"] < 2 * results["errors"]["before"]


def test_the_benchmark_refuses_a_folder_without_a_model(tmp_path):
    with pytest.raises((OSError, ValueError), match=tmp_path.name):
        bench_model(str(tmp_path), "bfloat16", quick=True, seed=0, as_json=False)
