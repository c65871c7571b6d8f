"""Kernels in the form that `halfmax check` takes, where the public function has another.

`python -m gpu.subjects` times log-softmax backward with its float32 sum and with a float16 one.
"""

import statistics
import sys
from dataclasses import replace
from functools import cache, partial

import torch
import triton
import triton.language as tl
from gpu.stand_in import a_gpu

import halfmax as hm
from halfmax.backends.gpu import launch
from halfmax.backends.gpu.kernels import softmax
from halfmax.cli import gpus
from halfmax.core.declaration import OPS, Request
from halfmax.core.scalars import DEFAULT_SCALARS


class NarrowSum(softmax.LogSoftmaxBackward):
    """The fault that halfmax exists to prevent, in a kernel that is otherwise the real one."""

    accumulator = tl.float16

    @triton.jit
    def terms(config: tl.constexpr, args, row_max, values):
        dy = values[1].to(tl.float16)
        return dy, dy * (1 / softmax.HUGE)


def logsumexp(x):
    return hm.logsumexp(x, -1)


def cross_entropy(logits, target):
    return hm.cross_entropy(logits, target, reduction="none")


def narrow_sum(y, dy):
    return run_as_backward(NarrowSum, y, dy)


def run_as_backward(kernel, y, dy, scalars=DEFAULT_SCALARS):
    """Run a kernel class that has the operands of `log_softmax_backward`, along axis 1."""
    dx = torch.empty_like(y)
    request = Request(_op_with(kernel), (1,), ("dx",), str(y.dtype).removeprefix("torch."))
    launch.run(request, scalars, {"y": y, "dy": dy, "dx": dx})
    return dx


@cache
def _op_with(kernel):
    setattr(softmax, kernel.__name__, kernel)
    return replace(OPS["log_softmax_backward"], kernel=f"softmax.{kernel.__name__}")


def _time_both_sums(shapes):
    device, calls = gpus.find_gpu("cuda"), 10
    for shape in shapes:
        y, dy = hm.log_softmax(torch.randn(shape, device=device).half()), torch.randn(shape, device=device).half()
        seconds = []
        for kernel in (softmax.LogSoftmaxBackward, NarrowSum):
            call = partial(run_as_backward, kernel, y, dy)
            call()
            replay = gpus.recorded(lambda call=call: [call().shape for _ in range(calls)])
            seconds.append(statistics.median(gpus.seconds_on_gpu(replay) for _ in range(5)) / calls)
        wide, narrow = (each * 1e6 for each in seconds)
        print(f"{shape}: float32 sum {wide:,.1f} us, float16 sum {narrow:,.1f} us, ratio {wide / narrow:.3f}")


if __name__ == "__main__":
    with a_gpu():
        _time_both_sums([tuple(map(int, each.split("x"))) for each in sys.argv[1:]])
