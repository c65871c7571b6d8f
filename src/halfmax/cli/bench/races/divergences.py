"""The KL and JS divergences with the student's gradient, over a vocabulary, against eager and compiled PyTorch.

The peers work in float32, as training code does. The last table has them in bfloat16, where a small KL is far off.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import halfmax as hm
from halfmax.cli.bench.races import Race
from halfmax.verify.arrays import as_numpy

SHAPES = [(256, 128256), (128, 151936), (512, 32000)]
JUDGED_ROWS = 2


def _kl(p_logits: Any, q_logits: Any, dtype: Any) -> Any:
    log_p, log_q = (F.log_softmax(each.to(dtype), -1) for each in (p_logits, q_logits))
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


def _js(p_logits: Any, q_logits: Any, dtype: Any) -> Any:
    log_p, log_q = (F.log_softmax(each.to(dtype), -1) for each in (p_logits, q_logits))
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return sum(F.kl_div(log_m, each, reduction="none", log_target=True).sum(-1) / 2 for each in (log_p, log_q))


JOBS = [  # The op, the side that is the student, the peers' function and format, and which shapes to take.
    ("KL(teacher, student)", "kl_divergence", "q_logits", _kl, torch.float32, [0, 1, 2]),
    ("KL(student, teacher)", "kl_divergence", "p_logits", _kl, torch.float32, [1]),
    ("JS", "js_divergence", "q_logits", _js, torch.float32, [1]),
    ("KL, with the peers in bfloat16", "kl_divergence", "q_logits", _kl, torch.bfloat16, [0]),
]


def races(seed: int, quick: bool) -> Iterator[Race]:
    rng = np.random.default_rng(seed)
    shapes = [(int(rng.integers(128, 256)), int(rng.integers(30_000, 160_000))) for _ in SHAPES] if seed else SHAPES
    for group, op, by, formula, dtype, places in JOBS:
        torch.compiler.reset()
        for shape in [(16, shapes[0][1])] if quick else [shapes[place] for place in places]:
            torch.manual_seed(seed)
            teacher = 3 * torch.randn(shape)
            logits = [teacher.bfloat16(), (teacher + torch.randn(shape)).bfloat16()]
            logits[by == "q_logits"].requires_grad_()
            ours, peer = partial(_with_gradient, getattr(hm, op), logits), partial(formula, dtype=dtype)
            peers = {"eager": peer} if quick else {"eager": peer, "compiled": torch.compile(peer, dynamic=False)}
            yield Race(
                group,
                "{} x {}, with the gradient".format(*shape),
                ours,
                {name: partial(_with_gradient, each, logits) for name, each in peers.items()},
                partial(_is_within_bound, op, by, logits, ours),
            )


def _with_gradient(divergence: Callable[..., Any], logits: list[Any]) -> tuple[Any, Any]:
    value = divergence(*logits)
    return value.detach(), torch.autograd.grad(value.sum(), [each for each in logits if each.requires_grad])[0]


def _is_within_bound(op: str, by: str, logits: list[Any], ours: Callable[[], tuple[Any, Any]]) -> bool:
    p, q, value, gradient = (as_numpy(each.detach()[:JUDGED_ROWS], "a result") for each in (*logits, *ours()))
    is_wrong = hm.reference.violations(value, op, p, q).any()
    return not (is_wrong or hm.reference.violations(gradient, f"{op}_gradient", p, q, np.ones(len(p)), by=by).any())
