"""Finding and timing a CUDA or ROCm GPU, for the commands. PyTorch is imported only when one is asked for."""

from collections.abc import Callable
from typing import Any

from halfmax.core.extras import import_extra

BEYOND_THE_CACHES = 1 << 29
"""The bytes of input that a benchmark cycles through: twice the largest GPU's last-level cache."""
ROUNDS = 9
"""The timed rounds of a benchmark. One more comes first, to warm up."""


def find_gpu(device: str) -> Any:
    """The `torch.device` for a `--device` other than cpu. It becomes the current one."""
    kind, colon, number = device.partition(":")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise ValueError(f"--device is {device!r}; accepted: cpu, cuda or cuda:N, which also name ROCm GPUs")
    torch = import_extra("torch", "gpu")
    import_extra("triton", "gpu")
    index, count = int(number or 0), torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"--device is {device!r}, but PyTorch {torch.__version__} sees {count} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def name_of(gpu: Any) -> str:
    import torch

    return torch.cuda.get_device_name(gpu)


def seconds_on_gpu(queue_work: Callable[[], Any]) -> float:
    """The time that the work takes, by the GPU's own clock. It includes any time spent waiting on the host."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    queue_work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def recorded(queue_work: Callable[[], Any]) -> Callable[[], Any]:
    """A call that replays the work from a CUDA graph, and so costs the host next to nothing."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        queue_work()
    return graph.replay
