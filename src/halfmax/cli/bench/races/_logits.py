"""Logits for the races that choose tokens."""

from functools import cache

import torch
from torch import Tensor

from halfmax.core.extras import import_extra

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """The ferry left an hour late, because the crew had to wait for the tide. By the time we reached the island it
was dark, and the only shop had closed. We walked up the hill with our bags, found the key under a flowerpot, and cooked
what was left of the rice. In the morning the wind had dropped, and we could see three other islands to the north."""


def real_logits(rows: int, classes: int, generator: torch.Generator) -> Tensor:
    """A language model's logits at random places in a text, in float32.

    A smaller vocabulary keeps the model's first tokens. A larger one adds tokens drawn from its last, rare ones.
    """
    logits = _model_logits()
    places, own = logits.shape
    added = torch.randint(own // 2, own, (max(classes - own, 0),), generator=generator)
    chosen = logits[torch.randint(places, (rows,), generator=generator)]
    return chosen[:, torch.cat([torch.arange(min(own, classes)), added])].contiguous()


def flat_logits(rows: int, classes: int, generator: torch.Generator) -> Tensor:
    """Standard normal, so that 90% of the probability takes 61% of the classes."""
    return torch.randn(rows, classes, generator=generator)


@cache
def _model_logits() -> Tensor:
    transformers = import_extra("transformers", "examples")
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with torch.no_grad():
        return model(**tokenizer(" ".join(TEXT.split()), return_tensors="pt")).logits[0]
