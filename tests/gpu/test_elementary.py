"""exp, log1p and tanh keep the error bounds that their docstrings claim."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from gpu.interpreter import DEVICE
from gpu.subjects import run_as_backward

from halfmax.backends.gpu.kernels import elementary
from halfmax.backends.gpu.kernels.compensated import compensated
from halfmax.backends.gpu.kernels.softmax import FromResult
from halfmax.core.formats import format_of
from halfmax.core.scalars import Scalars

pytestmark = [
    pytest.mark.parametrize("dtype", ["float32", "float64"]),
    pytest.mark.usefixtures("loops_run", "few_programs"),
]

COUNT = 2**17


class Elementwise(FromResult):
    sum_count = 0

    @triton.jit
    def conclude(config: tl.constexpr, args, rows, summary):
        return ()


class Exp(Elementwise):
    @triton.jit
    def finish(config: tl.constexpr, args, tile, values, row):
        return elementary.precise_exp(config, args, values[0], elementary.shift_for(config, args, values[1] * 0.0))


class Log1p(Elementwise):
    @triton.jit
    def finish(config: tl.constexpr, args, tile, values, row):
        return elementary.log1p(config, compensated(values[0]))


class TanhOrSlope(Elementwise):
    @triton.jit
    def finish(config: tl.constexpr, args, tile, values, row):
        tanh, slope = elementary.tanh_and_slope(config, values[0])
        return tl.where(values[1] == 0.0, tanh, slope)


def evaluated(kernel, x, dtype, second=0.0, temperature=1.0):
    """The arguments after rounding and the kernel's results, in long double; and u."""
    if dtype == "float64" and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is too narrow to judge float64")
    x = torch.tensor(x.astype(dtype).reshape(-1, 256), device=DEVICE)
    got = run_as_backward(kernel, x, torch.full_like(x, second), Scalars(temperature))
    return *(each.cpu().numpy().astype(np.longdouble) for each in (x, got)), np.finfo(dtype).eps / 2


def of_every_size(lowest, highest):
    """Half of them are spread over the exponents from `lowest` to `highest`, and half lie between 0 and 4."""
    rng = np.random.default_rng(0)
    return np.concatenate([2.0 ** rng.uniform(lowest, highest, COUNT // 2), rng.uniform(0, 4, COUNT // 2)])


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_exp_is_within_2_u(dtype, temperature):
    lowest = 0.69 * format_of(dtype).min_exponent * temperature
    x, got, u = evaluated(Exp, np.random.default_rng(0).uniform(lowest, 1, COUNT), dtype, 0.0, temperature)
    # The quotient in two parts, since rounding it even to long double would cost up to 0.3 u.
    whole = np.round(x / temperature)
    exact = np.exp(whole) * np.exp((x - whole * temperature) / temperature)
    assert np.abs(got / exact - 1).max() <= 2 * u


def test_log1p_is_within_2_ulp(dtype):
    x, got, _ = evaluated(Log1p, of_every_size(-100, 100), dtype)
    assert (np.abs(got - np.log1p(x)) <= 2 * format_of(dtype).ulp(np.log1p(x))).all()


def test_tanh_is_within_3_ulp_and_its_slope_within_16_u(dtype):
    points = of_every_size(-100, 5) * np.resize([1, -1], COUNT)
    x, tanh, _ = evaluated(TanhOrSlope, points, dtype)
    assert (np.abs(tanh - np.tanh(x)) <= 3 * format_of(dtype).ulp(np.tanh(x))).all()
    x, slope, u = evaluated(TanhOrSlope, points, dtype, second=1.0)
    assert np.abs(slope * np.cosh(x) ** 2 - 1).max() <= 16 * u
