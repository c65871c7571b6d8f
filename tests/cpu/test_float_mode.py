"""The calling thread's rounding mode changes no result, and survives the call."""

import platform
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import run_python

import halfmax

ARM_PYTHON = Path(__file__).parents[2] / ".venv" / "arm" / "python"
ROUNDING_MODES = {"x86_64": (0x400, 0x800, 0xC00), "aarch64": (1 << 22, 2 << 22, 3 << 22)}

RESULTS = """
    import ctypes, hashlib, numpy as np, halfmax as hm
    from halfmax import gaussians
    x = np.random.default_rng(0).normal(0, 3, (400, 301)).astype("float32")
    half, cov, libc = x.astype("float16"), np.eye(2)[None] * 3, ctypes.CDLL(None)
    assert libc.fesetround({mode}) == 0
    hm.set_num_threads(2)
    results = [hm.softmax(x), hm.softmax(x, temperature=0.7), hm.log_softmax(half)]
    results.append(gaussians.render([9.0], [[4.3, 5.1]], cov, (9, 9)))
    assert libc.fegetround() == {mode}
    libc.fesetround(0)
    assert not hm.reference.violations(results[0], "softmax", x, compute="float64").any()
    print([hashlib.sha256(each).hexdigest() for each in results])
"""

# Compiling under emulation takes minutes, so the emulated process asks a native one to cross-compile.
CROSS_COMPILE = """
    import pickle, subprocess
    from halfmax.backends.cpu.jit import loader
    native = [{python!r}, "-c", "import pickle, sys; from halfmax.backends.cpu.jit.machine_code import object_code;"
              "sys.stdout.buffer.write(object_code(pickle.load(sys.stdin.buffer)))"]
    loader._compile = lambda recipe: subprocess.check_output(native, input=pickle.dumps(recipe))
"""


def test_on_this_machine():
    modes = ROUNDING_MODES[platform.machine().replace("arm64", "aarch64")]
    assert len({run_python(RESULTS.format(mode=mode)) for mode in (0, *modes)}) == 1


@pytest.mark.arm
def test_on_an_emulated_arm_core(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(halfmax.__file__).parents[1]))

    def emulated(mode):
        source = textwrap.dedent(CROSS_COMPILE.format(python=sys.executable) + RESULTS.format(mode=mode))
        return subprocess.check_output([ARM_PYTHON, "-c", source], text=True)

    assert len({emulated(mode) for mode in (0, *ROUNDING_MODES["aarch64"])}) == 1
