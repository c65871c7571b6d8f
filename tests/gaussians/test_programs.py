"""The example and the benchmark."""

import json
import runpy
import sys

import numpy as np
import pytest
from gaussians.scenes import assert_close
from typer.testing import CliRunner

from halfmax import gaussians
from halfmax.cli import app
from halfmax.cli.bench import gaussians_command as bench

SMALL = bench.Scene("small", 2, 12, 2, 3, (1, 4))


def test_the_example_recovers_its_galaxies(pytestconfig, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "fit.png")])
    example = runpy.run_path(str(pytestconfig.rootpath / "examples" / "blended_galaxies.py"), run_name="__main__")
    rows = [line.split()[-4:] for line in capsys.readouterr().out.splitlines()[4:16]]
    truth, single, half, shift = np.array(rows, float).T
    errors = np.tile(example["TYPICAL_ERRORS"], 2)
    assert (abs(single - truth) < 3 * errors).all() and (abs(half - single) < 0.3 * errors).all()
    assert 0 < abs(shift).max() < 0.05
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")

    build, direction = example["build"], np.random.default_rng(0).normal(size=(2, 6))
    (ahead, _), (behind, _), (_, jacobian) = (build(example["TRUTH"] + size * direction) for size in (1e-5, -1e-5, 0))
    for a, b, slope in zip(ahead, behind, jacobian, strict=True):
        assert_close(np.tensordot(direction.ravel(), slope, 1), (a - b) / 2e-5, 1e-6)


def test_the_benchmark_races_a_peer_that_computes_the_same_thing(monkeypatch):
    monkeypatch.setattr(bench, "QUICK_SCENES", [SMALL])
    done = CliRunner().invoke(app, ["bench", "--gaussians", "--quick", "--json"])
    single, half = json.loads(done.stdout)["races"]
    assert done.exit_code == 0 and single["ratios"].keys() == {"jax"} and half["ratios"].keys() == {"float32"}
    race = next(bench.races(SMALL, 0, None))
    for ours, theirs in zip(race.ours(), race.peers["jax"](), strict=True):
        assert_close(theirs, ours, 1e-4)


def test_the_benchmark_fails_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(bench, "SCENES", [SMALL])
    monkeypatch.setattr(bench, "installed_peers", list)
    monkeypatch.setattr(gaussians, "chi2", lambda *arrays, compute: gaussians.reference.chi2(*arrays, pixel="point"))
    done = CliRunner().invoke(app, ["bench", "--gaussians"])
    assert done.exit_code == 1 and "OUT OF BOUND" in done.stdout and "JAX is not installed" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"), [(["--device", "cuda:99"], "--device is"), (["--op", "x"], "takes only")]
)
def test_the_benchmark_refuses_what_it_cannot_do(words, message):
    with pytest.raises(ValueError, match=message):
        CliRunner().invoke(app, ["bench", "--gaussians", *words], catch_exceptions=False)
