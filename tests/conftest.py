import os

import pytest
from hypothesis import settings

import halfmax as hm
from halfmax.cpu import targets
from halfmax.frontends import numpy as numpy_frontend

# No deadline, since an example may have to compile a kernel.
settings.register_profile("halfmax", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("halfmax")


def pytest_configure(config):
    os.environ["HALFMAX_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "kernels")


@pytest.fixture
def threads():
    """`set_num_threads`, undone after the test."""
    before = hm.get_num_threads()
    yield hm.set_num_threads
    hm.set_num_threads(before)


@pytest.fixture(params=[target.name for target in targets.runnable_targets()])
def target(request, monkeypatch):
    """Each target that this machine can run, forced in turn."""

    def forget_the_target():
        targets.current_target.cache_clear()
        numpy_frontend._prepare.cache_clear()

    monkeypatch.setenv("HALFMAX_TARGET", request.param)
    forget_the_target()
    yield targets.current_target()
    forget_the_target()
