import os
import random
from collections import defaultdict

import pytest
import support
from gpu.interpreter import HAS_GPU
from gpu.mirror import on_mirrors
from gpu.stand_in import a_gpu

import halfmax as hm
from halfmax.backends.gpu import launch as launcher
from halfmax.backends.gpu import plan, tilings
from halfmax.frontends.torch import launch


@pytest.fixture(autouse=True, scope="session")
def _triton_cache(pytestconfig):
    os.environ.setdefault("TRITON_CACHE_DIR", str(pytestconfig.rootpath / ".pytest_cache" / "triton"))


@pytest.fixture
def loops_run(monkeypatch):
    """Gives halfmax a GPU, and lists the loop shape of each call that reaches it."""
    shapes, run = [], launcher.run

    def noting(planned, *arrays):
        shapes.append(planned.loop_shape)
        run(planned, *arrays)

    monkeypatch.setattr(launcher, "run", noting)
    monkeypatch.setattr(launch, "_run", lambda *_: pytest.fail("a CPU kernel was given a GPU's tensors"))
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
        monkeypatch.setattr(tilings, "LIMITS", tilings.LIMITS._replace(**settings))
        plan.make_plan.cache_clear()

    yield change
    plan.make_plan.cache_clear()


@pytest.fixture
def few_programs(limits, monkeypatch):
    """The interpreter's time goes by the tile. So there every op has the lightest op's tiles, with more rows."""
    crew_of = tilings.crew_of

    def larger(cut, is_contiguous, rows, *others):
        crew = crew_of(cut, is_contiguous, rows, *others)
        return crew._replace(rows=max(crew.rows, min(1 << (rows - 1).bit_length(), 2**17 // cut.block)))

    limits(columns_on_chip=256)  # So that the contract's "long columns" are long here too.
    if not HAS_GPU:
        monkeypatch.setattr(tilings, "crew_of", larger)
        monkeypatch.setattr(tilings, "_per_thread", lambda demand: tilings.LIMITS.per_thread)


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
