"""Fine-tune a bfloat16 model on a page of text with Trainer and LoRA. The logits are never formed.

pip install ".[examples]"
python examples/finetune_lora.py
"""

import tempfile
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import halfmax as hm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 128

page = Path(__file__).with_name("page.txt").read_text(encoding="utf-8")
tokens = AutoTokenizer.from_pretrained(MODEL)(page, return_tensors="pt").input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
report = hm.accelerate(model)

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=1,
        save_strategy="no",
    )
    Trainer(model, arguments, train_dataset=rows).train()
print(report)
