"""`halfmax.nn` and `halfmax.special` take their namesakes' arguments, and give their results."""

import inspect

import numpy as np
import pytest
import scipy.special
import torch
from support import logits

import halfmax as hm

X, B = logits((3, 4, 5), "float64"), logits((4, 5), "float64", seed=1)


@pytest.mark.parametrize("name", hm.special.__all__)
def test_scipys_signatures(name):
    ours, theirs = (inspect.signature(getattr(each, name)).parameters.values() for each in (hm.special, scipy.special))
    assert [(each.name, each.kind, each.default) for each in ours] == [(e.name, e.kind, e.default) for e in theirs]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[(name, (X, *axis)) for name in hm.special.__all__ for axis in ((), (1,), ((0, 2),))],
        *[(name, (each,)) for name in hm.special.__all__ for each in ([1, 2, 3], 2.0)],
        ("logsumexp", (X, 1, B, True, True)),
        ("logsumexp", (X, None, B * B)),
        ("logsumexp", ([],)),
    ],
)
def test_scipys_results(name, arguments):
    got, expected = (getattr(each, name)(*arguments) for each in (hm.special, scipy.special))
    np.testing.assert_allclose(got, expected, rtol=1e-13, atol=1e-15, strict=True)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("dim", [None, -1])
@pytest.mark.parametrize("x", [X[0, 0], X[0], X, X[None]], ids=np.ndim)
def test_softmax_modules(name, dim, x):
    got, expected = (getattr(each, name)(dim)(torch.tensor(x)) for each in (hm.nn, torch.nn))
    torch.testing.assert_close(got, expected, rtol=1e-13, atol=1e-15)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize(
    ("x", "target", "options"),
    [
        (X[..., 0], [0, -100, 3], {}),
        (X, np.arange(15).reshape(3, 5) % 4, {"weight": torch.tensor(B[:, 0] ** 2), "ignore_index": 2}),
        (X, scipy.special.softmax(X[::-1], 1), {"label_smoothing": 0.2, "reduction": "none"}),
        (X[0, 0], 3, {"size_average": False}),
        (X[0, 0], [3], {"reduction": "none"}),
    ],
)
def test_the_loss_module(x, target, options):
    ours, theirs = (each.CrossEntropyLoss(**options) for each in (hm.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    got, expected = (each(torch.tensor(x), torch.tensor(target)) for each in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=1e-13, atol=1e-15)
