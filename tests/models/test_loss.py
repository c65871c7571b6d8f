"""The fused loss, and the logits that it does not need."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from tiny_models import CLASSES, assert_close, assert_same_gradients, build, inputs, pair, reasons

import halfmax as hm
from halfmax.models.huggingface.deferred import DeferredLogits

pytestmark = pytest.mark.usefixtures("every_call")


def is_deferred(logits):
    return type(logits) is DeferredLogits and logits.tensor.untyped_storage().size() <= 4


def outputs(family="llama", **options):
    stock, fast, _ = pair(family)
    return fast, stock, *(model(**inputs(model, labels=True), **options) for model in (fast, stock))


@pytest.mark.parametrize("family", ["llama", "gemma2", "cohere", "phi"])
def test_logits_are_formed_on_first_use_and_are_differentiable(family):
    fast, stock, ours, theirs = outputs(family)
    assert (ours.logits.shape, ours.logits.dtype, ours.logits.requires_grad) == ((3, 13, CLASSES), torch.float32, True)
    assert is_deferred(ours.logits)
    for each in (ours, theirs):
        (each.loss + each.logits.square().mean()).backward()
    assert not is_deferred(ours.logits)
    assert_close(ours.logits, theirs.logits)
    assert_same_gradients(fast, stock)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, upstream: 2 * upstream)


USES = {
    "index": lambda x: x[:, -1],
    "in a list": lambda x: torch.cat([x, x]),
    "as a keyword": lambda x: torch.softmax(input=x, dim=-1),
    "in place": lambda x: x.mul_(2),
    "scaled": lambda x: x / 2,
    "float": lambda x: x.float(),
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "data": lambda x: x.data,
    "list": lambda x: torch.tensor(x.tolist()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).detach(),
    "custom function": Doubled.apply,
    "halfmax": hm.softmax,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "tensor": lambda x: torch.tensor(x),
    "copied into another": lambda x: torch.empty(x.shape).copy_(x),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("use", USES)
def test_any_first_use_sees_the_real_logits(use):
    fast, stock, *both = outputs()
    ours, theirs = (USES[use](each.logits) for each in both)
    assert_close(ours, theirs)
    assert ours.requires_grad == theirs.requires_grad
    if theirs.requires_grad:
        (ours.square().sum() + theirs.square().sum()).backward()
        assert_same_gradients(fast, stock)


def test_logits_read_after_an_optimizer_step_are_those_of_the_call():
    fast, _, ours, theirs = outputs("phi")
    ours.loss.backward()
    torch.optim.SGD(fast.parameters(), lr=10).step()
    assert_close(ours.logits, theirs.logits)


def test_a_frozen_output_layer_is_not_copied_and_must_not_change():
    _, fast, _ = pair("qwen2")
    fast.lm_head.requires_grad_(False)
    logits = fast(**inputs(fast, labels=True)).logits
    fast.lm_head.weight.add_(1)
    with pytest.raises(RuntimeError, match="output layer has changed"):
        logits.sum()


@pytest.mark.parametrize("is_read_first", [False, True])
def test_the_logits_gradient_can_be_retained(is_read_first):
    fast, stock, ours, theirs = outputs("gemma2")
    for each in (ours, theirs):
        if is_read_first:
            each.logits.argmax()
        each.logits.retain_grad()
        each.loss.backward()
    assert_close(ours.logits.grad, theirs.logits.grad)
    assert_same_gradients(fast, stock)


def test_the_loss_can_be_differentiated_by_the_logits():
    assert_close(*[torch.autograd.grad(each.loss, each.logits)[0] for each in outputs()[2:]])


@pytest.mark.parametrize("family", ["llama", "cohere"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": torch.arange(39).view(3, 13), "ignore_index": 7},
    ],
    ids=["int", "tensor", "shifted"],
)
def test_the_losss_options_are_honoured(family, options):
    fast, stock, ours, theirs = outputs(family, **options)
    assert_close(ours.loss, theirs.loss)
    (ours.loss + theirs.loss).backward()
    assert_same_gradients(fast, stock)
    assert is_deferred(ours.logits)


def test_a_hook_that_changes_the_logits_changes_the_loss():
    losses = []
    for model in pair("llama")[:2]:
        model.lm_head.register_forward_hook(lambda module, args, output: output.clamp(max=0.5))
        losses.append(model(**inputs(model, labels=True)).loss)
    assert_close(*losses)


def test_without_gradients_or_labels_the_logits_are_ordinary():
    stock, fast, _ = pair("llama")
    assert type(fast(**inputs(fast)).logits) is torch.Tensor
    with torch.no_grad():
        ours, theirs = (model(**inputs(model, labels=True)) for model in (fast, stock))
    assert type(ours.logits) is torch.Tensor
    assert_close(ours.loss, theirs.loss)


def test_a_compiled_training_call_has_no_graph_break():
    stock, fast, _ = pair("llama", num_hidden_layers=1)
    compiled = torch.compile(fast, fullgraph=True, backend="eager")
    assert_close(compiled(**inputs(fast, labels=True)).loss, stock(**inputs(stock, labels=True)).loss)


def test_a_custom_loss_function_is_left():
    model = build("llama")
    model.loss_function = lambda logits, **_: logits.sum()
    report = hm.accelerate(model)
    result = model(**inputs(model, labels=True))
    assert result.loss == result.logits.sum()
    assert "not transformers'" in reasons(report, "loss")


def test_under_autocast_the_formats_are_the_stock_ones():
    with torch.autocast("cpu", torch.bfloat16):
        fast, _, ours, theirs = outputs()
    assert is_deferred(ours.logits.float())
    ours.loss.backward()
    assert (ours.logits.dtype, ours.loss.dtype) == (theirs.logits.dtype, theirs.loss.dtype)
    assert fast.lm_head.weight.grad.dtype == torch.float32
    assert (ours.logits - theirs.logits).norm() < 0.05 * theirs.logits.norm()
    assert ours.loss.item() == pytest.approx(theirs.loss.item(), rel=0.01)


@pytest.mark.parametrize("is_accelerated_first", [False, True])
def test_trainer_with_lora_and_accumulation_follows_the_stock_model(is_accelerated_first, tmp_path, calls):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        )

    def losses(model):
        batch = inputs(model, labels=True)
        rows = [{name: each[row] for name, each in batch.items()} for row in (0, 1, 2, 1)]
        options = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {"learning_rate": 0.05, "logging_steps": 1, "save_strategy": "no", "gradient_checkpointing": True}
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, use_cpu=True, **options), train_dataset=rows
        )
        trainer.train()
        return [each["loss"] for each in trainer.state.log_history[:3]]

    stock = build("llama")
    fast = copy.deepcopy(stock)
    if is_accelerated_first:
        hm.accelerate(fast)
    fast = adapted(fast)
    if not is_accelerated_first:
        hm.accelerate(fast)
    assert losses(fast) == pytest.approx(losses(adapted(stock)), rel=1e-3)
    assert calls.count("linear_cross_entropy") == 6
    assert "cross_entropy" not in calls
