"""Generate text with distilgpt2, with its attention's softmax from PyTorch and then from halfmax.

pip install ".[examples]"
python examples/gpt2_attention.py
"""

import statistics
import time
from pathlib import Path

import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.masking_utils import eager_mask

import halfmax as hm

MODEL = "distilbert/distilgpt2"
NEW_TOKENS = 32
ROUNDS = 5


def halfmax_attention(module, query, key, value, attention_mask, scaling, **_):
    scores = query @ key.transpose(-1, -2) * scaling
    weights = hm.softmax(scores if attention_mask is None else scores + attention_mask)
    return (weights @ value).transpose(1, 2), weights


def generate(model, prompt):
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    return tokens[0, -NEW_TOKENS:].tolist(), time.perf_counter() - start


def main():
    AttentionInterface.register("halfmax", halfmax_attention)
    AttentionMaskInterface.register("halfmax", eager_mask)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    page = Path(__file__).with_name("page.txt").read_text(encoding="utf-8")
    prompt = tokenizer(page.rpartition(" to see")[0], return_tensors="pt")

    for dtype in (torch.float32, torch.bfloat16):
        models = [
            AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation=name)
            for name in ("eager", "halfmax")
        ]
        theirs, ours = (generate(model, prompt)[0] for model in models)
        rounds = [[generate(model, prompt)[1] for model in models] for _ in range(ROUNDS)]
        their_time, our_time = map(statistics.median, zip(*rounds, strict=True))
        print(f"{dtype}: PyTorch {their_time:.3f} s, halfmax {our_time:.3f} s, same text: {ours == theirs}")
        print(repr(tokenizer.decode(ours)))


if __name__ == "__main__":
    main()
