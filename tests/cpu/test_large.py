import sys

import numpy as np
import pytest
from support import assert_same_bits, run_python, stored

import halfmax as hm

# Not ru_maxrss, which a child inherits from a larger parent and which cannot be reset.
PEAK_MEMORY = """
        def peak_bytes():
            return 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
        def reset_peak():
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")
            return peak_bytes()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_measure_of_memory_sees_a_temporary():
    source = """
        b"x" * (64 << 20)
        before = reset_peak()
        b"x" * (32 << 20)
        print((peak_bytes() - before) / 2**20)
    """
    assert float(run_python(PEAK_MEMORY + source)) == pytest.approx(32, abs=2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_extra_memory_is_under_a_hundredth_of_a_gibibyte_input():
    source = """
        import numpy as np, halfmax as hm
        hm.set_num_threads(2)
        calls = [((4096, 131072), 1), ((4096, 131072), 0), ((2**29,), 0), ((2**26, 8), 1)]
        for shape, axis in [((2, 131072), 1), ((4096, 64), 0), ((2**20,), 0), ((64, 8), 1)]:
            hm.softmax(np.ones(shape, "float16"), axis)
        x = np.ones(2**29, "float16")
        before = reset_peak()
        for shape, axis in calls:
            hm.softmax(x.reshape(shape), axis, out=x.reshape(shape))
        print((peak_bytes() - before) / x.nbytes, x[-1])
    """
    extra, last = map(float, run_python(PEAK_MEMORY + source).split())
    assert extra < 0.01
    assert last == 1 / 8


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_loss_needs_under_a_hundredth_of_its_logits_beside_their_gradient():
    source = """
        import torch, halfmax as hm
        def step(x):
            before = reset_peak()
            hm.cross_entropy(x.requires_grad_(), torch.arange(len(x))).backward()
            return (peak_bytes() - before) / x.nbytes - 1
        step(torch.zeros(2, 131072, dtype=torch.bfloat16))
        x = torch.zeros(4096, 131072, dtype=torch.bfloat16)
        print(step(x), x.grad[-1, 4095].item() * 4096)
    """
    extra, at_target = map(float, run_python(PEAK_MEMORY + source).split())
    assert extra < 0.01
    assert at_target == -1


@pytest.mark.slow
def test_a_loss_over_more_than_two_to_the_31_elements():
    x = np.zeros((16385, 131072), "bfloat16")
    x[-1, 0] = 10
    losses, gradient = hm.cross_entropy_and_grad(x, np.zeros(16385, int), reduction="none")
    np.testing.assert_allclose(losses, [11.7835021] * 16384 + [1.9388300], rtol=2e-7)
    assert_same_bits(gradient[-2:, 0], stored(np.expm1(-losses[-2:].astype(float)), "bfloat16"))


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    x = np.zeros((16385, 131072), "bfloat16")
    x[-1, 0] = 10
    sums = hm.logsumexp(x, 1, dtype="float32")
    np.testing.assert_allclose(sums[:-1], 11.7835021, rtol=2e-7)
    np.testing.assert_allclose(sums[-1] - 10, 1.9388300, rtol=1e-6)
    total = x.size - 1 + np.exp(10.0)
    np.testing.assert_allclose(hm.logsumexp(x, dtype="float32"), np.log(total), rtol=2e-7)

    y = np.empty_like(x)
    for axis, length in [(1, 131072), (0, 16385), (None, x.size)]:
        hm.softmax(x, axis, out=y)
        assert y[-1, 0] == stored(np.exp(10.0) / (length - 1 + np.exp(10.0)), "bfloat16")
        assert y[-2, -1] == y[0, 1] == stored(1 / (length if axis is not None else total), "bfloat16")
    hm.log_softmax(x.reshape(-1, 8), out=y.reshape(-1, 8))
    assert y[-1, -1] == stored(-np.log(8), "bfloat16")
    assert y[-1, 0] == stored(-np.log1p(7 * np.exp(-10.0)), "bfloat16")
