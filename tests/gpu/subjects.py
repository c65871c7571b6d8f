"""Kernels in the form that `halfmax check` takes, where the public function has another.

`python -m gpu.subjects` times log-softmax backward with its float32 sum and with a float16 one.
"""

import statistics
import sys
from functools import partial

import torch
import triton
import triton.language as tl
from gpu.stand_in import a_gpu

import halfmax as hm
from halfmax.backends.gpu import plan
from halfmax.backends.gpu.kernels.ops import LogSoftmaxBackward
from halfmax.backends.gpu.kernels.statistics import gradient_terms
from halfmax.backends.gpu.loops.job import Numbers
from halfmax.cli import gpus
from halfmax.core.scalars import Scalars
from halfmax.frontends.torch import card

NARROW_SUM = "log_softmax_backward_with_a_float16_sum"


class NarrowSum(LogSoftmaxBackward):
    """The fault that halfmax exists to prevent, in a kernel that is otherwise the real one."""

    accumulator = tl.float16

    @triton.jit
    def terms(spec: tl.constexpr, numbers: Numbers, peak: tl.tensor, values: tl.tuple) -> tl.tuple:
        return gradient_terms(values[1].to(tl.float16))


plan.OPS[NARROW_SUM] = NarrowSum


def logsumexp(x):
    return hm.logsumexp(x, -1)


def cross_entropy(logits, target):
    return hm.cross_entropy(logits, target, reduction="none")


def narrow_sum(y, dy):
    return _backward(NARROW_SUM, y, dy)


def _backward(op, y, dy):
    out = torch.empty_like(y)
    card.run(op, (1,), {"first": y, "second": dy, "out": out}, Scalars())
    return out


def _time_both_sums(shapes):
    device, calls = gpus.find_gpu("cuda"), 10
    for shape in shapes:
        y, dy = hm.log_softmax(torch.randn(shape, device=device).half()), torch.randn(shape, device=device).half()
        seconds = []
        for op in ("log_softmax_backward", NARROW_SUM):
            call = partial(_backward, op, y, dy)
            call()
            replay = gpus.recorded(lambda call=call: [call().shape for _ in range(calls)])
            seconds.append(statistics.median(gpus.seconds_on_gpu(replay) for _ in range(5)) / calls)
        wide, narrow = (each * 1e6 for each in seconds)
        print(f"{shape}: float32 sum {wide:,.1f} us, float16 sum {narrow:,.1f} us, ratio {wide / narrow:.3f}")


if __name__ == "__main__":
    with a_gpu():
        _time_both_sums([tuple(map(int, each.split("x"))) for each in sys.argv[1:]])
