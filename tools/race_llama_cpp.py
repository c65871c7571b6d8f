"""Race an accelerated, compiled Llama-family model against llama.cpp, decoding in float16 on the same threads.

python tools/race_llama_cpp.py --python PEER/bin/python

PEER is an environment with `gguf` and `llama-cpp-python`, built from source so that it uses this CPU's instructions.
llama.cpp runs in a process of its own, with flash attention off and on, and the sides take turns.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

STEPS, ROUNDS, PAUSE = 16, 3, 0.3
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
}


def write_gguf(folder):
    import gguf

    config = json.loads((folder / "config.json").read_text())
    heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    for name, weight in np.load(folder / "weights.npz").items():
        for old, new in NAMES.items():
            name = name.replace(old, new)
        # llama.cpp rotates neighbouring features, and transformers features half a head apart.
        if count := {"attn_q": heads, "attn_k": key_heads}.get(name.split(".")[-2]):
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(name, weight.astype(np.float32) if weight.ndim == 1 else weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def serve(folder, threads, capacity):
    """The peer's process. For each line of tokens, it times their last STEPS, one at a time, and saves the logits."""
    import llama_cpp as llama

    write_gguf(folder)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(folder / "model.gguf"), llama.llama_model_default_params())
    classes, contexts = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)), {}
    for name, flash in {"llama.cpp": 0, "llama.cpp, flash attention": 1}.items():
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = capacity
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = flash
        contexts[name] = llama.llama_init_from_model(model, options)

    def decode(context, tokens):
        start = time.perf_counter()
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama_decode failed")
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (classes,))
        return time.perf_counter() - start, logits

    for line in sys.stdin:
        tokens, times = json.loads(line), {}
        for name, context in contexts.items():
            memory, start = llama.llama_get_memory(context), len(tokens) - STEPS
            llama.llama_memory_seq_rm(memory, 0, start, -1)
            if (held := llama.llama_memory_seq_pos_max(memory, 0) + 1) < start:
                decode(context, tokens[held:start])
            steps = [decode(context, [token]) for token in tokens[start:]]
            times[name] = statistics.median(seconds for seconds, _ in steps)
            np.save(folder / "logits.npy", steps[-1][1])
        print(json.dumps(times), flush=True)


def race(name, python, lengths, folder):
    import torch
    import transformers

    import halfmax as hm
    from halfmax.cli.bench import model_tasks

    model = model_tasks.load(name, "float16")
    model.config.to_json_file(folder / "config.json", use_diff=False)
    np.savez(folder / "weights.npz", **{name: each.detach().numpy() for name, each in model.named_parameters()})
    capacity = max(lengths) + 2 * STEPS
    tokens = model_tasks.random_inputs(model, 1, capacity, seed=0)["input_ids"]
    command = [python, __file__, "--serve", folder, str(torch.get_num_threads()), str(capacity)]
    with (folder / "log").open("w") as log:
        peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)

    def ask_peer(length):
        time.sleep(PAUSE)  # The other side's threads stop spinning.
        print(json.dumps(tokens[0, : length + STEPS].tolist()), file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline() or sys.exit((folder / "log").read_text()[-2000:]))

    with peer, torch.no_grad():
        hm.accelerate(model)
        ask_peer(STEPS)
        gap = np.load(folder / "logits.npy") - model(tokens[:, : 2 * STEPS]).logits[0, -1].numpy()
        print(f"{name} in float16. The two sides' logits differ by at most {abs(gap).max():.3f}.")
        model.forward = torch.compile(model.forward, fullgraph=True, dynamic=False)
        cache, forward_times = transformers.StaticCache(model.config, capacity), []
        model.register_forward_pre_hook(lambda *_: forward_times.append(-time.perf_counter()))
        model.register_forward_hook(lambda *_: forward_times.append(forward_times.pop() + time.perf_counter()))

        def ask_ours(length):
            cache.reset()
            model_tasks.filled(cache, model, tokens[:, : length - 1])
            forward_times.clear()
            whole = model_tasks.decoding_seconds(model, tokens[:, :length], cache, STEPS)
            return {"halfmax": statistics.median(forward_times), "halfmax, all of generate with top-p": whole}

        for length in sorted(lengths):
            rounds = [ask_ours(length) | ask_peer(length) for _ in range(ROUNDS)]
            print(f"\nms a step at {length} tokens; the model alone, unless stated")
            for side in rounds[0]:
                print(f"  {side:<36}{1e3 * statistics.median(each[side] for each in rounds):7.1f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
        parser.add_argument("--python", default=sys.executable, help="the interpreter that has llama-cpp-python")
        parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 6000])
        arguments = parser.parse_args()
        with tempfile.TemporaryDirectory() as scratch:
            race(arguments.model, arguments.python, arguments.lengths, Path(scratch))
