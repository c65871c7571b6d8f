"""Real gloo processes on loopback. Each runs this file, does every case, and saves what it got."""

import datetime
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import assert_judged_right, labels, logits, slow

import halfmax as hm
import halfmax.distributed as sharded
from halfmax.verify.arrays import as_numpy, as_tensor

ROOT = Path(__file__).parents[2]
ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "src")]),
}
SHAPE = (3, 7, 600)
SIZES = {2: {"even": None, "uneven": [500, 100]}, 3: {"even": None, "uneven": [399, 0, 201]}}
WEIGHT = np.abs(logits(600, "float32", seed=4))
CASES = {
    "plain": ("bfloat16", {"reduction": "none"}),
    "float32": ("float32", {"reduction": "none"}),
    "float64": ("float64", {"reduction": "none"}),
    "options": ("float32", {"weight": WEIGHT, "label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 30.0}),
    "soft": ("float32", {"reduction": "none"}),
}
UPSTREAMS = logits((2, 3, 7), "float32", seed=5)


def inputs(case):
    x, target = logits(SHAPE, CASES[case][0], 8, -100 if case == "float32" else 0), labels(SHAPE, 2)
    target[0] = x[0].astype("float64").argmax(-1)
    x[1, :2, :500], target[1, :2] = -np.inf, [550, 3 if case == "plain" else 599]  # Whole shards are masked.
    x[2, 0, 0], target[2, 0] = (np.nan, -100) if case != "soft" else (0, 0)
    return x, np.where(x > 0, np.float32(1 / 300), 0) if case == "soft" else target


def disagreements(rank, ranks):
    """What each call gives when the last rank's arguments differ from the others'."""
    is_odd, x, weight = rank == ranks - 1, torch.zeros(2, 4), torch.ones(4 * ranks)
    rows = torch.zeros((3, 2, 4) if is_odd else (2, 3, 4))
    calls = {
        "temperature": lambda: sharded.entropy(x, temperature=1.0 + is_odd),
        "weight": lambda: sharded.cross_entropy(x, [1, 2], weight=weight + is_odd),
        "order of weights": lambda: sharded.cross_entropy(x, [1, 2], weight=weight.cumsum(0).roll(int(is_odd))),
        "z_loss": lambda: sharded.cross_entropy(x, [1, 2], z_loss=0.1 + is_odd),
        "a z_loss or none": lambda: sharded.cross_entropy(x, [1, 2], z_loss=0.1 * is_odd),
        "reduction": lambda: sharded.cross_entropy(x, [1, 2], reduction="sum" if is_odd else "mean"),
        "row shape": lambda: sharded.entropy(rows),
        "number of rows": lambda: sharded.entropy(torch.zeros(2 + is_odd, 4)),
    }
    outcomes = {}
    for name, call in calls.items():
        try:
            outcomes[name] = repr(call())
        except ValueError as error:
            outcomes[name] = repr(error)
    return outcomes


def with_no_classes(module):
    x, ignored = torch.zeros(2, 0), [-100, -100]
    losses = [module.cross_entropy(x, target, reduction="none") for target in (ignored, x)]
    return torch.stack([*losses, module.entropy(x), module.log_prob(x, ignored)]).numpy()


def one_rank(rank, ranks, folder):
    timeout = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", timeout, ranks, rank)
    got = {}
    for split, sizes in SIZES[ranks].items():

        def own(array, sizes=sizes):
            return as_tensor(array).split(sizes or 600 // ranks, -1)[rank].clone()

        for case, (_, options) in CASES.items():
            x, target = inputs(case)
            x, target = own(x).requires_grad_(), own(target) if case == "soft" else target
            with mock.patch("torch.distributed.all_gather", wraps=torch.distributed.all_gather) as gather:
                loss = sharded.cross_entropy(x, target, shard_sizes=sizes, **options)
                loss.backward(torch.ones_like(loss))
            got[split, case] = as_numpy(loss, "loss"), as_numpy(x.grad, "gradient"), gather.call_count
        x, index = inputs("plain")
        x = own(x).requires_grad_()
        both = sharded.log_prob_and_entropy(x, index, shard_sizes=sizes, temperature=0.7)
        torch.autograd.backward(both, list(as_tensor(UPSTREAMS)))
        alone = sharded.log_prob(x, index, shard_sizes=sizes), sharded.entropy(x.transpose(0, 2), 0, shard_sizes=sizes)
        got[split, "scores"] = [as_numpy(each, "a result") for each in (*both, *alone, x.grad)]

    mistakes = {
        "stray everywhere": (4, [1, 4 * ranks]),
        "stray on one rank": (4, [1, -3 if rank else 0]),
        "different targets": (4, [1, rank]),
        "undeclared sizes": (4 + rank, [1, 0]),
    }
    for name, (width, target) in mistakes.items():
        with pytest.raises((IndexError, ValueError)) as raised:
            sharded.cross_entropy(torch.zeros(2, width), target)
        got[name] = repr(raised.value)
    got["disagreements"] = disagreements(rank, ranks)
    got["no classes"] = with_no_classes(sharded)
    x = torch.zeros(2, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(sharded.cross_entropy(x, [1, 2]), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum() + x.sum(), x)
    far_apart = torch.full((2, 4), -1.7e308 if rank else 1.7e308, dtype=torch.float64)
    assert sharded.log_prob(far_apart, [4, 5], temperature=100.0).tolist() == pytest.approx([-3.4e306] * 2)
    assert sharded.cross_entropy(far_apart, (far_apart > 0).double() / 4).item() == pytest.approx(np.log(4))
    Path(folder, str(rank)).write_bytes(pickle.dumps(got))
    torch.distributed.destroy_process_group()


def gather_results(ranks, folder):
    commands = [[sys.executable, __file__, str(rank), str(ranks), folder] for rank in range(ranks)]
    processes = [subprocess.Popen(each, env=os.environ | ON_LOOPBACK) for each in commands]
    assert [each.wait(400) for each in processes] == [0] * ranks
    return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


@pytest.mark.parametrize("ranks", [slow(2), 3])
def test_ranks_agree_with_each_other_and_with_one_process(ranks, tmp_path):
    results = gather_results(ranks, tmp_path)
    for name, outcome in results[0]["disagreements"].items():
        assert outcome.startswith("ValueError") and "different" in outcome, name
        assert all(each["disagreements"][name] == outcome for each in results)
    for each in results:
        np.testing.assert_array_equal(each["no classes"], with_no_classes(hm))

    for split in SIZES[ranks]:
        for case, (_, options) in CASES.items():
            losses, gradients, collectives = zip(*(each[split, case] for each in results), strict=True)
            assert len({each.tobytes() for each in losses}) == 1
            assert set(collectives) == {2}  # One of a fixed size compares the arguments, and one has the rows.
            assert_judged_right(losses[0], "cross_entropy", *inputs(case), **options)
            assert_judged_right(np.concatenate(gradients, -1), "cross_entropy_grad", *inputs(case), **options)

        x, index = inputs("plain")
        *scores, gradients = zip(*(each[split, "scores"] for each in results), strict=True)
        assert all(len({each.tobytes() for each in copies}) == 1 for copies in scores)
        assert_judged_right(scores[0][0], "log_prob", x, index, temperature=0.7)
        assert_judged_right(scores[1][0], "entropy", x, index, temperature=0.7)
        assert_judged_right(scores[2][0], "log_prob", x, index)
        assert_judged_right(scores[3][0].T, "entropy", x)
        gradient = np.concatenate(gradients, -1)
        assert_judged_right(gradient, "log_prob_and_entropy_backward", x, index, *UPSTREAMS, temperature=0.7)

    for name, message in {
        "stray everywhere": f"IndexError('the target or index at (1,) is {4 * ranks}",
        "stray on one rank": "IndexError('the target or index at (1,) is -3",
        "different targets": "different targets",
        "undeclared sizes": f"hold {[4, 5, 6][:ranks]} classes",
    }.items():
        assert all(message in each[name] for each in results)


@pytest.mark.slow
def test_the_example_learns_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    command = [
        *launcher,
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
        ROOT / "examples/sharded_loss.py",
    ]
    done = subprocess.run(command, env=os.environ | ON_LOOPBACK, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")]
    assert losses[0] == pytest.approx(np.log(5003), abs=1e-4)
    assert losses[-1] < losses[0] / 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    one_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
