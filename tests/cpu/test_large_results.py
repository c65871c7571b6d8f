"""A large result's pages serve the next call, but only once nothing can see them."""

import sys
import time

import numpy as np
import pytest
from support import assert_same_bits, logits, run_python

import halfmax as hm
from halfmax.frontends.numpy import results

SHAPE = (results.SMALLEST // (4 * 301) + 1, 301)


@pytest.fixture(scope="module")
def x():
    return logits(SHAPE, "float32")


def test_a_loop_gets_its_pages_back(x, monkeypatch):
    monkeypatch.setattr(results, "SECONDS_KEPT", 60)
    hm.softmax(-x)
    (pages,) = results._spare
    got = hm.softmax(x)
    assert np.shares_memory(got, np.frombuffer(pages, "u1"))
    assert_same_bits(got, hm.softmax(x, out=np.empty_like(x)))


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[5:].T[3], memoryview, np.from_dlpack])
def test_any_view_keeps_a_result_from_the_next_call(x, view):
    held = view(hm.softmax(x))
    before = np.array(held)
    hm.softmax(-x)
    hm.softmax(-x)
    assert_same_bits(np.array(held), before)


def test_a_large_result_keeps_the_memory_order_and_can_be_written(x):
    got = hm.softmax(x.T, 0)
    assert got.strides == x.T.strides and got.flags.writeable


def test_pages_are_given_up_when_the_calls_stop(x, monkeypatch):
    monkeypatch.setattr(results, "SECONDS_KEPT", 0.05)
    held = hm.softmax(x)
    hm.softmax(x)
    for _ in range(1000):
        if not results._watched and not results._spare:
            break
        time.sleep(0.01)
    del held
    assert not results._spare


def test_freeing_a_result_runs_no_python_that_could_swallow_an_interrupt(x):
    held, events = hm.softmax(x), []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del held
    sys.setprofile(None)
    assert "call" not in events


def test_a_large_call_while_python_exits():
    source = f"""
        import mmap, os
        vars(mmap).pop("MADV_FREE", None)
        import numpy as np, halfmax as hm
        class Late:
            def __del__(self, softmax=hm.softmax, x=np.zeros({SHAPE}, "float32"), write=os.write):
                write(1, b"%.1f" % (1 / softmax(x)[-1, -1]))
        hm.set_num_threads(1)
        hm.softmax(np.zeros({SHAPE}, "float32"))
        late = Late()
    """
    assert run_python(source) == "301.0"


def test_a_forked_child_cannot_change_its_parents_result():
    source = f"""
        import os, numpy as np, halfmax as hm
        x = np.zeros({SHAPE}, "float32")
        held = hm.softmax(x)
        if os.fork() == 0:
            del held
            x[:, 0] = 100
            os._exit(int(hm.softmax(x)[-1, 0]) + 6)
        print(os.waitstatus_to_exitcode(os.wait()[1]), np.ptp(held))
    """
    assert run_python(source) == "7 0.0"
