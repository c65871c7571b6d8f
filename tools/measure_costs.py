"""Measure what `halfmax bench` does not: start-up, and a call while another process holds a core."""

import statistics
import subprocess
import sys
import time

import numpy as np

import halfmax as hm

FIRST_CALL = "import numpy, halfmax; halfmax.softmax(numpy.zeros((1, 1000), 'float16'))"
SHAPES = [(128, 1500), (1, 128256), (2048, 1024), (12288, 1024)]


def seconds(call, *arguments, **options):
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def start_up():
    sources = (FIRST_CALL, "import torch")
    rounds = [[seconds(subprocess.check_call, [sys.executable, "-c", each]) for each in sources] for _ in range(5)]
    ours, torch = map(statistics.median, zip(*rounds, strict=True))
    print(f"import and first call {ours:.2f} s; import torch {torch:.2f} s")


def with_a_core_taken():
    threads = hm.get_num_threads()
    for shape in SHAPES:
        x = np.random.default_rng(0).normal(0, 3, shape).astype("float16")
        out, times = hm.softmax(x), {1: [], threads: []}
        for count in [1, threads] * 5:
            hm.set_num_threads(count)
            times[count] += [seconds(hm.softmax, x, out=out) for _ in range(20 + 10**8 // x.size)]
        median, mean = (average(times[threads]) / average(times[1]) for average in (np.median, np.mean))
        print(f"{shape}, a core taken: {median:.2f} of the one-thread time (median), {mean:.2f} (mean)")


if __name__ == "__main__":
    start_up()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            with_a_core_taken()
        finally:
            other.kill()
