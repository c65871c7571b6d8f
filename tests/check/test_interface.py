"""Options, the verdict and the command."""

import json
import sys
from functools import partial

import numpy as np
import pytest
from check import zoo
from support import call_command

import halfmax as hm

NARROW = zoo.build("softmax", total=zoo.summed("serial", zoo.F16))


def test_the_example_reproduces_the_fault():
    verdict = hm.check(NARROW, max_width=64)
    example = verdict.findings[0].example
    assert not verdict
    assert verdict.accumulator.bits == 11
    assert example.shape == (1, 2)
    assert NARROW(*example.inputs.values())[example.index] == example.got != example.expected


def test_a_seed_fixes_the_verdict():
    first, again, other = (hm.check(NARROW, max_width=16, seed=seed).errors for seed in (1, 1, 2))
    assert first == again != other


def test_only_claimed_inputs_are_tried():
    kernel = zoo.refusing(
        zoo.build("softmax"),
        lambda x: x.shape[1] % 24 or not 50 <= x.shape[1] <= 500 or not x.flags.c_contiguous,
    )
    assert hm.check(kernel, min_width=50, max_width=500, multiple_of=24, layouts="packed").ok


def test_policy_is_a_note():
    def kernel(x):
        return np.where((x == -np.inf).all(-1, keepdims=True), 0, zoo.build("softmax")(x))

    verdict = hm.check(kernel, max_width=64)
    assert verdict.ok
    assert verdict.notes == ("a fully masked row gives 0, not nan",)


@pytest.mark.parametrize(
    "options",
    [
        {"op": "relu"},
        {"dtype": "int8"},
        {"array": "cupy"},
        {"device": "cuda"},
        {"device": "nowhere", "array": "torch"},
        {"device": "nowhere", "array": "jax"},
        {"seed": -1},
        {"widths": [0]},
        {"widths": []},
        {"max_width": 1.5},
        {"layouts": ["reversed"], "array": "torch"},
    ],
)
def test_bad_input_names_the_argument(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        hm.check(NARROW, **options)


@pytest.fixture
def command(monkeypatch, tmp_path):
    (tmp_path / "my_kernels.py").write_text(
        "import halfmax as hm\n"
        "print('loaded')\n"
        "def good(x): return hm.reference.softmax(x, compute='float32', dtype=x.dtype)\n"
        "def bad(x): raise RuntimeError('[bold]no[/bold]')\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return partial(call_command, "check", "--max-width", "16")


def test_command_passes_with_json_and_a_plot(command, tmp_path):
    assert json.loads(command("my_kernels:good", "--json", "--plot", "errors.png").stdout)["ok"]
    assert (tmp_path / "errors.png").stat().st_size


def test_command_fails_and_keeps_the_kernels_words(command):
    assert "[bold]no[/bold]" in command("my_kernels.py:bad", "--plot", "errors.png", status=1).stdout
    assert json.loads(command("my_kernels.py:bad", "--json", status=1).stdout)["findings"][0]["cause"] == "raises"


@pytest.mark.parametrize(
    "words",
    [
        "good",
        "absent.py:good",
        "my_kernels.py:absent",
        "my_kernels:good --widths a",
        "my_kernels:good --op x",
    ],
)
def test_command_refuses_bad_input(command, words):
    done = command(*words.split(), status=2)
    assert not done.stdout and done.stderr.splitlines()[-1].startswith("halfmax: ")
