import gc
import os
import sys

import jax
import pytest
import torch
from hypothesis import HealthCheck, settings
from support import hide_torchs_kernels

import halfmax as hm
from halfmax.backends.cpu import targets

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
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # For the same reason. The processes that start from here read it.
    os.environ["HALFMAX_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "kernels")


def pytest_collection_finish():
    """Compilers make many objects, and each full collection would walk all of PyTorch's and JAX's again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report leaks at exit.


@pytest.fixture
def threads():
    """Sets the number of threads, ours and PyTorch's, until the test ends."""

    def set_both(ours, pytorchs=None):
        hm.set_num_threads(ours)
        torch.set_num_threads(pytorchs or ours)

    before = hm.get_num_threads(), torch.get_num_threads()
    yield set_both
    set_both(*before)


def clear_plans():
    """Every cache in the front ends and the planner, so that none can be forgotten and serve an old kernel."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("halfmax.frontends", "halfmax.backends.cpu.plan")):
            for member in list(vars(module).values()):
                if hasattr(member, "cache_info") and member.cache_info().maxsize:
                    member.cache_clear()


@pytest.fixture
def without_kernels(monkeypatch):
    """PyTorch and JAX run the formulas, as they do on a device that has no kernels."""
    from halfmax.frontends.jax import lowering, primitive

    hide_torchs_kernels(monkeypatch)
    primitive.lower_to(lowering.by_formula, "cpu")
    jax.clear_caches()
    yield
    primitive.lower_to(lowering.by_kernel, "cpu")
    jax.clear_caches()


@pytest.fixture(params=[target.name for target in targets.runnable_targets()])
def target(request, monkeypatch):
    """Each target that this machine can run, forced in turn."""

    def forget_the_target():
        targets.current_target.cache_clear()
        clear_plans()

    monkeypatch.setenv("HALFMAX_TARGET", request.param)
    forget_the_target()
    yield targets.current_target()
    forget_the_target()
