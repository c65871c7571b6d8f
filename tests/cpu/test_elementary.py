"""exp, log1p and tanh keep the error bounds that their docstrings state, on each target that this machine runs."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from halfmax.backends.cpu.args import SCALARS, Args, Rates
from halfmax.backends.cpu.jit import loader
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.jit.machine_code import object_code
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.jit.statics import as_config
from halfmax.backends.cpu.kernels.elementary import capped, exp, exp_shift, log1p
from halfmax.backends.cpu.loops.config import MathConfig
from halfmax.backends.cpu.plan import pack_scalars
from halfmax.backends.cpu.simd.arithmetic import splat
from halfmax.backends.cpu.simd.compensated import Compensated
from halfmax.backends.cpu.simd.memory import load, store_record, stream
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.simd.types import Lanes
from halfmax.core.formats import format_of
from halfmax.core.scalars import Scalars

COUNT = 1 << 18
RATES_AT = SCALARS.size
scalars_at, rates_at = record_reader(Scalars), record_reader(Rates)
FORMATS = ["float32", "float64"] if np.finfo(np.longdouble).eps < np.finfo(np.float64).eps else ["float32"]


@kernel
def apply(constants, packed_scalars, source, destination):
    config, rates = as_config(constants), rates_at(packed_scalars + RATES_AT, constants.compute.itemsize // 8)
    args, zero = Args(0, scalars_at(packed_scalars, 0), rates, 0, 0, 0, 0), splat(config.lanes, 0.0)
    shift = exp_shift(config, rates, zero, zero)
    for index in range(0, COUNT, config.width):
        x = load(config.lanes, stream(config.compute, source), index, config.width)
        results = exp(config, rates, x, shift), log1p(config, Compensated(x, zero)), capped(config, args, x)[0]
        store_record(stream(config.compute, destination), index, COUNT, results)


def build(variant, target):
    bits, is_precise = variant
    config = MathConfig(Lanes(target, bits), is_precise)
    config.has_softcap = True
    return [apply], config


def compiled(target, dtype, is_precise=True):
    """A function of x and some scalars, which gives each elementary function's values."""
    recipe = Recipe(f"{__name__}:build", target, (8 * np.dtype(dtype).itemsize, is_precise))
    address = loader._load(object_code(recipe)).get_function_address("apply")
    function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)(address)

    def run(x, **scalars):
        results = np.empty((3, COUNT), dtype)
        function(pack_scalars(Scalars(**scalars)), x.ctypes.data, results.ctypes.data)
        return SimpleNamespace(exp=results[0], log1p=results[1], capped=results[2])

    return run


def uniform(low, high, dtype):
    return np.random.default_rng(0).uniform(low, high, COUNT).astype(dtype)


def worst_ulp(got, exact):
    return float((np.abs(got - exact) / format_of(got.dtype).ulp(exact)).max())


@pytest.mark.parametrize("dtype", FORMATS)
def test_the_precise_functions_keep_their_bounds(target, dtype):
    run, lowest = compiled(target, dtype), np.log(np.finfo(dtype).tiny) + 1
    for temperature in (1.0, 0.37):
        for x in (uniform(lowest * temperature, 0, dtype), uniform(-1, 1, dtype)):
            exact = np.exp(x.astype(np.longdouble) / temperature)
            assert worst_ulp(run(x, temperature=temperature).exp, exact) <= (1.5 if target.has_fma else 2)
    for x in (uniform(0, 4, dtype), np.exp(uniform(-60, 60, dtype))):
        assert worst_ulp(run(x).log1p, np.log1p(x.astype(np.longdouble))) <= 1.5
    for softcap in (1.0, 30.0):
        for x in (uniform(-3 * softcap, 3 * softcap, dtype), np.exp(uniform(-60, 60, dtype))):
            exact = softcap * np.tanh(x.astype(np.longdouble) / softcap)
            assert np.abs(run(x, softcap=softcap).capped / exact - 1).max() <= 6 * np.finfo(dtype).epsneg


def test_the_short_exponential_keeps_its_bound(target):
    """It rounds log2(e) to float32, which alone would cost 1e-6 at the far end of the range."""
    x = uniform(-86, 1, "float32")
    exact = np.exp2(x.astype("float64") * np.float32(1 / np.log(2)))
    assert np.abs(compiled(target, "float32", is_precise=False)(x).exp / exact - 1).max() <= 3.1e-6
