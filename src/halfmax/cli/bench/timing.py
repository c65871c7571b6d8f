"""Median times of warm calls, which take turns so that a drift in the machine's speed affects all alike."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from halfmax.cli import gpus

ROUNDS = 3
SECONDS_PER_TURN = 0.02
SECONDS_PER_SAMPLE = 2e-4
MAX_SLOWDOWN = 3.0
"""A peer this many times slower than another in the first round is not timed again."""


def median_times(
    calls: Mapping[str, Callable[[], Any]], peers: Collection[str], before: Callable[[], Any] | None = None
) -> dict[str, float]:
    """Seconds for each call, all of which have already run once. `before` runs, untimed, ahead of every call."""
    samples = {name: _turn(call, before) for name, call in calls.items()}
    best_peer = min((min(samples[name]) for name in peers), default=0.0)
    contenders = [name for name in calls if name not in peers or min(samples[name]) < MAX_SLOWDOWN * best_peer]
    for _ in range(ROUNDS - 1):
        for name in contenders:
            samples[name] += _turn(calls[name], before)
    return {name: statistics.median(times) for name, times in samples.items()}


def median_times_on_gpu(calls: Mapping[str, Callable[[], Any]], copies: int, with_host: bool) -> dict[str, float]:
    """Each call cycles through `copies` inputs. Unless `with_host`, a CUDA graph replays that, to hide launch costs."""

    def all_turns(call: Callable[[], Any]) -> list[Any]:
        return [call() for _ in range(copies)]  # All are kept, so that no result reuses memory that is still cached.

    work: dict[str, Callable[[], Any]] = {name: partial(all_turns, call) for name, call in calls.items()}
    if not with_host:
        work = {name: gpus.recorded(each) for name, each in work.items()}
    rounds = [{name: gpus.seconds_on_gpu(each) for name, each in work.items()} for _ in range(1 + gpus.ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds[1:]) / copies for name in calls}


def _turn(call: Callable[[], Any], before: Callable[[], Any] | None) -> list[float]:
    _wait_for_quiet()
    first = _time(call, before, 1)
    if first > 5 * SECONDS_PER_TURN:  # Too long for caches or sleeping threads to matter.
        return [first]
    repeats = 1 if before else max(1, int(SECONDS_PER_SAMPLE / _time(call, before, 1)))
    samples, end = [_time(call, before, repeats)], time.perf_counter() + SECONDS_PER_TURN
    while time.perf_counter() < end:
        samples.append(_time(call, before, repeats))
    return samples


def _time(call: Callable[[], Any], before: Callable[[], Any] | None, repeats: int) -> float:
    if before:
        before()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _wait_for_quiet() -> None:
    """Waits until the previous library's worker threads have stopped busy-waiting."""
    nap = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return
