import math

import numpy as np
import pytest
import torch

import halfmax as hm
from halfmax.core.formats import format_of
from halfmax.plotting import new_figure
from halfmax.verify.plots import draw_headroom


def test_each_boundary_of_float16():
    report = hm.headroom([0, 2**-25, -1.01 * 2**-25, 2**-15, 2**-14 - 2**-26, 65519, -65520, math.inf, math.nan])
    assert (report.vanish, report.subnormal, report.overflow) == (1, 2, 1)
    assert (report.size, report.zeros, report.nonfinite, report.ok) == (9, 1, 2, False)
    assert (report.smallest, report.largest) == (2**-25, 65520)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"])
def test_figures_match_a_cast(name):
    rng, format = np.random.default_rng(0), format_of(name)
    values = rng.normal(size=70_000) * 2.0 ** rng.integers(-170, 140, 70_000)
    cast = format.round(values).astype(float)
    kept = np.isfinite(cast) & (cast != 0)
    error = np.abs(cast[kept] / values[kept] - 1)
    report = hm.headroom(values, name)
    assert (report.overflow, report.vanish) == (np.sum(~np.isfinite(cast)), np.sum(cast == 0))
    assert report.subnormal == np.sum(np.abs(cast[kept]) < 2.0**format.min_exponent)
    assert (report.max_rel, report.rms_rel) == pytest.approx((error.max(), np.sqrt(np.mean(error**2))))
    assert report.term == pytest.approx(np.abs(values).mean())
    # Too wide to fit, so the best scale is the largest that lets nothing overflow.
    assert report.scaled.overflow == 0 < hm.headroom(values * report.scale * 2, name).overflow
    assert report.scaled.vanish == hm.headroom(values * report.scale, name).vanish


@pytest.mark.parametrize("unit", [1e-300, 1e-9, 1e-5, 1e4, 1e290])
@pytest.mark.parametrize("span", [100, 2**28])
def test_the_scale_brings_values_into_the_normal_range(unit, span):
    values = np.geomspace(1, span, 50) * unit * 0.9
    scaled = values * hm.headroom(values).scale
    assert scaled.min() >= 2**-14 and scaled.max() <= 65504


def test_values_that_fit_need_no_scale():
    report = hm.headroom(torch.tensor([1e-3, 5.0], dtype=torch.bfloat16), torch.float16)
    assert report.ok and report.scale == 1


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_accumulator_limits_match_a_real_sum(name):
    format = format_of(name)
    for term in [1, 3, 1.5, 100, *2 ** np.random.default_rng(0).uniform(-27, 17, 30)]:
        with np.errstate(all="ignore"):
            sums = np.add.accumulate(np.full(5000, format.round(term)), dtype=name).astype(float)
        report = hm.headroom([term], name)
        if np.isfinite(sums[-1]):
            assert report.stalls_after == np.count_nonzero(np.diff(sums, prepend=0))
        else:
            assert (report.stalls_after, report.overflows_after) == (None, np.isfinite(sums).sum())


def test_known_accumulator_limits():
    stalls = [hm.headroom([1], name).stalls_after for name in ("float16", "bfloat16", "float32", "float64")]
    assert stalls == [2**11, 2**8, 2**24, 2**53]
    assert "stalls after 2,048 terms of 1; their sum overflows after 65,504" in str(hm.headroom([1, -1, 0]))
    assert hm.headroom([1e308] * 3, "float64").overflows_after == 1


@pytest.mark.parametrize("values", [[], [0, 0], [math.nan], 0.0])
def test_nothing_to_measure(values):
    report = hm.headroom(values)
    assert (report.ok, report.scale, report.overflows_after) == (True, 1, None)
    assert str(report).startswith("FITS float16")


@pytest.mark.parametrize("dtype", ["int8", "fp17", None, "float8_e8m0fnu"])
def test_bad_format(dtype):
    with pytest.raises(TypeError, match=f"dtype is {dtype!r}; accepted"):
        hm.headroom([1.0], dtype)


def test_plot_has_a_bar_for_each_binade(tmp_path):
    figure = new_figure(tmp_path / "plot.png")
    draw_headroom(figure, [hm.headroom([1, 1.5, 2**20]), hm.headroom([-1.9, 0])], format_of("float16"), "x")
    assert {bar.get_x(): bar.get_height() for bar in figure.axes[0].containers[0]} == {0: 3, 20: 1}
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["vanish: 0", "subnormal: 0", "normal: 3", "overflow: 1"]
