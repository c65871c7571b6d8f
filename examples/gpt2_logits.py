"""Compute distilgpt2's logits for a page of text, and save them for `halfmax bench --input`.

pip install ".[examples]"
python examples/gpt2_logits.py logits.npy
halfmax bench --input logits.npy
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfmax as hm

MODEL = "distilbert/distilgpt2"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("destination", type=Path, help="the .npy file to write")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("page.txt"), help="a UTF-8 file")
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True).input_ids
    with torch.inference_mode():
        logits = AutoModelForCausalLM.from_pretrained(MODEL)(tokens).logits[0].numpy()
    np.save(options.destination, logits)
    print(f"{options.destination}: shape {logits.shape}, from {logits.min():.0f} to {logits.max():.0f}")

    positions, next_tokens = np.arange(len(logits) - 1), tokens[0, 1:].numpy()
    for dtype in ("float32", "float16", "bfloat16"):
        log_probabilities = hm.log_softmax(logits.astype(dtype), dtype="float32")
        print(f"perplexity from {dtype} logits: {np.exp(-log_probabilities[positions, next_tokens].mean()):.2f}")


if __name__ == "__main__":
    main()
