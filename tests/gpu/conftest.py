import os
import random
from collections import defaultdict

import pytest
import support
from gpu.interpreter import HAS_GPU
from gpu.mirror import on_mirrors
from gpu.stand_in import a_gpu, loop_shape

import halfmax as hm
import halfmax.gaussians.tensors
from halfmax.backends.gpu import launch, plan, tuning
from halfmax.frontends.torch import launch as torch_launch


@pytest.fixture(autouse=True, scope="session")
def _triton_cache(pytestconfig):
    os.environ.setdefault("TRITON_CACHE_DIR", str(pytestconfig.rootpath / ".pytest_cache" / "triton"))


@pytest.fixture(autouse=True)
def _usable_without_a_gpu(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(launch, "is_usable", lambda: True)


@pytest.fixture
def loops_run(monkeypatch):
    """Gives halfmax a GPU, and lists the loop shape of each call that reaches it."""
    shapes = []

    def noting(*arguments):
        shapes.append(loop_shape(plan.make_plan(*arguments)))
        return plan.make_plan(*arguments)

    monkeypatch.setattr(launch, "make_plan", noting)
    # Only row ops look `run` up here. The Gaussians, which may fall back to the CPU, have imported it already.
    monkeypatch.setattr(torch_launch, "run", lambda *_: pytest.fail("a CPU kernel was given a GPU's tensors"))
    with a_gpu():
        yield shapes


@pytest.fixture
def arrays_on_gpu(loops_run, monkeypatch):
    """The public functions take NumPy arrays, but work on the GPU."""
    for op in support.OPS + support.LOSSES:
        monkeypatch.setattr(hm, op, on_mirrors(getattr(hm, op)))


@pytest.fixture
def limits(monkeypatch):
    """Changes the table of launch settings, so that small inputs reach the loops for large ones."""

    def change(**settings):
        monkeypatch.setattr(tuning, "LIMITS", tuning.LIMITS._replace(**settings))
        plan.make_plan.cache_clear()

    yield change
    plan.make_plan.cache_clear()


@pytest.fixture
def few_programs(limits, monkeypatch):
    """The interpreter's time goes by the tile. So there every op has the lightest op's tiles, with more rows."""
    launch_shape = tuning.launch_shape

    def larger(tile, is_contiguous, rows, *others):
        shape = launch_shape(tile, is_contiguous, rows, *others)
        return shape._replace(rows=max(shape.rows, min(1 << (rows - 1).bit_length(), 2**17 // tile.block)))

    limits(columns_on_chip=256)  # So that the contract's "long columns" are long here too.
    if not HAS_GPU:
        monkeypatch.setattr(tuning, "launch_shape", larger)
        monkeypatch.setattr(tuning, "_per_thread", lambda cost: tuning.LIMITS.per_thread)


def pytest_collection_modifyitems(config, items):
    """Without a GPU, a module that `IS_SAMPLED` runs each value of each parameter, but not all their combinations."""
    cases = defaultdict(list)
    for item in items:
        if not HAS_GPU and getattr(item.module, "IS_SAMPLED", False) and hasattr(item, "callspec"):
            cases[item.originalname].append(item)
    spare = {item for name, group in cases.items() for item in _spare_cases(name, group)}
    config.hook.pytest_deselected(items=list(spare))
    items[:] = [item for item in items if item not in spare]


def _spare_cases(name, items):
    if len(items) < 25 and "loop" not in items[0].fixturenames:
        return []
    values = {item: {(key, repr(value)) for key, value in item.callspec.params.items()} for item in items}
    spare, unseen = random.Random(name).sample(items, len(items)), set().union(*values.values())
    while unseen:
        best = max(spare, key=lambda item: len(values[item] & unseen))
        spare.remove(best)
        unseen -= values[best]
    return spare
