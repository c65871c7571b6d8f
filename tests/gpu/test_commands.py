"""The commands with --device cuda."""

import json

import pytest
from gpu.interpreter import HAS_GPU
from typer.testing import CliRunner

from halfmax.cli import app


def printed(words):
    result = CliRunner().invoke(app, words.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_driver_verifies_both_directions_with_a_blend(loops_run):
    output = printed("driver --device cuda softmaxfp16 -n 2 -c 40 -H 3 -W 4 -a 2 -A 0.5 -B 2 -t 1 -i 2")
    assert output.count("GPU Kernel Time") == output.count("Verifies on CPU") == 2
    assert set(loops_run) == {"whole columns"}


def test_bench_judges_and_times_the_gpus_kernels(loops_run):
    ops = ["log_softmax_backward", "softmax+backward", "cross_entropy+backward"]
    words = f"bench --device cuda --op {','.join(ops)} --dtype float16 --shape 4x40 --peer torch --json"
    results = json.loads(printed(words))
    assert ("interpreter" in results["environment"]["card"]) != HAS_GPU
    assert [cell["op"] for cell in results["cells"]] == ops
    for cell in results["cells"]:
        assert cell["within_bound"] and cell["ratio"] > 0 and cell["copy_seconds"] > 0
    assert set(loops_run) == {"whole rows"}


def test_check_takes_tensors_when_given_a_gpu(loops_run):
    verdict = json.loads(printed("check halfmax:softmax --device cuda --widths 40 --layouts sliced --json"))
    assert (verdict["ok"], verdict["array"]) == (True, "torch")
    assert set(loops_run) == {"whole rows"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench --device cuda --interface jax", "--interface is 'jax'; accepted: torch"),
        ("bench --device cuda --after-matmul", "--after-matmul is about the CPU"),
        ("driver --device cuda --accumulate float16 softmax", "--accumulate is emulated on the CPU"),
    ],
)
def test_options_that_need_the_cpu_are_refused(words, message, loops_run):
    with pytest.raises(ValueError, match=message):
        printed(words)
