"""A GPU for the whole of halfmax: the real one, or else the interpreter with CPU tensors that pass for CUDA ones.

`python -m gpu.stand_in` is the `halfmax` command with that GPU.
"""

import contextlib
import time
from unittest import mock

import torch
from gpu.interpreter import HAS_GPU, interpreting

from halfmax.backends.gpu import launch
from halfmax.cli import gpus, main


@contextlib.contextmanager
def a_gpu():
    with contextlib.ExitStack() as stack:
        if not HAS_GPU:
            stack.enter_context(interpreting())
            stack.enter_context(tensors_passing_for_cuda())
            stack.enter_context(mock.patch.object(launch, "is_usable", lambda: True))
            stack.enter_context(mock.patch.multiple(gpus, **_WITHOUT_A_GPU))
        yield


def tensors_passing_for_cuda():
    return mock.patch.multiple(
        torch.Tensor, create=True, is_cuda=property(lambda _: True), is_cpu=property(lambda _: False)
    )


def loop_shape(plan):
    """Such as "whole rows" or "split rotated rows"."""
    schedule = {"whole_rows": "whole", "streamed_rows": "streamed"}.get(plan.launches[0][0].__name__, "split")
    return f"{schedule} {'rotated ' * plan.config.is_rotated}{'rows' if plan.config.is_contiguous else 'columns'}"


def _seconds_on_host(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


_WITHOUT_A_GPU = {
    "find_gpu": lambda device: torch.device("cpu"),
    "name_of": lambda gpu: "no GPU, but Triton's interpreter",
    "seconds_on_gpu": _seconds_on_host,
    "recorded": lambda work: work,
    "BEYOND_THE_CACHES": 1,
    "ROUNDS": 1,
}

if __name__ == "__main__":
    with a_gpu():
        main()
