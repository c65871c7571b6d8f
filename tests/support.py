"""What the tests share. Each new mix of op, format, tiling and options compiles a kernel, so mixes are chosen."""

import ctypes
import io
import mmap
import os
import runpy
import subprocess
import sys
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import numpy as np
import pytest

import halfmax as hm
from halfmax.core.formats import format_of

FORMATS = ["float16", "bfloat16", "float32", "float64"]
FORWARD = ["softmax", "log_softmax", "logsumexp"]
BACKWARD = ["softmax_backward", "log_softmax_backward"]
OPS = FORWARD + BACKWARD
LOSSES = ["cross_entropy", "cross_entropy_and_grad", "log_prob", "entropy", "log_prob_and_entropy"]

# A shape and an axis for each loop shape, on every target.
LOOPS = {
    "rows": ((19, 301), 1),
    "long rows": ((3, 9001), 1),
    "short rows": ((75, 11), 1),
    "columns": ((2, 21, 83), 1),
    "long columns": ((1031, 25), 0),
}


def slow(*values):
    """A case that only `make test-slow` runs, since a cheaper one of the same test covers its code."""
    return pytest.param(*values, marks=pytest.mark.slow)


def stored(values, dtype):
    return format_of(dtype).round(values)


def logits(shape, dtype, spread=3.0, offset=0.0, seed=0):
    return stored(np.random.default_rng(seed).normal(offset, spread, shape), dtype)


def inputs_for(op, x, axis=-1, seed=1):
    """`x` for a forward op; for a backward op, the forward result and a gradient that does not average to 0."""
    if op in FORWARD:
        return (x,)
    y = hm.reference.OPS[op.removesuffix("_backward")](x, axis, compute="float64", dtype=x.dtype)
    return y.copy(order="C"), logits(x.shape, x.dtype, 1.0, 0.3, seed)


def assert_within_bound(op, *inputs, **options):
    """Run an op, judge every element of its result, and return it."""
    exact = {name: value for name, value in options.items() if name not in ("out", "dtype")}
    if options.get("beta"):
        exact["prior"] = options["out"].copy()
    originals = [np.array(each) for each in inputs]
    got = getattr(hm, op)(*inputs, **options)
    if got.dtype.itemsize < 8:
        exact["compute"] = "float64"
    wrong = hm.reference.violations(got, op, *originals, **exact)
    if wrong.any():
        expected = hm.reference.OPS[op](*originals, **exact)
        raise AssertionError(f"{op}: {wrong.sum()} wrong, from {np.argwhere(wrong)[0]}: {got[wrong]} {expected[wrong]}")
    return got


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    assert a.tobytes() == b.tobytes()


def beside_a_guard_page(array, side):
    """A copy whose first or last byte touches a page that may be neither read nor written."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes if side == "end" else 0)
    copy = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def hide_torchs_kernels(monkeypatch):
    """CPU tensors then take the way of a device that has no kernels."""
    monkeypatch.setattr("halfmax.frontends.torch.launch.has_kernels", lambda tensor: False)
    monkeypatch.setattr("halfmax.frontends.torch.private.plain_cpu_layouts", lambda inputs: None)
    monkeypatch.setattr("halfmax.frontends.torch.launch.run", None)


def run_python(source, **environment):
    """Run a script in a new interpreter, and return what it printed."""
    return _run(["-c", textwrap.dedent(source)], 0, environment).stdout.strip()


def call_command(*words, status=0):
    """Run `halfmax` with these words in this process, which saves a second, and check its exit status."""
    with (
        mock.patch("sys.argv", ["halfmax", *map(str, words)]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as errors,
        pytest.raises(SystemExit) as stopped,
    ):
        runpy.run_module("halfmax", run_name="__main__")
    assert stopped.value.code == status, errors.getvalue()
    return subprocess.CompletedProcess(words, status, out.getvalue(), errors.getvalue())


def run_command(*words, status=0, **environment):
    """The same in a new interpreter."""
    return _run(["-m", "halfmax", *map(str, words)], status, environment)


def _run(arguments, status, environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done


def labels(shape, axis, seed=2, ignored=0.2):
    """Class indices for logits of this shape, some of them -100."""
    rng, rows = np.random.default_rng(seed), np.delete(shape, axis)
    return np.where(rng.random(rows) < ignored, -100, rng.integers(0, shape[axis], rows))


def assert_judged_right(got, op, *inputs, **options):
    """`op` is any name that `hm.reference.bound` knows."""
    got = np.asarray(got)
    options["compute"] = "float64" if got.dtype.itemsize < 8 else None
    exact, allowed = hm.reference.exact_and_bound(op, *inputs, dtype=got.dtype, **options)
    assert got.shape == exact.shape
    wrong = ~(hm.reference.errors(got, exact) <= allowed)
    assert not wrong.any(), f"{op}: {wrong.sum()} wrong, from {np.argwhere(wrong)[0]}: {got[wrong]} {exact[wrong]}"


def assert_loss_within_bounds(x, target, **options):
    """Run `cross_entropy_and_grad`, judge both results, and return them."""
    loss, gradient = hm.cross_entropy_and_grad(x, target, **options)
    options.pop("grad_dtype", None)
    assert_judged_right(gradient, "cross_entropy_grad", x, target, **options)
    options.pop("grad_scale", None)
    assert_judged_right(loss, "cross_entropy", x, target, **options)
    return loss, gradient


def assert_scores_within_bounds(x, index, **options):
    log_prob, entropy = hm.log_prob_and_entropy(x, index, **options)
    assert_judged_right(log_prob, "log_prob", x, index, **options)
    assert_judged_right(entropy, "entropy", x, index, **options)
    return log_prob, entropy
