"""Tiny Hugging Face models with random weights. Nothing is downloaded."""

import copy

import torch
import transformers as hf

import halfmax as hm

CLASSES = 97
_TOKENS = {"vocab_size": CLASSES, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
# Large weights, so that attention is far from uniform and a wrong mask or scale shows.
_DECODER = _TOKENS | _SIZES | {"num_key_value_heads": 2, "initializer_range": 0.25}
_GEMMA = {"head_dim": 8, "sliding_window": 5, "query_pre_attn_scalar": 3}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}

DECODERS = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "gemma2": (
        "Gemma2ForCausalLM",
        _DECODER | _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "cohere": ("CohereForCausalLM", _DECODER | {"logit_scale": 0.25}),
    "phi": ("PhiForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", _TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.25}),
}
OTHERS = {
    "bert": ("BertForMaskedLM", _TOKENS | _SIZES | {"initializer_range": 0.25}),
    "t5": ("T5ForConditionalGeneration", _TOKENS | _T5 | {"decoder_start_token_id": 1}),
    "bart": (
        "BartForConditionalGeneration",
        _TOKENS | _BART | {"d_model": 32, "init_std": 0.25, "forced_eos_token_id": None},
    ),
    "vit": ("ViTForImageClassification", _SIZES | {"image_size": 16, "patch_size": 4, "initializer_range": 0.25}),
}
MIXTURES = {"mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4})}
UNKNOWN_ATTENTION = {
    "gpt_oss": ("GptOssForCausalLM", _DECODER | {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1}),
    "bloom": ("BloomForCausalLM", _TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
}
FAMILIES = DECODERS | OTHERS


def build(family, dtype=torch.float32, **options):
    name, settings = (FAMILIES | MIXTURES | UNKNOWN_ATTENTION)[family]
    cls = getattr(hf, name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings | options)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.to(dtype)


def pair(family, dtype=torch.float32, **options):
    """A stock model, an accelerated copy, and the report."""
    stock = build(family, dtype, **options)
    fast = copy.deepcopy(stock)
    return stock, fast, hm.accelerate(fast)


def inputs(model, padded=True, labels=False):
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name == "pixel_values":
        pixels = torch.randn(3, 3, 16, 16, generator=generator).to(model.dtype)
        return {"pixel_values": pixels} | ({"labels": torch.tensor([0, 1, 1])} if labels else {})
    tokens = torch.randint(2, CLASSES, (3, 13), generator=generator)
    mask = torch.arange(13) >= torch.tensor([[0], [4], [9]] if padded else [[0]] * 3)
    given = {"input_ids": tokens, "attention_mask": mask.long()}
    if labels:
        return given | {"labels": tokens.masked_fill(~mask, -100)}
    return given | ({"decoder_input_ids": tokens[:, :7]} if model.config.is_encoder_decoder else {})


def prompt(model, padded=True):
    return {name: each for name, each in inputs(model, padded).items() if name != "decoder_input_ids"}


def assert_close(actual, expected):
    """To float32's rounding, as it grows through a few layers."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6 + 1e-4 * expected.abs().max().item())


def assert_same_gradients(fast, stock):
    largest = max(each.grad.abs().max().item() for each in stock.parameters() if each.grad is not None)
    for ours, theirs in zip(fast.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-4 * largest)


def reasons(report, part):
    return " ".join(each.reason for each in report.left if each.part == part)
