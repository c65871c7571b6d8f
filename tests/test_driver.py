import re

import numpy as np
import pytest
from support import call_command

import halfmax as hm
from halfmax.cli.driver import commands, launches, stream
from halfmax.core.formats import FLOAT16, FLOAT32, FLOAT64

MIOPEN_CASE = "softmaxfp16 -n 128 -c 1 -H 1 -W 1500 -F 2 -a 2 -m 0 -A 1.000000 -B 0.000000"
SMALL = "-n 3 -c 21 -H 5 -W 7"


def verdicts(words, accumulate=None):
    return [outcome.verdict for outcome in launches.run(commands.parse(words.split()), accumulate)]


def test_the_miopen_case_verifies_and_its_old_kernel_fails():
    lines = call_command("driver", *MIOPEN_CASE.split(), "-t", 1, "--wall", 1).stdout.splitlines()
    assert [re.sub(r"\d+\.\d{6} ms", "T", line) for line in lines] == [
        "PRNG seed: 12345678",
        "Wall-clock Time Backward Softmax Elapsed: T",
        "CPU Kernel Time Backward Softmax Elapsed: T",
        "Backward Softmax Verifies on CPU (err=0.000042)",
    ]
    old = call_command("driver", *MIOPEN_CASE.split(), "--accumulate", "float16", status=1)
    assert "Backward Softmax FAILED: 0.0001" in old.stdout


def test_the_emulated_kernel_passes_with_a_wide_sum():
    assert verdicts(MIOPEN_CASE, FLOAT32)[0].outside_bound == 0


@pytest.mark.parametrize(
    "words",
    [
        f"softmax {SMALL}",
        f"softmaxbfp16 {SMALL} -a 2 -L NHWC",
        f"softmaxfp16 {SMALL} -a 0 -m 0",
        f"softmaxfp16 {SMALL} -m 0 -A -2.5e0 -B 0.5 -t 1 -i 3",
        "softmax -n 2 -c 21 -H 100 -W 100",
    ],
)
def test_both_directions_verify(words):
    assert [verdict.outside_bound for verdict in verdicts(words)] == [0, 0]


def test_a_kernel_that_ignores_beta_fails(monkeypatch):
    right = hm.softmax
    monkeypatch.setattr(hm, "softmax", lambda x, axis, out, alpha, beta: right(x, axis, out=out))
    assert verdicts(f"softmax {SMALL} -F 1")[0].outside_bound == 0
    assert verdicts(f"softmax {SMALL} -F 1 -B 0.5")[0].outside_bound == 3 * 21 * 5 * 7


def test_one_wrong_element_in_the_last_piece_fails(monkeypatch):
    right = hm.softmax
    monkeypatch.setattr(hm, "softmax", lambda x, axis, out, **_: right(x, axis, out=out).put(-1, 0))
    assert verdicts("softmax -n 2 -c 21 -H 100 -W 100 -F 1")[0].outside_bound == 1


@pytest.mark.parametrize(("flags", "shape"), [("", (3, 21, 35)), ("-L NHWC", (105, 21, 1)), ("-m 0", (3, 735, 1))])
def test_modes_and_layouts(flags, shape):
    assert commands.parse(f"softmax {SMALL} {flags}".split()).shape == shape


def test_the_stream_is_miopens():
    state, expected = 12345678, []
    for _ in range(70_005):
        state = (1103515245 * state + 12345) % 2**31
        expected.append(state / 2**31)
    numbers = stream.Stream()
    np.testing.assert_array_equal(numbers.draw((70_000,), FLOAT64, 0, 1), expected[:70_000])
    np.testing.assert_array_equal(numbers.draw((5,), FLOAT16, -1, 1), np.float16(2 * np.array(expected[-5:]) - 1))


def test_a_log_is_replayed_once_for_each_distinct_call(tmp_path):
    lines = [
        f"\ufeffMIOpen(HIP): Command [LogCmdSoftmax] ./bin/MIOpenDriver {MIOPEN_CASE}",
        "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 1",
        f"4711 12:00:01 MIOpen(OpenCL): Command [LogCmdSoftmax] MIOpenDriver.exe softmax {SMALL} -F 1 ",
        f"MIOpen(HIP): Command [LogCmdSoftmax] ./bin/MIOpenDriver {MIOPEN_CASE.replace('1.000000', '1')}",
    ]
    (tmp_path / "log").write_bytes("\r\n".join(lines).encode() + b"\r\ncaf\xe9\r\n")
    printed = call_command("driver", "--log", tmp_path / "log", "-t", 1).stdout
    assert printed.count("Verifies") == printed.count("Kernel Time") == 2
    assert printed.endswith("Distinct calls: 2; failed: 0\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\nMIOpenDriver softmax -n 4 -c", "line 2: -c is missing"), ("MIOpenDriver softmax".encode("utf-16"), "UTF-8")],
)
def test_a_log_that_cannot_be_replayed(tmp_path, content, message):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        commands.read_log(tmp_path / "log")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("conv", "first word is 'conv'"),
        ("softmax -n many", "-n is 'many'"),
        ("softmax -W 0", "-W is '0'"),
        ("softmax -A nan", "-A is 'nan'"),
        ("softmax -a 3", "-a is '3'"),
        ("softmax -x 1", "'-x' is not a flag"),
        ("softmax -n 99999999 -c 99999999", "MiB of memory"),
        ("softmax --device tpu", "--device is 'tpu'"),
        ("softmax --device cuda:99", "--device is 'cuda:99', but PyTorch"),
        ("softmax --accumulate int8", "--accumulate is 'int8'"),
    ],
)
def test_bad_words_get_one_line(words, message):
    done = call_command("driver", *words.split(), status=2)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1 and not done.stdout
