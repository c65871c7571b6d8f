import numpy as np
import pytest
import torch
from gaussians.scenes import assert_chi2_close, assert_close, mixture, observed, with_fault
from support import assert_same_bits

from halfmax import gaussians
from halfmax.gaussians import reference

SHAPE = (11, 14)
PARAMETERS = mixture((2, 3), SHAPE)
DATA, IERR = observed(reference.render(*PARAMETERS, SHAPE))
EXPECTED = reference.chi2(*PARAMETERS, DATA, IERR, background=0.5)


def leaves(dtype=torch.float64):
    return [torch.tensor(each, dtype=dtype, requires_grad=True) for each in (*PARAMETERS, [0.5, 0.5])]


def through_chi2(flux, mean, cov, background):
    return gaussians.chi2(flux, mean, cov, torch.from_numpy(DATA), IERR, background=background).value


def through_render(flux, mean, cov, background):
    model = gaussians.render(flux, mean, cov, SHAPE) + background[:, None, None]
    return ((torch.from_numpy(IERR) * (torch.from_numpy(DATA) - model)) ** 2).sum((1, 2))


LOSSES = [through_chi2, through_render]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_follow_the_upstream(loss, dtype):
    inputs, upstream = leaves(dtype), torch.tensor([2.0, -0.5], dtype=torch.float64)
    value = loss(*inputs)
    gradients = torch.autograd.grad(value, inputs, upstream)
    assert all(each.dtype == dtype for each in gradients)
    unscaled = [(each.numpy().T / upstream.numpy()).T for each in gradients]
    assert_chi2_close(gaussians.Chi2(value.detach(), *unscaled), EXPECTED)


@pytest.mark.parametrize("unit", [1e-60, 1.0, 1e30])
def test_the_gradient_of_render_in_any_units(unit):
    flux, mean, cov, _ = leaves()
    upstream = -2 * IERR**2 * (DATA - 0.5 - reference.render(*PARAMETERS, SHAPE))
    scales = np.array([1e-39, 3e38 / abs(upstream).max()])
    model = gaussians.render(flux * unit, mean, cov, SHAPE)
    gradients = torch.autograd.grad(model, (flux, mean, cov), torch.from_numpy((upstream.T * scales).T).float())
    for found, expected in zip(gradients, EXPECTED[1:4], strict=True):
        assert_close((found.numpy().T / scales).T / unit, expected, 1e-4)


@pytest.mark.parametrize("loss", LOSSES)
def test_torch_func_and_torch_compile(loss):
    flux, *others = (each.detach() for each in leaves())
    assert_close(torch.func.grad(lambda flux: loss(flux, *others).sum())(flux), EXPECTED.d_flux, 1e-4)
    torch.compile(loss, backend="eager")(flux.requires_grad_(), *others).sum().backward()
    assert_close(flux.grad, EXPECTED.d_flux, 1e-4)


@pytest.mark.parametrize("loss", [through_chi2, lambda *inputs: gaussians.render(*inputs[:3], SHAPE)])
def test_a_second_derivative_raises_and_is_not_zero(loss):
    flux, mean, *others = leaves()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.functional.hessian(lambda mean: loss(flux, mean, *others).sum(), mean)


def test_gaussians_shared_by_exposures_get_the_sum_of_their_gradients():
    flux, mean, cov, _ = leaves()
    gaussians.render(flux[0], mean, cov[0], SHAPE).sum().backward()
    # With these data, the derivative by every pixel is 1.
    shared = PARAMETERS[0][0], PARAMETERS[1], PARAMETERS[2][0]
    expected = reference.chi2(*shared, reference.render(*shared, SHAPE) - 0.5, 1)
    assert_close(flux.grad[0], expected.d_flux.sum(0), 1e-4)
    assert_close(cov.grad[0], expected.d_cov.sum(0), 1e-4)


def test_an_infinite_upstream_passes_through_as_loss_scaling_needs():
    flux, mean, cov, _ = leaves()
    (gaussians.render(flux, mean, cov, SHAPE) * torch.tensor([1, torch.inf])[:, None, None]).sum().backward()
    assert flux.grad[0].isfinite().all() and not flux.grad[1].isfinite().any()


@pytest.mark.parametrize(
    "data",
    [torch.from_numpy(DATA).bfloat16(), torch.from_numpy(DATA).mT.contiguous().mT, DATA.astype(">i2"), DATA[::-1]],
)
def test_tensors_give_the_bits_of_arrays(data, threads):
    threads(1, 2)
    flux, mean, cov = mixture((2, 400), SHAPE)
    plain = data.float().numpy() if isinstance(data, torch.Tensor) else data
    found = gaussians.chi2(torch.tensor(flux), mean, cov, data, IERR, origin=torch.tensor([1, 2]))
    for own, expected in zip(found, gaussians.chi2(flux, mean, cov, plain, IERR, origin=(1, 2)), strict=True):
        assert_same_bits(own.numpy(), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cov": torch.zeros(2, 2, 3, 2, 2)}, ValueError, r"cov\[0, 0, 0\] .* positive definite"),
        ({"data": torch.ones(5, 6, requires_grad=True)}, ValueError, "data requires a gradient"),
        ({"data": torch.ones(5, 6, device="meta"), "ierr": torch.ones(())}, ValueError, "data is on meta, ierr is on"),
        ({"data": torch.ones(5, 6, device="meta")}, ValueError, "accepted: the CPU"),
        ({"data": torch.ones(5, 6).to_sparse()}, TypeError, "data is a sparse"),
        ({"flux": torch.ones(3) * 1j}, TypeError, "flux holds torch.complex64"),
        ({"origin": torch.zeros(2)}, TypeError, "origin holds torch.float32"),
    ],
)
def test_bad_tensors(changes, error, message):
    with pytest.raises(error, match=message):
        gaussians.chi2(**with_fault("flux", 0, np.ones(3)) | changes)
