"""Running a command's directions: timed, and then judged a bounded piece at a time."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import halfmax
from halfmax import reference
from halfmax.cli import gpus
from halfmax.cli.driver.commands import Command
from halfmax.cli.driver.stream import Stream
from halfmax.core.formats import FLOAT32, FLOAT64, Array, Format, widen
from halfmax.core.memory import require_memory
from halfmax.verify.arrays import as_numpy, as_tensor

OPS_BY_ALGORITHM = [("softmax", "softmax_backward")] * 2 + [("log_softmax", "log_softmax_backward")]
OLD_KERNEL_LANES = 256
PIECE = 1 << 17
JUDGE_BYTES_PER_ELEMENT = 160


@dataclass(frozen=True)
class Verdict:
    err: float
    """MIOpenDriver's figure: the RMS error over the largest magnitude on either side."""
    outside_bound: int
    elements: int


@dataclass(frozen=True)
class Outcome:
    direction: str
    kernel_seconds: float
    wall_seconds: float
    """The kernel's time plus that of resetting the output before each launch."""
    verdict: Verdict | None


def check_fits(command: Command, accumulate: Format | None) -> None:
    arrays = (2, 3)[command.forw != 1] + (command.beta != 0)
    uses_reference = command.verify or accumulate
    piece = max(PIECE, command.shape[1]) * JUDGE_BYTES_PER_ELEMENT if uses_reference else 0
    sizes = " x ".join(map(str, (command.batchsize, command.in_channels, command.in_h, command.in_w)))
    require_memory(arrays * math.prod(command.shape) * command.stored.itemsize + piece, sizes)


def run(command: Command, accumulate: Format | None = None, gpu: Any = None) -> Iterator[Outcome]:
    """With `accumulate`, MIOpen's old kernel is emulated in place of ours, with its sum in that format."""
    launch = partial(_launch, command, accumulate, gpu)
    (forward, backward), stream = OPS_BY_ALGORITHM[command.algorithm], Stream()

    def draw(low: float, high: float) -> Array:
        return stream.draw(command.shape, command.stored, low, high)

    x = draw(0, 1)
    dy = draw(-0.0005, 0.0005) if command.forw != 1 else x
    y = draw(-0.6, 0.6) if command.forw == 2 else np.empty_like(x)
    # The outputs' old values, for beta, are drawn last, so that the inputs equal MIOpenDriver's.
    if command.forw != 2:
        yield launch("Forward", forward, [x], y, draw(0.25, 0.75) if command.beta else None)
    if command.forw != 1:
        prior = draw(0.00025, 0.00075) if command.beta else None
        yield launch("Backward", backward, [y, dy], x, prior)


def _launch(
    command: Command,
    accumulate: Format | None,
    gpu: Any,
    direction: str,
    op: str,
    inputs: Sequence[Array],
    out: Array,
    prior: Array | None,
) -> Outcome:
    count = command.iter if command.time or command.wall else 1  # Repeats matter only for timing.
    if gpu is None:
        times = [_time_on_cpu(command, accumulate, op, inputs, out, prior) for _ in range(count)]
    else:
        times = _times_on_gpu(command, gpu, count, op, inputs, out, prior)
    verdict = _judge(command, op, inputs, out, prior) if command.verify else None
    kernel_seconds, wall_seconds = (statistics.fmean(each) for each in zip(*(times[1:] or times), strict=True))
    return Outcome(direction, kernel_seconds, wall_seconds, verdict)


def _time_on_cpu(
    command: Command, accumulate: Format | None, op: str, inputs: Sequence[Array], out: Array, prior: Array | None
) -> tuple[float, float]:
    """The seconds that the kernel takes, without and with resetting the output."""
    before = time.perf_counter()
    out[...] = np.nan if prior is None else prior  # NaN shows an element that the kernel left unwritten.
    start = time.perf_counter()
    if accumulate:
        old = {"compute": FLOAT32, "accumulate": accumulate, "order": OLD_KERNEL_LANES, "dtype": out.dtype}
        for piece, arrays, options in _pieces(command, inputs, prior):
            out[piece] = reference.OPS[op](*arrays, **options, **old)
    else:
        getattr(halfmax, op)(*inputs, 1, out=out, alpha=command.alpha, beta=command.beta)
    end = time.perf_counter()
    return end - start, end - before


def _times_on_gpu(
    command: Command, gpu: Any, count: int, op: str, inputs: Sequence[Array], out: Array, prior: Array | None
) -> list[tuple[float, float]]:
    out[...] = np.nan if prior is None else prior
    held, *tensors = (as_tensor(each).to(gpu) for each in (out, *inputs))
    result = held.clone()
    call = partial(getattr(halfmax, op), *tensors, 1, out=result, alpha=command.alpha, beta=command.beta)
    call()  # The first call compiles, which a CUDA graph cannot record.
    replay, times = gpus.recorded(call), []
    for _ in range(count):
        before = time.perf_counter()
        result.copy_(held)
        times.append((gpus.seconds_on_gpu(replay), time.perf_counter() - before))
    out[...] = as_numpy(result, "the result")
    return times


@np.errstate(all="ignore")
def _judge(command: Command, op: str, inputs: Sequence[Array], out: Array, prior: Array | None) -> Verdict:
    squares, largest, outside_bound = 0.0, 0.0, 0
    for piece, arrays, options in _pieces(command, inputs, prior):
        exact, allowed = reference.exact_and_bound(op, *arrays, compute=FLOAT64, **options)
        errors = reference.errors(out[piece], exact)
        outside_bound += int((errors > allowed).sum())
        squares += float(np.square(errors).sum())
        magnitudes = np.maximum(np.abs(exact), np.abs(widen(out[piece])))
        largest = max(largest, float(magnitudes.max(initial=0, where=np.isfinite(magnitudes))))
    return Verdict(math.sqrt(squares / out.size) / (largest or 1), outside_bound, out.size)


def _pieces(
    command: Command, inputs: Sequence[Array], prior: Array | None
) -> Iterator[tuple[Any, list[Array], dict[str, Any]]]:
    """Whole rows, about PIECE elements at a time: their index, and the reference's arguments for them."""
    outer, length, inner = command.shape
    inner_step = min(inner, max(1, PIECE // length))
    outer_step = max(1, PIECE // (length * inner_step))
    for first in range(0, outer, outer_step):
        for column in range(0, inner, inner_step):
            piece = np.s_[first : first + outer_step, :, column : column + inner_step]
            held = None if prior is None else prior[piece]
            options = {"axis": 1, "alpha": command.alpha, "beta": command.beta, "prior": held}
            yield piece, [each[piece] for each in inputs], options
