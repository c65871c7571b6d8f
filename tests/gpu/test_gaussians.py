"""The Gaussians' Triton kernels: on the GPU if there is one and in the interpreter if not, and compiled for three."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gaussians import scenes
from gaussians.scenes import COMPUTES, assert_chi2_close, assert_close, assert_follows_reference, mixture, observed
from gpu.assembly import compiling_for
from gpu.interpreter import DEVICE, HAS_GPU, gpu_or_interpreter

from halfmax import gaussians
from halfmax.cli.bench import gaussians_command as bench
from halfmax.gaussians import reference, tensors
from halfmax.gaussians.gpu import launch
from halfmax.gaussians.problem import Options, Problem
from halfmax.verify.arrays import as_numpy


@pytest.fixture
def gpu(monkeypatch):
    """`render` and `chi2` that take and give NumPy arrays, but work on the GPU."""

    def chi2(flux, *others, **options):
        return gaussians.Chi2(*(each.cpu().numpy() for each in gaussians.chi2(on_gpu(flux), *others, **options)))

    def render(flux, *others, **options):
        return gaussians.render(on_gpu(flux), *others, **options).cpu().numpy()

    monkeypatch.setattr(tensors, "_on_cpu", None if HAS_GPU else tensors._on_gpu)
    with gpu_or_interpreter():
        yield SimpleNamespace(render=render, chi2=chi2)


def on_gpu(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


@pytest.mark.parametrize("compute", COMPUTES)
@pytest.mark.parametrize(
    ("counts", "shape", "sigmas", "options"),
    [
        ((4,), (35, 70), (0.9, 9), {}),
        ((2, 3, 1), (9, 9), (0.9, 2), {"origin": (1, -1)}),
        ((2, 2), (5, 18), (0.3, 3), {"pixel": "point", "cutoff": 8}),
    ],
)
def test_patches_and_stamps(gpu, counts, shape, sigmas, options, compute):
    assert_follows_reference(mixture(counts, shape, sigmas), shape, compute, gpu, **options)


def test_a_near_cutoff(gpu):
    assert_follows_reference(mixture((3,), (15, 15), (1, 3)), (15, 15), functions=gpu, cutoff=2.1)


def test_narrow_gaussians(gpu):
    flux, mean, _ = mixture((4,), (6, 7))
    cov = scenes.covariances([0.82, 2, 0.41, 0.3], [0.78, 0.8, 0.39, 0.1], [0.3, 1, 2, 2.5])
    assert_follows_reference((flux, mean, cov), (6, 7), functions=gpu)


def test_a_few_gaussians_among_many_that_are_elsewhere(gpu):
    flux, mean, cov = mixture((2, 131), (8, 8))
    mean[:, np.setdiff1d(range(131), [0, 63, 64, 130])] += [1e300, -1e4]
    assert_close(gpu.render(flux, mean, cov, (8, 8)), reference.render(flux, mean, cov, (8, 8)), 1e-5)


@pytest.mark.parametrize("compute", COMPUTES)
def test_extremes(gpu, compute):
    scenes.assert_accurate_at_extremes(compute, *((100, 200) if HAS_GPU else (5, 32)), gpu)


def test_any_units(gpu):
    scenes.assert_any_units("float32", gpu)


def test_a_tiny_ierr_does_not_mask(gpu):
    scenes.assert_a_tiny_ierr_does_not_mask(gpu)


@pytest.mark.parametrize("angle", [0.02, 0.7, 1.55])
def test_a_long_thin_gaussian_far_from_its_centre(gpu, angle):
    scenes.assert_accurate_far_along_a_needle(angle, gpu)


def test_masked_pixels_may_hold_anything(gpu):
    scenes.assert_masks_hide_anything((30, 40), gpu)


@pytest.mark.parametrize(("dtype", "sky"), [("uint16", 40_000), ("bfloat16", 0), ("int32", 2e9), ("float64", 1e12)])
def test_formats_and_strides(gpu, dtype, sky):
    parameters = mixture((2,), (7, 9))
    data = on_gpu(observed(np.zeros((9, 7)))[0] + np.float64(sky)).to(getattr(torch, dtype)).mT
    expected = reference.chi2(*parameters, as_numpy(data, "data"), 1.5, background=sky + 0.25)
    assert_chi2_close(gpu.chi2(*parameters, data, 1.5, background=sky + 0.25), expected)


@pytest.mark.parametrize(("counts", "shape"), [((0, 2), (4, 5)), ((2, 0), (4, 5)), ((1, 2), (0, 5))])
def test_nothing_to_do(gpu, counts, shape):
    assert_follows_reference(mixture(counts, shape), shape, functions=gpu)


@pytest.mark.parametrize(("name", "index", "value", "message"), scenes.FAULTS)
def test_a_bad_value_is_named_with_its_index(gpu, name, index, value, message):
    arguments = scenes.with_fault(name, index, value)
    arguments["mean"] += 1000  # Off the images, which saves the interpreter's time.
    with pytest.raises(ValueError, match=message):
        if name in ("flux", "mean", "cov"):
            gpu.render(arguments["flux"], arguments["mean"], arguments["cov"], (1, 1))
        else:
            gpu.chi2(**arguments)


def test_any_loss_on_render(gpu):
    parameters = mixture((2, 2), (18, 20))
    data, ierr = observed(reference.render(*parameters, (18, 20)))
    leaves = [on_gpu(each, requires_grad=True) for each in parameters]
    ((on_gpu(ierr) * (on_gpu(data) - gaussians.render(*leaves, (18, 20)))) ** 2).sum().backward()
    for leaf, expected in zip(leaves, reference.chi2(*parameters, data, ierr)[1:4], strict=True):
        assert_close(leaf.grad.cpu(), expected, 1e-4)


def test_half_precision_moves_a_fit_little_at_signal_to_noise_100(gpu):
    _, mean, cov = mixture((4, 1), (4, 4), (0.9, 2))
    unit = reference.render([1], mean + 5, cov, (14, 14))
    flux = 100 / np.linalg.norm(unit, axis=(1, 2))[:, None]
    assert 1e-3 < gaussians.half_precision_shift(on_gpu(flux), mean + 5, cov, unit, 1.0).bound.max() < 0.05


def test_the_benchmark_races_the_two_formats(gpu, monkeypatch):
    monkeypatch.setattr(bench, "MIN_IMAGES_ON_A_GPU", 2)
    races = list(bench.races(bench.Scene("small", 1, 9, 1, 1, (1, 2)), 0, DEVICE))
    assert [(race.group, race.case, race.is_within_bound()) for race in races] == [
        (each, "2 x small", True) for each in COMPUTES
    ]


@pytest.mark.parametrize(
    ("target", "compute", "counts", "side"),
    [
        ("sm_90", "float16", (3, 540), 256),
        ("sm_90", "float32", (3, 540), 256),
        ("sm_80", "float16", (1, 1), 9),
        ("gfx942", "float16", (3, 540), 256),
    ],
)
def test_the_kernels_compile_and_float16_works_on_pairs(monkeypatch, target, compute, counts, side):
    def absent(*shape, dtype=torch.float64):
        return torch.empty(shape, dtype=dtype, device="meta")

    images, pixels = counts[0], absent(counts[0], side, side, dtype=torch.float32)
    arrays = absent(*counts), absent(*counts, 2), absent(*counts, 2, 2), absent(images, 2), absent(images)
    problem = Problem(Options("integrated", 6.0, compute), (images,), side, side, *arrays, pixels.short(), pixels)
    monkeypatch.setattr(launch, "_check", lambda *_: None)
    with compiling_for(target) as kernels:
        launch.chi2(problem)
        if side == 9:
            launch.render(problem)
            launch.pull_back(problem, pixels)
    assert {"prepare", "compare", "differentiate"} <= {each.name for each in kernels}
    for kernel in kernels:
        assert kernel.spilled_bytes == 0
        packed = {"v_pk_fma_f16"} if kernel.is_amd else {"fma.rn.f16x2", "ex2.approx.f16x2"}
        if compute == "float32" or kernel.name == "prepare":
            assert not any("f16" in each for each in kernel.instructions)
        elif not (kernel.is_amd and kernel.name == "differentiate"):  # LLVM may leave its one float16 product unpaired.
            assert packed <= set(kernel.instructions) and "fma.rn.f16" not in kernel.instructions
