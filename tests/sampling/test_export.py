"""A router and a sampler keep their meaning in ONNX, ties included."""

import numpy as np
import torch

import halfmax as hm


class Chooser(torch.nn.Module):
    def forward(self, x, uniform):
        return *hm.topk_softmax(x, 3, renormalize=True), hm.sample(x, top_k=4, top_p=0.9, uniform=uniform)


def test_onnx_runtime_agrees(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    rng = np.random.default_rng(0)
    inputs = torch.tensor(rng.integers(0, 4, (40, 9)), dtype=torch.float32), torch.tensor(rng.random(40))
    exported = torch.onnx.export(Chooser().eval(), inputs, dynamo=True, verbose=False)
    for got, expected in zip(exported(*inputs), Chooser()(*inputs), strict=True):
        torch.testing.assert_close(got, expected)
