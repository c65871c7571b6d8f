import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import halfmax as hm
from halfmax.backends.cpu import calls, targets

# No deadline, since an example may have to compile a kernel.
settings.register_profile(
    "halfmax",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
settings.load_profile("halfmax")


def pytest_configure(config):
    torch.set_num_threads(1)  # Test processes run side by side, and OpenMP crawls when its cores are taken.
    os.environ["HALFMAX_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "kernels")


@pytest.fixture
def threads():
    """Sets the number of threads, ours and PyTorch's, until the test ends."""

    def set_both(ours, pytorchs=None):
        hm.set_num_threads(ours)
        torch.set_num_threads(pytorchs or ours)

    before = hm.get_num_threads(), torch.get_num_threads()
    yield set_both
    set_both(*before)


@pytest.fixture(params=[target.name for target in targets.runnable_targets()])
def target(request, monkeypatch):
    """Each target that this machine can run, forced in turn."""

    def forget_the_target():
        targets.current_target.cache_clear()
        calls.prepare.cache_clear()

    monkeypatch.setenv("HALFMAX_TARGET", request.param)
    forget_the_target()
    yield targets.current_target()
    forget_the_target()
