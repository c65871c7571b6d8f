"""Converting an array that carries a mask would drop the mask, so every function refuses one."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import halfmax as hm
from halfmax import gaussians, reference

X = np.float32([[1, 2, 3], [4, 5, 6]])
SOURCE = [1.0], [[1.0, 1.0]], [np.eye(2)]


class Image:
    """Like astropy's CCDData, which is no array but converts to one."""

    def __init__(self, data, mask):
        self.data, self.mask, self.ndim, self.shape = data, mask, data.ndim, data.shape

    def __array__(self, dtype=None, copy=None):
        return self.data


class MaskedSubclass(np.ndarray):
    """Like astropy's Masked, which does not derive from numpy.ma."""

    mask = np.True_


def _with_a_masked_element(values):
    rows = np.atleast_2d(values).tolist()
    rows[-1][-1] = np.ma.masked
    return rows if values.ndim == 2 else rows[0]


MASKED = {
    "numpy.ma": lambda values: np.ma.array(values),
    "a list of numpy.ma": lambda values: [np.ma.array(each, mask=True) for each in values],
    "a tuple of numpy.ma": lambda values: tuple(np.ma.array(each, mask=True) for each in values),
    "numpy.ma.masked": _with_a_masked_element,
    "a container": lambda values: Image(values, np.ones(values.shape, bool)),
    "a subclass": lambda values: values.view(MaskedSubclass),
    "torch.masked": lambda values: torch.masked.masked_tensor(torch.tensor(values), torch.ones(values.shape) > 0),
}
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")

# Each takes the module, a function that converts a plain array, and one that masks an array.
CALLS = {
    "softmax": lambda module, plain, masked: module.softmax(masked(X)),
    "log_softmax, where": lambda module, plain, masked: module.log_softmax(plain(X), where=masked(X > 0)),
    "logsumexp": lambda module, plain, masked: module.logsumexp(masked(X)),
    "logsumexp, b": lambda module, plain, masked: module.logsumexp(plain(X), b=masked(X)),
    "softmax_backward, dy": lambda module, plain, masked: module.softmax_backward(plain(X), masked(X)),
    "log_softmax_backward": lambda module, plain, masked: module.log_softmax_backward(masked(X), X),
    "entropy": lambda module, plain, masked: module.entropy(masked(X)),
    "log_prob, index": lambda module, plain, masked: module.log_prob(plain(X), masked(np.arange(2))),
    "cross_entropy": lambda module, plain, masked: module.cross_entropy(masked(X), [0, 1]),
    "cross_entropy, target": lambda module, plain, masked: module.cross_entropy(plain(X), masked(X)),
    "cross_entropy, weight": lambda module, plain, masked: module.cross_entropy(plain(X), [0, 1], weight=masked(X[0])),
    "grad_scale": lambda module, plain, masked: module.cross_entropy_and_grad(
        plain(X), [0, 1], reduction="none", grad_scale=masked(X[:, 0])
    ),
}
JUDGES = {
    "compare, actual": lambda masked: hm.compare(masked(X), X),
    "compare, expected": lambda masked: hm.compare(X, masked(X)),
    "assert_close": lambda masked: hm.testing.assert_close(masked(X), X),
    "relative_error": lambda masked: hm.relative_error(X, masked(X)),
    "headroom": lambda masked: hm.headroom(masked(X)),
    "bound": lambda masked: reference.bound("softmax", masked(X)),
    "violations": lambda masked: reference.violations(masked(X), "softmax", X),
    "ulp_error": lambda masked: reference.ulp_error(X, masked(X)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("module", "plain"),
    [(hm, np.asarray), (hm, torch.tensor), (hm, jnp.asarray), (reference, np.asarray)],
    ids=["numpy", "torch", "jax", "reference"],
)
def test_the_ops_point_to_where(module, plain, call):
    for masked in MASKED.values():
        with pytest.raises(TypeError, match=r"mask.*where="):
            CALLS[call](module, plain, masked)


@pytest.mark.parametrize("judge", JUDGES)
def test_the_judges_refuse_one(judge):
    for masked in MASKED.values():
        with pytest.raises(TypeError, match="mask"):
            JUDGES[judge](masked)


@pytest.mark.parametrize("kind", MASKED)
@pytest.mark.parametrize(
    ("module", "plain"),
    [(gaussians, np.asarray), (gaussians, torch.tensor), (gaussians.reference, np.asarray)],
    ids=["numpy", "torch", "reference"],
)
def test_the_gaussians_point_to_ierr(module, plain, kind):
    for images in [(MASKED[kind](X), plain(X)), (plain(X), MASKED[kind](X))]:
        with pytest.raises(TypeError, match=r"mask.*ierr="):
            module.chi2(*SOURCE, *images)


def test_the_checker_does_not_pass_a_kernel_that_returns_one():
    verdict = hm.check(lambda x: Image(x, x != x), "softmax", "float16", widths=[4])
    assert "Image with a mask" in str(verdict)


@pytest.mark.parametrize("mask", [None, lambda condition: None], ids=["no mask", "a method, as in pandas"])
def test_a_container_with_no_mask_is_accepted(mask):
    assert np.array_equal(hm.softmax(Image(X, mask)), hm.softmax(X))
