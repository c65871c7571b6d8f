"""Where Triton is installed but cannot build its launcher, GPU tensors still get results."""

import functools
import subprocess
from unittest import mock

import pytest
import torch
import triton
from gaussians.scenes import assert_close, mixture
from gpu.interpreter import DEVICE

import halfmax as hm
from halfmax.backends.gpu import launch
from halfmax.backends.gpu.launch import is_usable


@pytest.fixture(params=["no compiler", "no Python.h"])
def broken(request, loops_run, monkeypatch):
    if request.param == "no compiler":
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setattr(launch.shutil, "which", lambda name: None)
    else:  # Triton's driver compiles its C module when it is first used.
        monkeypatch.setenv("CC", "cc")
        failure = mock.PropertyMock(side_effect=subprocess.CalledProcessError(1, "cc"))
        monkeypatch.setattr(type(triton.runtime.driver), "active", failure)
    monkeypatch.setattr(launch, "is_usable", functools.cache(is_usable.__wrapped__))


def test_the_formula_runs_and_the_user_is_told_once(broken, loops_run, caplog):
    x = torch.tensor([[1.0, 2.0, 4.0]], device=DEVICE, requires_grad=True)
    target = torch.tensor([1], device=DEVICE)
    torch.testing.assert_close(hm.softmax(x), torch.softmax(x, -1))
    ours, theirs = (torch.autograd.grad(f(x, target), x) for f in (hm.cross_entropy, torch.nn.functional.cross_entropy))
    torch.testing.assert_close(ours, theirs)
    assert not loops_run
    assert caplog.text.count("Triton cannot launch") == 1


def test_gaussians_are_drawn_on_the_cpu(broken):
    flux, mean, cov = mixture((2,), (7, 9))
    model = hm.gaussians.render(torch.tensor(flux, device=DEVICE), mean, cov, (7, 9))
    assert model.device.type == DEVICE
    assert_close(model.cpu(), hm.gaussians.reference.render(flux, mean, cov, (7, 9)), 1e-5)


def test_with_a_compiler_and_a_driver_triton_is_usable(loops_run, monkeypatch):
    monkeypatch.setenv("CC", "cc")
    assert is_usable.__wrapped__()
