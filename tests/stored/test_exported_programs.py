"""Programs that a release exported still load, and give the results that it gave."""

import ast
from pathlib import Path

import pytest
import torch
from stored.programs import EveryCall, inputs

import halfmax.frontends.torch  # noqa: F401


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("version_*.pt2")), ids=lambda path: path.stem)
def test_a_stored_program_gives_its_results_and_gradients(path):
    stored = {"results": ""}
    program = torch.export.load(path, extra_files=stored).module()
    x, z, index = inputs()
    got = program(x.requires_grad_(), z, index)
    for ours, theirs in zip(got, ast.literal_eval(stored["results"]), strict=True):
        torch.testing.assert_close(ours, torch.tensor(theirs, dtype=ours.dtype), rtol=2e-6, atol=1e-6)
    for ours, todays in zip(got, EveryCall()(x, z, index), strict=False):
        gradients = [torch.autograd.grad(each.sin().sum(), x, retain_graph=True) for each in (ours, todays)]
        torch.testing.assert_close(*gradients)
