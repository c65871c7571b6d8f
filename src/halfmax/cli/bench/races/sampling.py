"""`sample` against transformers' processors, and against the best short code in PyTorch and in NumPy.

The last group races rows that are hard to cut against a language model's, with the same filter.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import halfmax as hm
from halfmax.cli.bench.races import Race
from halfmax.cli.bench.races._logits import flat_logits, real_logits
from halfmax.core.extras import import_extra
from halfmax.core.formats import Array
from halfmax.verify.arrays import as_numpy

SHAPES = [(1, 32000), (1, 128256), (1, 151936), (1, 262144), (8, 49152), (4, 262144), (16, 151936), (64, 32000)]
FILTERS: dict[str, dict[str, Any]] = {
    "no filter": {},
    "top-k, top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "min-p": {"temperature": 0.8, "min_p": 0.05},
}
FIRST_GUESS = 256
"""For top-p alone, the code by hand tries this many classes before it sorts."""


def races(seed: int, quick: bool) -> Iterator[Race]:
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    shapes = [
        (rows, int(np.clip(each * rng.uniform(0.7, 1.3), 32000, 262144)) if seed else each) for rows, each in SHAPES
    ]
    for number, (rows, classes) in enumerate(shapes[:1] if quick else shapes):
        dtype = ("float32", "bfloat16")[(number + seed) % 2]
        for kind, make in {"real": real_logits, "flat": flat_logits}.items():
            x = make(rows, classes, generator).to(getattr(torch, dtype))
            for name, options in FILTERS.items():
                peers = {
                    "transformers": _transformers(x, **options),
                    "PyTorch by hand": partial(_in_pytorch, x, **options),
                    "NumPy by hand": partial(_in_numpy, as_numpy(x, "logits"), rng, **options),
                }
                yield _race("sample", f"{kind} {dtype} {rows} x {classes}, {name}", x, options, peers)

    for dtype in ("bfloat16",) if quick else ("float32", "bfloat16"):
        classes = shapes[2][1]
        usual, flat = (make(8, classes, generator).to(getattr(torch, dtype)) for make in (real_logits, flat_logits))
        ascending = flat.sort().values
        hard = {"equal": torch.zeros_like(flat), "ascending": ascending, "descending": ascending.flip(1), "flat": flat}
        for kind, x in hard.items():
            for name, options in FILTERS.items():
                peers = {"real logits": partial(hm.sample, usual, **options)}
                yield _race("hard rows", f"{kind} {dtype} 8 x {classes}, {name}", x, options, peers)


def _race(group: str, case: str, x: Tensor, options: dict[str, Any], peers: dict[str, Any]) -> Race:
    def is_right() -> bool:
        rows, u = x[:2], np.random.default_rng(0).random(len(x[:2]))
        drawn = hm.sample(rows, uniform=u, **options).numpy()
        return not hm.reference.wrong_draws(drawn, as_numpy(rows, "logits"), uniform=u, **options).any()

    return Race(group, case, partial(hm.sample, x, **options), peers, is_right)


def _transformers(x: Tensor, **options: Any) -> Callable[[], Tensor]:
    """The lines of `generate`."""
    transformers = import_extra("transformers", "examples")
    kinds = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    processors = transformers.LogitsProcessorList([kinds[name](value) for name, value in options.items()])
    ids = torch.zeros(len(x), 1, dtype=torch.long)
    return lambda: torch.multinomial(processors(ids, x.to(torch.float32, copy=True)).softmax(-1), 1)


def _in_pytorch(x: Tensor, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0) -> Tensor:
    classes = None
    if top_k:
        x, classes = x.topk(top_k)
    p = (x.float() / temperature if temperature != 1 else x).softmax(-1, dtype=torch.float32)
    if top_p < 1 and not top_k:
        top, classes = p.topk(FIRST_GUESS)
        p, classes = (top, classes) if top.sum(-1).min() >= top_p else p.sort(descending=True)
    if min_p:
        p *= p >= min_p * p.amax(-1, keepdim=True)
    sums = p.cumsum(-1)
    total = sums[:, -1:]
    if top_p < 1:
        total = sums.gather(1, torch.searchsorted(sums, torch.full_like(total, top_p)))
    drawn = torch.searchsorted(sums, torch.rand_like(total) * total)
    return drawn if classes is None else classes.gather(1, drawn)


def _in_numpy(
    x: Array, rng: np.random.Generator, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> list[int]:
    """It finds each threshold from values alone, which NumPy sorts and partitions with SIMD."""
    drawn = []
    for stored in x:
        row, classes = stored.astype(np.float32, copy=False), None
        if top_k or min_p:
            least = np.partition(row, -top_k)[-top_k] if top_k else row.max() + np.float32(temperature * np.log(min_p))
            classes = np.flatnonzero(row >= least)
            row = row[classes]
        p = np.exp((row - row.max()) / temperature)
        if top_p < 1:
            target = top_p * p.sum()
            top = p if top_k else np.partition(p, -FIRST_GUESS)[-FIRST_GUESS:]
            ranked = np.sort(top if top.sum() >= target else p)[::-1]
            kept = np.flatnonzero(p >= ranked[min(ranked.cumsum().searchsorted(target), len(ranked) - 1)])
            p, classes = p[kept], kept if classes is None else classes[kept]
        sums = p.cumsum()
        place = sums.searchsorted(np.float32(rng.random()) * sums[-1])
        drawn.append(int(place if classes is None else classes[place]))
    return drawn
