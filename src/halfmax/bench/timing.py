"""Warm, interleaved medians."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

ROUNDS = 3
SECONDS_PER_TURN = 0.02
SECONDS_PER_SAMPLE = 2e-4
HOPELESS = 3.0
"""A rival this many times slower than another in the first round is not timed again."""


def median_times(
    calls: Mapping[str, Callable[[], Any]], rivals: Collection[str], before: Callable[[], Any] | None = None
) -> dict[str, float]:
    """Seconds for each call, all of which have already run once. `before` runs, untimed, ahead of every call."""
    samples = {name: _turn(call, before) for name, call in calls.items()}
    best_rival = min((min(samples[name]) for name in rivals), default=0.0)
    serious = [name for name in calls if name not in rivals or min(samples[name]) < HOPELESS * best_rival]
    for _ in range(ROUNDS - 1):
        for name in serious:
            samples[name] += _turn(calls[name], before)
    return {name: statistics.median(times) for name, times in samples.items()}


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
    """Let the last library's workers stop spinning."""
    nap = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return
