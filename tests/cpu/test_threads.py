import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same_bits, logits, run_python

import halfmax as hm

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity or /proc")
COUNT = "import halfmax; print(halfmax.get_num_threads())"


def test_many_python_threads_at_once(threads):
    threads(3)
    arrays = [logits(shape, "float32", seed=seed) for seed, shape in enumerate([(400, 301), (1, 130_001)] * 3)]
    expected = [hm.softmax(x) for x in arrays]

    def hammer(index):
        for turn in range(200):
            if index == 0:
                hm.set_num_threads(1 + turn % 4)
            assert_same_bits(hm.softmax(arrays[index]), expected[index])

    with ThreadPoolExecutor(len(arrays)) as executor:
        list(executor.map(hammer, range(len(arrays))))


def test_a_child_forked_in_mid_call_gets_workers_of_its_own():
    source = """
        import os, threading, numpy as np, halfmax as hm
        hm.set_num_threads(2)
        x = np.random.default_rng(0).normal(size=(2000, 301)).astype("float32")
        expected = hm.softmax(x)
        def keep_busy():
            while True:
                hm.softmax(x)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            if os.fork() == 0:
                is_right = (hm.softmax(x) == expected).all() and hm.logsumexp(x[0]) > 0
                os._exit(0 if is_right and threading.active_count() == 2 else 1)
            print(os.wait()[1], end="")
    """
    assert run_python(source) == "0" * 10


@linux_only
def test_workers_do_work_and_then_sleep():
    source = """
        import threading, time, numpy as np, halfmax as hm
        hm.set_num_threads(2)
        x = np.zeros((4000, 1000), "float32")
        hm.softmax(x)
        worker, = (each for each in threading.enumerate() if each.name.startswith("halfmax"))
        def state():
            return open(f"/proc/self/task/{worker.native_id}/stat").read().split()[2]
        def busy():
            return time.clock_gettime(time.pthread_getcpuclockid(worker.ident))
        for _ in range(2):
            while state() != "S":
                time.sleep(0.05)
            asleep = busy()
            time.sleep(0.2)
            print(busy() == asleep)
            while busy() == asleep:
                hm.softmax(x)
    """
    assert run_python(source).split() == ["True", "True"]


@linux_only
def test_the_default_count_follows_affinity_and_openmp():
    cores = str(len(os.sched_getaffinity(0)))
    pinned = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
    assert run_python(pinned + COUNT, OMP_NUM_THREADS="8") == "1"
    assert run_python(COUNT, OMP_NUM_THREADS="1,4") == "1"
    assert run_python(COUNT, OMP_NUM_THREADS="") == cores
    assert run_python(COUNT, OMP_NUM_THREADS="many") == cores


def test_other_libraries_keep_their_settings():
    source = """
        import os, numpy as np, torch
        torch.set_num_threads(1)
        environment = dict(os.environ)
        import halfmax as hm
        hm.set_num_threads(3)
        hm.softmax(np.zeros((2000, 301), "float32"))
        print(torch.get_num_threads(), environment == dict(os.environ), np.float32(2e-38) / 4 > 0)
    """
    assert run_python(source) == "1 True True"


def test_the_callers_float_mode_changes_nothing_and_survives():
    torch = pytest.importorskip("torch")
    x = np.float32([1e-40])
    expected = hm.logsumexp(x, ())
    torch.set_flush_denormal(True)
    try:
        got = hm.logsumexp(x, ())
        assert np.float32(2e-38) / 4 == 0
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(got, expected)
