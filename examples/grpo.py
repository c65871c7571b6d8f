"""GRPO on a toy reward, with the completions' log-probabilities taken from hidden states.

pip install ".[examples]"
python examples/grpo.py
"""

import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfmax as hm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, LENGTH, TEMPERATURE, CLIP = 8, 12, 0.9, 0.2

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
inject_adapter_in_model(LoraConfig(r=8, target_modules=["q_proj", "v_proj"]), model)
hm.accelerate(model)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-3)
prompt = tokenizer("Here is what I bought today:", return_tensors="pt")
start = prompt.input_ids.shape[1]


def log_probs(tokens, targets):
    hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state[:, start - 1 :]
    return hm.linear_log_prob(hidden, model.lm_head.weight, targets, temperature=TEMPERATURE)


for step in range(6):
    options = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "num_return_sequences": GROUP}
    tokens = model.generate(**prompt, max_new_tokens=LENGTH, **options)
    completions = tokens[:, start:]
    rewards = torch.tensor([float(sum(map(str.isdigit, text))) for text in tokenizer.batch_decode(completions)])
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    is_end = completions == tokenizer.eos_token_id
    is_kept = is_end.cumsum(1) <= is_end  # Up to the first end of text, and that too.
    targets = completions.masked_fill(~is_kept, -100)
    with torch.no_grad():
        old = log_probs(tokens, targets)
    for _ in range(2):
        ratio = (log_probs(tokens, targets) - old).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        optimizer.zero_grad()
        (-gain[is_kept].mean()).backward()
        optimizer.step()
    print(f"step {step}: {rewards.mean():.2f} digits a completion")
