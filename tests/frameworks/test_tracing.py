"""A model that uses halfmax traces with torch.jit and torch.fx, and exports to ONNX."""

import io
import pickle

import numpy as np
import onnxruntime
import pytest
import torch

import halfmax as hm
import halfmax.nn


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.linspace(0.5, 2, 7))
        self.softmax, self.loss = hm.nn.Softmax(), hm.nn.CrossEntropyLoss(torch.linspace(1, 2, 7), label_smoothing=0.1)

    def forward(self, x, target):
        x = x * self.scale
        return (
            self.softmax(x),
            hm.log_softmax(x=x, temperature=0.5, bias=self.scale),
            hm.softmax(x, (0, 1), where=x > -1),
            hm.logsumexp(x, -1),
            hm.log_prob_and_entropy(x, target)[1],
            self.loss(x, target),
        )


def arguments(rows):
    generator = torch.Generator().manual_seed(rows)
    return torch.randn(rows, 7, generator=generator), torch.randint(7, (rows,), generator=generator)


def assert_same_results_and_gradient(traced, model):
    got, expected = (each(*arguments(9)) for each in (traced, model))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    gradients = [torch.autograd.grad(each[-1], owner.scale) for each, owner in ((got, traced), (expected, model))]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
def test_a_jit_trace_is_saved_and_serves_other_sizes():
    model, file = Model(), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, arguments(5)), file)
    file.seek(0)
    assert_same_results_and_gradient(torch.jit.load(file), model)


def test_fx_records_each_call_as_one_node():
    model = Model()
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes].count(hm.softmax) == 2
    assert_same_results_and_gradient(pickle.loads(pickle.dumps(traced)), model)


def test_every_public_op_is_traceable():
    for name in hm.__all__:
        function = getattr(hm, name)
        if getattr(function, "__module__", "").startswith("halfmax.ops"):
            graph = torch.fx.Graph()
            proxy = torch.fx.Proxy(graph.placeholder("x"), torch.fx.proxy.GraphAppendingTracer(graph))
            required = function.__wrapped__.__code__.co_argcount - len(function.__wrapped__.__defaults__ or ())
            assert function(*[proxy] * required).node.target is function


@pytest.mark.parametrize("is_exported_first", [False, True])
def test_onnx_gets_standard_operators(is_exported_first):
    model, rows = Model().eval(), torch.export.Dim("rows")
    shapes = ({0: rows}, {0: rows})
    source = torch.export.export(model, arguments(5), dynamic_shapes=shapes) if is_exported_first else model
    proto = torch.onnx.export(source, arguments(5), dynamic_shapes=shapes, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    assert {"Softmax", "LogSoftmax"} <= {node.op_type for node in proto.graph.node}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    x, target = arguments(9)
    for got, expected in zip(
        session.run(None, {"x": x.numpy(), "target": target.numpy()}), model(x, target), strict=True
    ):
        np.testing.assert_allclose(got, expected.detach(), rtol=2e-6, atol=1e-6)
