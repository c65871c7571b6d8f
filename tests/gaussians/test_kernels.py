"""The CPU kernels, against the reference."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gaussians import scenes
from gaussians.scenes import COMPUTES, assert_chi2_close, assert_close, assert_follows_reference, mixture, observed
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, beside_a_guard_page

from halfmax import gaussians
from halfmax.backends.cpu.jit.machine_code import assembly
from halfmax.backends.cpu.targets import TARGETS
from halfmax.gaussians import reference
from halfmax.gaussians.cpu import launch, layout


@pytest.mark.parametrize("compute", COMPUTES)
def test_each_target_on_a_patch_stamps_and_narrow_gaussians(target, compute):
    assert_follows_reference(mixture((12,), (261, 43), (0.9, 25)), (261, 43), compute)
    assert_follows_reference(mixture((5, 8, 1), (9, 9), (0.9, 2)), (9, 9), compute)
    assert_follows_reference(mixture((30, 1), (6, 11), (0.1, 1.2)), (6, 11), compute)
    scenes.assert_accurate_at_extremes(compute, 24, 70)


@given(
    st.sampled_from([(), (1,), (3,)]),
    st.integers(1, 4),
    st.tuples(st.integers(2, 35), st.integers(2, 35)),
    st.sampled_from([(0.4, 1), (0.85, 3), (2, 40)]),
    st.sampled_from(["integrated", "point"]),
    st.sampled_from([2.5, 4, 6, 20, np.inf]),
    st.integers(0, 1000),
)
def test_random_problems(leading, count, shape, sigmas, pixel, cutoff, seed):
    flux, mean, cov = mixture((*leading, count), shape, sigmas, seed)
    origin = np.random.default_rng(seed).integers(-30_000, 30_000, (*leading, 2))
    assert_follows_reference((flux, mean + origin[..., None, :], cov), shape, origin=origin, pixel=pixel, cutoff=cutoff)


def test_a_row_wider_than_a_tile():
    flux, mean, cov = mixture((6,), (3, 4200), (1, 3))
    mean[:2, 0] = layout.MAX_TILE_COLUMNS - 0.3, 4199
    assert_follows_reference((flux, mean, cov), (3, 4200))


@pytest.mark.parametrize("compute", COMPUTES)
def test_the_cutoff_keeps_pixels_on_it_and_leaves_zeros_beyond(compute):
    found = gaussians.render([1], [[20, 20]], [9 * np.eye(2)], (41, 41), cutoff=5, compute=compute)
    y, x = np.mgrid[-20:21, -20:21]
    np.testing.assert_array_equal(found != 0, x * x + y * y <= 15**2)


@pytest.mark.parametrize("compute", COMPUTES)
def test_any_units(compute):
    scenes.assert_any_units(compute)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("flux", "data", "ierr"), [(1e-20, 0, 1), (0, 1e-42, 1), (0, 1, 1e-42), (1e-60, 0, 1), (1, 1e30, 1)]
)
def test_chi2_far_from_1(dtype, flux, data, ierr):
    """The second Gaussian is bright but outside the image, so it must not set the scale."""
    gaussian = [flux, 1e-5], [[0.7, 7.1], [900, 900]], [2 * np.eye(2)] * 2
    arguments = *gaussian, np.full((9, 9), data, dtype), np.array(ierr, dtype)
    assert_chi2_close(gaussians.chi2(*arguments), reference.chi2(*arguments))


def test_a_tiny_ierr_does_not_mask():
    scenes.assert_a_tiny_ierr_does_not_mask()


def test_a_model_beyond_float32_is_infinite_only_where_it_must_be():
    arguments = [1e42], [[4, 4]], [np.eye(2)], (9, 20)
    found, exact = gaussians.render(*arguments), reference.render(*arguments)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(found, exact.astype("float32"), rtol=1e-4)


@pytest.mark.parametrize("angle", [0.02, 0.7, 1.55])
def test_a_long_thin_gaussian_far_from_its_centre(angle):
    scenes.assert_accurate_far_along_a_needle(angle)


@pytest.mark.parametrize("compute", COMPUTES)
def test_gaussians_that_are_distant_huge_or_needles(compute):
    flux = [1e3, 1e3, 1e3, 1e12, 1e3, 1e3]
    mean = [[1e300, 5], [-3e9, -3e9], [-7.2, 9], [2e5, -1e5], [9.3, 9.1], [4.4, 12.8]]
    cov = scenes.covariances([1, 2, 3, 2e5, 1e4, 1e4], [1, 2, 3, 1e5, 0.3, 0.9], [0, 0, 0, 1, 0, np.pi / 2 + 1e-3])
    assert_follows_reference((flux, mean, cov), (19, 21), compute)


def test_float16_rounds_only_the_unit_height_shape():
    unit = np.array([2 * np.pi * 4]), np.array([[7.3, 6.6]]), np.array([4 * np.eye(2)])
    single, half = (gaussians.render(*unit, (14, 14), compute=each) for each in COMPUTES)
    assert (half == half.astype("float16")).all() and (single != single.astype("float16")).any()
    # A float16 sum of these would stop growing at 2048.
    many = gaussians.render(*(each.repeat(5000, 0) for each in unit), (14, 14), compute="float16")
    assert_close(many, 5000 * half.astype("float64"), 1e-4)


def test_masked_pixels_may_hold_anything():
    scenes.assert_masks_hide_anything((290, 37))


@pytest.mark.parametrize("dtype", [">f4", ">f8", "float16", "bfloat16", ">i2", "uint16", ">i4", "uint8", "int64", "g"])
def test_data_and_ierr_in_any_format(dtype):
    parameters, rng = mixture((2, 2), (5, 13)), np.random.default_rng(0)
    low, high = {"i": (-100, 100), "u": (0, 2 ** (8 * np.dtype(dtype).itemsize))}.get(np.dtype(dtype).kind, (-9, 9))
    data, ierr = (rng.uniform(*limits, (2, 5, 13)).astype(dtype) for limits in [(low, high), (0, 4)])
    expected = reference.chi2(*parameters, data, ierr)
    for side in ("start", "end"):  # A stray read crashes the test.
        guarded = (beside_a_guard_page(each, side) for each in (data, ierr))
        assert_chi2_close(gaussians.chi2(*parameters, *guarded), expected)


@pytest.mark.parametrize("dtype", [">f8", ">i4"])
def test_the_background_leaves_wide_data_before_it_is_rounded(dtype):
    parameters = mixture((2,), (9, 9))
    data = (observed(reference.render(*parameters, (9, 9)))[0] + np.float64(2e9)).astype(dtype)
    found, expected = (each.chi2(*parameters, data, 1.0, background=2e9 + 0.3) for each in (gaussians, reference))
    assert_chi2_close(found, expected)


def test_any_layout_gives_the_same_bits():
    parameters = mixture((3, 2), (10, 19))
    arguments = *parameters, *observed(reference.render(*parameters, (10, 19)))
    expected = gaussians.chi2(*arguments)

    def unaligned(array):
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)

    for laid_out in (np.asfortranarray, unaligned, lambda array: np.flip(np.flip(array).repeat(2, -1)[..., ::2])):
        for found, own in zip(gaussians.chi2(*map(laid_out, arguments)), expected, strict=True):
            assert_same_bits(found, own)


@pytest.mark.parametrize("ierr_shape", [(), (11,), (7, 1), (7, 11), (3, 1, 1)])
def test_arguments_broadcast(ierr_shape):
    flux, mean, cov = mixture((2, 3, 4), (7, 11))
    data, ierr = observed(np.zeros((3, 7, 11)))[0], observed(np.zeros(ierr_shape))[1]
    background, origin = [1, 2, 3], np.array([[[0, 1]], [[2, 0]]])
    found = gaussians.chi2(flux, mean[0, 0], cov[0], data, ierr, background=background, origin=origin)
    one = flux[1, 2], mean[0, 0], cov[0, 2], data[2], np.broadcast_to(ierr, data.shape)[2].copy()
    assert_chi2_close(found._make(each[1, 2] for each in found), reference.chi2(*one, background=3, origin=(2, 0)))


@pytest.mark.parametrize(
    ("counts", "shape"), [((0, 2), (4, 5)), ((2, 0), (4, 5)), ((2, 2), (0, 5)), ((2, 2), (4, 0)), ((0,), (300, 300))]
)
def test_nothing_to_do(counts, shape):
    assert_follows_reference(mixture(counts, shape), shape)


@pytest.mark.parametrize("compute", COMPUTES)
@pytest.mark.parametrize(("counts", "shape"), [((3, 60), (150, 90)), ((2000, 1), (9, 9))])
def test_threads_and_batches_change_no_bit(threads, monkeypatch, counts, shape, compute):
    parameters = mixture(counts, shape)
    arguments = *parameters, *observed(np.zeros((counts[0], *shape)))

    def results(chosen=slice(None)):
        own = [each[chosen] for each in arguments]
        return gaussians.render(*own[:3], shape, compute=compute), *gaussians.chi2(*own, compute=compute)

    threads(1)
    expected = results()
    monkeypatch.setattr(launch, "MAX_WORKSPACE_BYTES", 1 << 18)
    launch._launches.cache_clear()
    for count, chosen in [(2, slice(None)), (5, slice(None)), (3, slice(1, 2))]:
        threads(count)
        with ThreadPoolExecutor(2) as callers:
            for each in callers.map(results, [chosen] * 2):
                for found, own in zip(each, expected, strict=True):
                    assert_same_bits(found, own[chosen])


@pytest.mark.parametrize(("counts", "shape"), [((540,), (256, 256)), ((20_000, 1), (9, 9))])
def test_a_patch_and_a_pile_of_stamps_each_have_tasks_for_every_thread(threads, monkeypatch, counts, shape):
    workloads, build_plan = [], launch.build_plan
    monkeypatch.setattr(launch, "build_plan", lambda *given: workloads.append(given[1]) or build_plan(*given))
    launch._launches.cache_clear()
    threads(8)
    gaussians.chi2(*mixture(counts, shape), np.zeros((*counts[:-1], *shape), "float32"), 1.0)
    assert min(min(each.useful_threads, each.units // each.units_per_task) for each in workloads[-2:]) >= 16


def test_time_goes_only_to_pixels_in_a_box_and_not_masked(threads):
    threads(1)
    flux, mean, wide = mixture((400,), (256, 256), (40, 60))
    data, padded = np.ones((256, 256), "float32"), np.zeros((256, 256), "float32")
    padded[:32, :32] = 1

    def seconds(cov, ierr):
        start = time.thread_time()
        gaussians.chi2(flux, mean, cov, data, ierr)
        return time.thread_time() - start

    dense, boxed, masked = (
        min(seconds(*case) for _ in range(4)) for case in [(wide, data), (wide / 1000, data), (wide, padded)]
    )
    assert max(boxed, masked) < dense / 5


@pytest.mark.parametrize(("name", "compute"), [("avx512", "float32"), ("neon", "float16")])
def test_other_targets_compile_with_no_call_to_a_runtime_helper(name, compute):
    code = assembly(launch.recipe(compute, TARGETS[name]))
    assert not any(helper in code for helper in ("__extend", "__trunc", "__gnu_", "fmaf", "numba_"))
    assert {"avx512": "zmm", "neon": "fcvtn"}[name] in code
