"""`topk_softmax` against PyTorch's softmax and `topk`, on vocabularies and on expert routers."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

import halfmax as hm
from halfmax.cli.bench.races import Race
from halfmax.verify.arrays import as_numpy

VOCABULARIES = [(1, 32000), (1, 151936), (8, 49152), (16, 262144), (64, 128256)]
ROUTERS = [(tokens, experts) for experts in (64, 256) for tokens in (256, 2048, 16384)]
DECODING = [(1, 64), (16, 64), (1, 256), (16, 256)]
MAX_INPUTS, ELEMENTS_IN_TURN = 1024, 1 << 17


def races(seed: int, quick: bool) -> Iterator[Race]:
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)

    def varied(size: int) -> int:
        return max(1, round(size * rng.uniform(0.7, 1.3))) if seed else size

    groups = {
        "20 of a vocabulary": (20, [(rows, varied(classes)) for rows, classes in VOCABULARIES]),
        "8 of the experts": (8, [(varied(tokens), experts) for tokens, experts in ROUTERS]),
        "8 of the experts, few tokens": (8, DECODING),
    }
    for group, (k, shapes) in groups.items():
        for rows, classes in shapes[:1] if quick else shapes:
            for dtype in ("bfloat16", "float32"):
                # A branch predictor learns one small input by heart, so both sides take turns through several.
                copies = max(1, min(MAX_INPUTS, ELEMENTS_IN_TURN // (rows * classes)))
                inputs = list((3 * torch.randn(copies, rows, classes, generator=generator)).to(getattr(torch, dtype)))
                ours, theirs = (_in_turn(each, inputs, k) for each in (hm.topk_softmax, _in_pytorch))
                yield Race(
                    group, f"{dtype} {rows} x {classes}", ours, {"PyTorch": theirs}, partial(_is_right, inputs[0], k)
                )


def _in_turn(function: Callable[[Tensor, int], Any], inputs: list[Tensor], k: int) -> Callable[[], Any]:
    turns = cycle(inputs)
    return lambda: function(next(turns), k)


def _in_pytorch(x: Tensor, k: int) -> Any:
    return x.softmax(-1, dtype=torch.float32).topk(k)


def _is_right(x: Tensor, k: int) -> bool:
    count = max(1, (1 << 18) // x.shape[1])
    values, indices = (each[:count].numpy() for each in hm.topk_softmax(x, k))
    logits = as_numpy(x[:count], "x")
    is_ranked = np.array_equal(indices, hm.reference.topk_softmax(logits, k)[1])
    return is_ranked and not hm.reference.violations(values, "topk_softmax", logits, k).any()
