"""Distil a language model into a copy with fewer layers, on a page of text.

pip install ".[examples]"
python examples/distill.py
"""

import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfmax as hm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, TEMPERATURE = 4, 2.0

page = Path(__file__).with_name("page.txt").read_text(encoding="utf-8")
tokens = AutoTokenizer.from_pretrained(MODEL)(page, return_tensors="pt").input_ids[:, :256]
teacher = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
hm.accelerate(teacher)

student = copy.deepcopy(teacher).float()  # A copy is accelerated too. Its weights are float32, for small updates.
del student.model.layers[LAYERS:]
student.get_input_embeddings().requires_grad_(False)
optimizer = torch.optim.AdamW([each for each in student.parameters() if each.requires_grad], lr=1e-3)

with torch.no_grad():
    wanted = teacher(tokens, use_cache=False).logits
for step in range(6):
    logits = student(tokens, use_cache=False).logits
    loss = TEMPERATURE**2 * hm.kl_divergence(wanted, logits, temperature=TEMPERATURE).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
