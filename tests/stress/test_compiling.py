"""What else may happen to a process while its first kernel compiles."""

import numpy as np
from support import run_python

import halfmax as hm

SCRIPT = """
    import faulthandler, os, signal, sys, threading, time, numpy as np, halfmax as hm
    faulthandler.dump_traceback_later(200, exit=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    x = np.zeros((3, 301), "float32")
    hm.softmax(x)
    os.environ["HALFMAX_CACHE_DIR"] = os.environ["EMPTY_CACHE"]

    def interrupt_and_fork():
        while "numba.core.types" not in sys.modules:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)
        if os.fork() == 0:
            print("child", hm.logsumexp(x, 1)[0], flush=True)
            os._exit(0)
        os.wait()

    other = threading.Thread(target=interrupt_and_fork)
    other.start()
    try:
        hm.logsumexp(x, 1)
    except KeyboardInterrupt:
        other.join()
        print("again", hm.logsumexp(x, 1)[0])
"""


def test_a_fork_waits_for_it_and_the_call_can_be_repeated_after_ctrl_c(tmp_path):
    hm.softmax(np.zeros((3, 301), "float32"))  # Cached, so that the script's softmax does not import Numba.
    assert run_python(SCRIPT, EMPTY_CACHE=str(tmp_path)).splitlines() == ["child 5.7071104", "again 5.7071104"]
