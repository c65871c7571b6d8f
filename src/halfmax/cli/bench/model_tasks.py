"""What `halfmax bench --model` asks a Hugging Face model to do, and how each task is timed."""

import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

STEPS = 12
SAMPLING = {"do_sample": True, "top_p": 0.9, "top_k": 0, "temperature": 0.8}
_REAL_TOKENS = 32


class Task(NamedTuple):
    name: str
    seconds: Callable[[Any], float]
    """Runs a model on it once."""


def load(name: str, dtype: str) -> Any:
    """As the class that it was saved from."""
    saved_as = (transformers.AutoConfig.from_pretrained(name).architectures or ["AutoModel"])[0]
    model = getattr(transformers, saved_as, transformers.AutoModel).from_pretrained(name, dtype=getattr(torch, dtype))
    if model.main_input_name not in ("input_ids", "pixel_values"):
        raise ValueError(f"{name} takes {model.main_input_name}; accepted: a model of text or images")
    if is_decoder(model):
        model.generation_config.eos_token_id = None  # Every run takes all its steps.
    return model.eval()


def is_decoder(model: Any) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"


def tasks(model: Any, quick: bool, seed: int) -> Iterator[Task]:
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20
    if not is_decoder(model):
        for batch in (1,) if quick else (1, 8):
            inputs = random_inputs(model, batch, min(128, longest), seed)
            size = " x ".join(map(str, inputs[model.main_input_name].shape))
            yield Task(f"forward pass, {size}", partial(forward_seconds, inputs=inputs))
        return
    contexts = [(1, 512)] if quick else [(1, 2048), (1, 6000), (8, 512)]
    for batch, length in dict.fromkeys((batch, min(length, longest - STEPS - 2)) for batch, length in contexts):
        tokens = random_inputs(model, batch, length, seed)["input_ids"]
        yield Task(f"decoding step, {batch} x {length}", partial(decoding_seconds, tokens=tokens))
    tokens = random_inputs(model, 1, min(128 if quick else 1024, longest - 1), seed)["input_ids"]
    yield Task(f"prompt, 1 x {tokens.shape[1]}", partial(prompt_seconds, tokens=tokens))


def random_inputs(model: Any, batch: int, length: int, seed: int) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(seed)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 224)
        shape = (batch, getattr(model.config, "num_channels", 3), *([size, size] if isinstance(size, int) else size))
        return {"pixel_values": torch.randn(shape, generator=generator).to(model.dtype)}
    tokens = torch.randint(model.config.get_text_config().vocab_size, (batch, length), generator=generator)
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


def forward_seconds(model: Any, inputs: dict[str, Any]) -> float:
    start = time.perf_counter()
    with torch.no_grad():
        model(**inputs)
    return time.perf_counter() - start


def prompt_seconds(model: Any, tokens: Any) -> float:
    start = time.perf_counter()
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=1, **SAMPLING)
    return time.perf_counter() - start


def decoding_seconds(model: Any, tokens: Any, cache: Any = None, steps: int = STEPS) -> float:
    """The median time from one token of `generate` to the next."""
    cache = filled(transformers.DynamicCache(config=model.config), model, tokens[:, :-1]) if cache is None else cache
    clock = _Clock()
    mask = torch.ones_like(tokens)
    options = {"max_new_tokens": steps + 1, "stopping_criteria": [clock], cache_argument(model): cache}
    model.generate(tokens, attention_mask=mask, **options, **SAMPLING)
    return statistics.median(later - earlier for earlier, later in pairwise(clock.times))


def cache_argument(model: Any) -> str:
    """transformers renamed it during version 5."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


class _Clock:
    """A stopping criterion that only notes the time."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)


def filled(cache: Any, model: Any, tokens: Any) -> Any:
    """A stock model would take minutes to read a long prompt, so the first few tokens' keys and values are repeated."""
    (batch, length), short = tokens.shape, transformers.DynamicCache(config=model.config)
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in short.layers):
        _read(model, tokens, cache)
        return cache
    _read(model, tokens[:1, :_REAL_TOKENS], short)
    for index, layer in enumerate(short.layers):
        places = torch.arange(length) % layer.keys.shape[2]
        cache.update(*[each[:, :, places].expand(batch, -1, -1, -1) for each in (layer.keys, layer.values)], index)
    return cache


def _read(model: Any, tokens: Any, cache: Any) -> None:
    with torch.no_grad():
        model.base_model(tokens, use_cache=True, **{cache_argument(model): cache})
