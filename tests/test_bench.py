import json

import numpy as np
import pytest
from support import call_command, logits, run_command

from halfmax.cli.bench import cells, ops, peers, timing, workloads
from halfmax.core.formats import FLOAT16, FLOAT32


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch, threads):
    """No test here looks at a time. `threads` restores PyTorch's count, which the benchmark sets."""
    monkeypatch.setattr(timing, "SECONDS_PER_TURN", 1e-4)
    monkeypatch.setattr(timing, "_wait_for_quiet", lambda: None)


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp", "softmax_backward", "log_softmax_backward"])
def test_every_peer_computes_the_same_thing(op):
    workload = workloads.Workload("small", (3, 4, 10, 50), (1, 2))
    cell = cells.measure(op, FLOAT32, workload, workload.make_logits(0), cells.Setting(peers=list(peers.PEERS)))
    assert cell.within_bound and cell.ulps <= 6
    assert {"torch", "scipy"} <= cell.peers.keys()
    assert all(score.ulps < 1e5 for score in cell.peers.values())
    ours = cell.seconds_with_out if cell.best_peer == "onnxruntime" else cell.seconds
    assert cell.ratio == cell.peers[cell.best_peer].seconds / ours


@pytest.mark.parametrize("interface", ["torch", "jax"])
@pytest.mark.parametrize("op", ["softmax", *(name for name, op in ops.OPS.items() if op.with_gradient or op.is_loss)])
def test_a_framework_races_its_own_functions(interface, op):
    workload = workloads.Workload("small", (19, 301), (1,))
    cell = cells.measure(op, FLOAT32, workload, workload.make_logits(0), cells.Setting(interface, [interface], True))
    assert cell.within_bound and cell.ulps <= 6
    assert cell.peers.keys() <= {interface} and all(score.ulps < 1e3 for score in cell.peers.values())


def test_the_judge_sees_a_wrong_result():
    x = logits((300, 2048), "float16")
    judge = cells.Judge(peers.Task(ops.OPS["softmax"], [x], 1, 1), FLOAT16)
    assert not judge.is_within_bound(np.zeros_like(x))
    assert judge.ulps(np.zeros_like(x)) > 1000


def test_causal_rows_each_see_more():
    x = workloads.Workload("small", (4, 4), (1,), "causal").make_logits(0)
    assert (np.isfinite(x) == np.tri(4)).all()


def test_fresh_shapes_follow_the_seed():
    assert workloads.fresh_workloads(9, 1) == workloads.fresh_workloads(9, 1) != workloads.fresh_workloads(9, 2)


def test_own_logits_as_json_and_a_plot(tmp_path):
    np.save(tmp_path / "logits.npy", np.asfortranarray(logits((2, 9, 301), "float32", 3, -100)))
    options = [
        "--op",
        "softmax,logsumexp",
        "--dtype",
        "bfloat16,float32",
        "--peer",
        "scipy",
        "--json",
        "--plot",
        tmp_path / "plot.png",
    ]
    done = call_command("bench", "--input", tmp_path / "logits.npy", *options)
    report = json.loads(done.stdout)
    assert [(cell["format"], cell["shape"]) for cell in report["cells"]] == [
        (each, [2, 9, 301]) for each in ("bfloat16", "float32")
    ] * 2
    assert [each["cells"] for each in report["summary"]] == [1, 2]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_table():
    done = call_command("bench", "--shape", "19x301", "--op", "softmax", "--dtype", "float16", "--peer", "scipy")
    assert done.stdout.splitlines()[3].split()[:2] == ["19x301", "float16"]
    assert "16-bit: " in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "relu"], "--op is 'relu'"),
        (["--shape", "3x0"], "--shape is '3x0'"),
        (["--shape", "3x4", "--axis", "2"], "axis 2"),
        (["--shape", "9999999x9999999"], "memory"),
        (["--input", "missing.npy"], "missing.npy"),
        (["--plot", "plot.txt"], "cannot plot"),
    ],
)
def test_bad_options_get_one_line(arguments, message):
    done = call_command("bench", *arguments, status=2)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1


def test_info():
    facts = json.loads(run_command("info", "--json", HALFMAX_TARGET="baseline", OMP_NUM_THREADS="1").stdout)
    assert (facts["target"], facts["threads"], facts["numpy"]) == ("baseline", 1, np.__version__)
    assert facts["cache"].endswith("kernels")
