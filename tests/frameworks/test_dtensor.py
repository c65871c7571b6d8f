"""Two gloo processes on loopback. Each runs this file, and holds DTensors' results to those of whole tensors."""

import datetime
import os
import subprocess
import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import halfmax as hm

WEIGHT = torch.linspace(0.5, 2, 301, dtype=torch.float64)
TARGET = torch.tensor([[0, 300, 151], [150, 7, -100], [-100, -100, -100]])  # Sharded by batch, one rank counts no row.
CALLS = {
    "softmax": lambda x: hm.softmax(x, where=WEIGHT > 1),
    "logsumexp": lambda x: hm.logsumexp(x, -1),
    "mean loss": lambda x: hm.cross_entropy(x, TARGET),
    "options": lambda x: hm.cross_entropy(x, TARGET, weight=WEIGHT, label_smoothing=0.1, z_loss=0.01, reduction="sum"),
    "log_prob": lambda x: hm.log_prob(x, TARGET, temperature=0.7),
    "entropy": hm.entropy,
}


def results(call, x):
    x = x.detach().requires_grad_()
    y = call(x)
    (y * y).sum().backward()
    return y, x.grad


def one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=200), 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    x = torch.randn(3, 3, 301, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    compiled = torch.compile(CALLS["mean loss"], backend="aot_eager", fullgraph=True)
    for name, call in CALLS.items():
        expected = results(call, x)
        for placement in [Shard(0), Shard(2)] + [Replicate()] * (name == "options"):
            sharded = distribute_tensor(x, mesh, [placement])
            y, gradient = results(call, sharded)
            assert isinstance(y, DTensor)
            torch.testing.assert_close((y.full_tensor(), gradient.full_tensor()), expected, rtol=1e-12, atol=1e-15)
            if placement != Shard(2) or name not in ("softmax", "logsumexp"):
                assert gradient.placements == (placement,), f"{name} gathered its logits"
            with torch.inference_mode():
                assert torch.equal(call(distribute_tensor(x, mesh, [placement])).full_tensor(), y.full_tensor())
            if name == "mean loss":
                got = [each.full_tensor() for each in results(compiled, sharded)]
                torch.testing.assert_close(got, list(expected), rtol=1e-12, atol=1e-15)
    torch.distributed.destroy_process_group()


def test_logits_sharded_by_batch_or_by_class(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [subprocess.Popen([sys.executable, __file__, rank, tmp_path], env=environment) for rank in "01"]
    assert [each.wait(400) for each in processes] == [0, 0]


if __name__ == "__main__":
    torch.set_num_threads(1)
    one_rank(int(sys.argv[1]), sys.argv[2])
