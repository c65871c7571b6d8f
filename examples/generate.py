"""Summarise a page of text with a small chat model, before and after `accelerate`.

pip install ".[examples]"
python examples/generate.py
"""

import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import halfmax as hm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
page = Path(__file__).with_name("page.txt").read_text(encoding="utf-8")
chat = [{"role": "user", "content": f"{page}\nSay in one sentence what this text is about."}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def answer():
    start = time.perf_counter()
    tokens = model.generate(**prompt, do_sample=True, temperature=0.3, top_p=0.9, max_new_tokens=32)
    new = tokens[0, prompt.input_ids.shape[1] :]
    return (
        f"{len(new)} tokens in {time.perf_counter() - start:.1f} s: {tokenizer.decode(new, skip_special_tokens=True)}"
    )


print("Before:", answer())
print(hm.accelerate(model))
answer()  # The first call on a machine compiles the kernels.
print("After:", answer())
