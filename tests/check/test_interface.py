"""Options, the verdict and the command."""

import json
import subprocess
import sys

import numpy as np
import pytest
from check import zoo

import halfmax as hm
from halfmax.cli import main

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


def test_importing_stays_light():
    code = "import sys, halfmax; assert not {'torch', 'jax', 'matplotlib', 'rich', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    (tmp_path / "my_kernels.py").write_text(
        "import halfmax as hm\n"
        "print('loaded')\n"
        "def good(x): return hm.reference.softmax(x, compute='float32', dtype=x.dtype)\n"
        "def bad(x): raise RuntimeError('[bold]no[/bold]')\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["halfmax", "check", "--max-width", "16", *words])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


def test_command_passes_with_json_and_a_plot(command, tmp_path):
    status, out, _ = command("my_kernels:good", "--json", "--plot", "errors.png")
    assert (status, json.loads(out)["ok"]) == (0, True)
    assert (tmp_path / "errors.png").stat().st_size


def test_command_fails_and_keeps_the_kernels_words(command):
    status, out, _ = command("my_kernels.py:bad", "--plot", "errors.png")
    assert status == 1
    assert "[bold]no[/bold]" in out
    assert json.loads(command("my_kernels.py:bad", "--json")[1])["findings"][0]["cause"] == "raises"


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
    status, out, err = command(*words.split())
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("halfmax: ")
