"""`halfmax compare` and `halfmax headroom`, through the real entry point."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import call_command

EXACT = np.linspace(0.1, 3, 12).reshape(3, 4)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("exact.npy", EXACT)
    np.save("rounded.npy", EXACT.astype(bfloat16))
    Path("rounded.bin").write_bytes(EXACT.astype(bfloat16).tobytes())
    Path("exact.bin").write_bytes(EXACT.tobytes())
    np.savez("good.npz", x=EXACT, **{"[bold]y": EXACT})
    np.savez("bad.npz", **{"[bold]y": np.where(EXACT > 2.9, np.nan, EXACT)}, x=EXACT)
    np.savez("other.npz", x=EXACT.T, z=EXACT)


def run(command, status=0):
    return call_command(*shlex.split(command), status=status)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("rounded.npy exact.npy", 0),
        ("rounded.npy exact.npy --ulps 0.1", 1),
        ("rounded.npy exact.npy --rtol 1e-5", 1),
        ("rounded.npy exact.npy --atol 1e-5", 1),
        ("rounded.bin exact.npy --dtype bfloat16 --shape 3x4", 0),
        ("rounded.bin exact.npy --dtype float16 --shape '(3, 4)'", 1),
        ("rounded.bin exact.bin --dtype bfloat16 --expected-dtype float64", 0),
        ("bad.npz good.npz --key x", 0),
        ("rounded.npy good.npz --key x", 0),
    ],
)
def test_verdict(arguments, status):
    assert ("MISMATCH:" if status else "OK:") in run(f"compare {arguments}", status).stdout


def test_arrays_are_paired_by_name():
    out = run("compare bad.npz good.npz", 1).stdout
    assert "[bold]y: MISMATCH" in out and "x: OK" in out and "1 of 2 arrays match" in out


def test_compare_json():
    document = json.loads(run("compare bad.npz good.npz --json", 1).stdout, parse_constant=pytest.fail)
    first = document["arrays"][0]
    assert (document["ok"], first["name"], first["max_ulp"]) == (False, "[bold]y", "inf")
    assert first["worst"][0]["index"] == [2, 3]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare gone.npy exact.npy", "gone.npy: no such file"),
        ("compare rounded.bin exact.npy", "--dtype"),
        ("compare rounded.bin exact.npy --dtype bfloat16", "--shape"),
        ("compare rounded.bin exact.npy --dtype bfloat16 --shape 3,-4", "--shape is '3,-4'"),
        ("compare good.npz other.npz", "only other.npz has 'z'"),
        ("compare good.npz other.npz --key x", "array 'x': good.npz has shape (3, 4)"),
        ("compare good.npz exact.npy", "holds 2 arrays"),
        ("compare exact.npy exact.npy --rtol -1", "rtol is -1"),
        ("headroom rounded.bin", "--file-dtype"),
        ("headroom exact.npy --dtype int8", "dtype is 'int8'"),
        ("headroom exact.npy --plot exact.npy", "cannot plot"),
    ],
)
def test_bad_input_gets_one_line(command, message):
    done = run(command, 2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1) and message in done.stderr


def test_headroom():
    np.save("$\\broken$.npy", [1e-9, 1.0, 500.0])
    out = run("headroom '$\\broken$.npy' --dtype float8_e4m3fn --json --plot plot.png").stdout
    report = json.loads(out)["arrays"][0]
    assert (report["ok"], report["overflow"], report["vanish"], report["scale"]) == (False, 1, 1, 0.5)
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert "FITS float16" in run("headroom rounded.bin --file-dtype bfloat16").stdout
    assert "[bold]y: FITS" in run("headroom good.npz").stdout
