"""Processes that are interrupted, short of memory, or make very many calls."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same_bits, labels, logits, run_python

import halfmax as hm


def test_losses_from_many_threads_keep_their_bits(threads):
    threads(3)
    cases = [(logits(shape, "float32"), labels(shape, 1)) for shape in [(1500, 9, 5), (300, 301), (2, 20, 3)]]
    expected = [hm.cross_entropy_and_grad(x, target, 1) for x, target in cases]

    def repeat(turn):
        for got, wanted in zip(hm.cross_entropy_and_grad(*cases[turn % 3], 1), expected[turn % 3], strict=True):
            assert_same_bits(got, wanted)

    with ThreadPoolExecutor(16) as executor:
        list(executor.map(repeat, range(600)))


def test_calls_that_never_repeat_hold_no_more_memory():
    x, target = logits((2, 301), "float32"), np.array([0, 1])

    def blocks_after(turns):
        for turn in turns:
            hm.softmax(x, temperature=1.0 + turn)
            hm.cross_entropy(x, target, ignore_index=-1 - turn)
        gc.collect()
        return sys.getallocatedblocks()

    with_full_caches = blocks_after(range(4500))
    assert blocks_after(range(4500, 6500)) - with_full_caches < 500


def test_interrupts_leave_the_threads_usable():
    source = """
        import signal, numpy as np, halfmax as hm
        x = np.random.default_rng(0).normal(size=(1000, 301)).astype("float32")
        expected, right = hm.softmax(x), 0
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(100):
            hm.set_num_threads(1 + turn % 4)
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 * (1 + turn % 20))
                while True:
                    hm.softmax(x)
            except KeyboardInterrupt:
                right += (hm.softmax(x) == expected).all()
        print(right)
    """
    assert run_python(source) == "100"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_mapped_logits_need_no_room_of_their_size(tmp_path):
    source = """
        import os, resource, numpy as np, psutil, halfmax as hm
        from halfmax.core.memory import require_memory
        hm.set_num_threads(1)
        x, target = np.memmap(os.environ["LOGITS"], "float32", "w+", shape=(100_000, 301)), np.zeros(100_000, int)
        hm.cross_entropy_and_grad(x[:20], target[:20])
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + x.nbytes // 8,) * 2)
        for too_much in (lambda: hm.cross_entropy_and_grad(x, target), lambda: require_memory(x.nbytes // 4, "it")):
            try:
                too_much()
            except MemoryError:
                print("refused")
        require_memory(x.nbytes // 32, "it")
        print(hm.cross_entropy(x, target))
    """
    assert run_python(source, LOGITS=str(tmp_path / "logits")).split() == ["refused", "refused", "5.7071104"]
