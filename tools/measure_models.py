"""Measure every figure that the manual gives for `accelerate`. It needs Linux, a quiet machine and the examples extra.

python tools/measure_models.py --llama-python PEER/bin/python     # tools/race_llama_cpp.py describes PEER
python tools/measure_models.py --only training text
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

import halfmax as hm
from halfmax.cli.bench import model_tasks
from halfmax.cli.bench.model import bench_model

ROOT = Path(__file__).parent.parent
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODERS = ["google-bert/bert-base-uncased", "google/vit-base-patch16-224"]
TRAINING_STEPS = 4


def page(length):
    """The example page, repeated to this many tokens."""
    text = (ROOT / "examples/page.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(DECODER)(text, return_tensors="pt").input_ids
    return tokens[:, torch.arange(length) % tokens.shape[1]]


def decoder():
    for dtype in ("bfloat16", "float16", "float32"):
        bench_model(DECODER, dtype, quick=False, seed=0, as_json=False)


def encoders():
    for name in ENCODERS:
        for dtype in ("bfloat16", "float32"):
            bench_model(name, dtype, quick=dtype == "float32", seed=0, as_json=False)


@torch.no_grad()
def text():
    """On real text: greedy tokens in float32, and the 16-bit logits' distance from the float32 model's."""
    tokens, exact = page(128), None
    for dtype in ("float32", "bfloat16", "float16"):
        model = model_tasks.load(DECODER, dtype)
        if exact is None:
            exact, before = model(tokens).logits, model.generate(tokens, do_sample=False, max_new_tokens=48)
            hm.accelerate(model)
            after = model.generate(tokens, do_sample=False, max_new_tokens=48)
            print(f"float32: 48 greedy tokens are {'the same' if torch.equal(before, after) else 'DIFFERENT'}")
            continue
        for side in ("before", "after"):
            logits = model(tokens).logits
            rms, kl = (logits - exact).square().mean().sqrt(), hm.kl_divergence(exact, logits).mean()
            print(f"{dtype}, {side}: logits are {rms:.4f} RMS from float32's, with a mean KL divergence of {kl:.2e}")
            hm.accelerate(model)


def train(dtype, is_accelerated):
    """Runs in a process of its own, whose peak memory is then the training's."""
    model = model_tasks.load(DECODER, dtype)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    if is_accelerated:
        hm.accelerate(model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    tokens, times, losses = page(1024), [], []
    for _ in range(TRAINING_STEPS):
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
        losses.append(round(loss.item(), 4))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print(json.dumps({"seconds": statistics.median(times[1:]), "peak": peak, "losses": losses}))


def training():
    print("A LoRA step on 1,024 tokens; the memory is the whole process's peak")
    for dtype, side in (("float32", "stock"), ("bfloat16", "accelerated"), ("float32", "accelerated")):
        command = [sys.executable, __file__, "--train", dtype, side]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(f"  {dtype:<9}{side:<12}{result['seconds']:6.2f} s{result['peak']:7.0f} MiB  losses {result['losses']}")


if __name__ == "__main__":
    sections = {each.__name__: each for each in (decoder, text, training, encoders)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(sections), default=list(sections))
    parser.add_argument("--llama-python", help="also race llama.cpp, with this interpreter")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    sys.stdout.reconfigure(line_buffering=True)
    if arguments.train:
        sys.exit(train(arguments.train[0], arguments.train[1] == "accelerated"))
    for name in arguments.only:
        start = time.perf_counter()
        sections[name]()
        print(f"[{name}: {time.perf_counter() - start:.0f} s]\n")
    if arguments.llama_python:
        race = [sys.executable, ROOT / "tools/race_llama_cpp.py", "--python", arguments.llama_python]
        subprocess.run(race, check=True)
