import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import run_python

import halfmax
from halfmax.backends.cpu.jit import cache

FIRST_CALL = """
    import sys, numpy as np, halfmax as hm
    print(f"{hm.softmax(np.float32([0] * 50), where=np.arange(50) > 0)[:2]}", "numba" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFMAX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_importing_halfmax_imports_nothing_heavy():
    heavy = "{'numba', 'torch', 'jax', 'triton', 'matplotlib', 'rich'}"
    assert run_python(f"import sys, halfmax; print({heavy} & set(sys.modules))") == "set()"


def test_concurrent_first_runs_then_a_warm_one_then_an_edited_source(folder, tmp_path):
    package = shutil.copytree(Path(halfmax.__file__).parent, tmp_path / "halfmax")

    def first_call(_=None):
        return run_python(FIRST_CALL, PYTHONPATH=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")

    with ThreadPoolExecutor(3) as executor:
        assert all(each.startswith("[0.         0.02040816]") for each in executor.map(first_call, range(3)))
    assert sorted(folder.iterdir()) == cache.entries()
    assert first_call() == "[0.         0.02040816] False"

    ops = package / "cpu" / "kernels" / "op.py"
    ops.write_text(ops.read_text().replace("left_out = 0.0", "left_out = 7.0"))
    assert first_call() == "[7.         0.02040816] True"


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b"?" + b[1:], lambda b: b + b"\0"]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    assert cache.fetch("kernel", lambda: b"first") == b"first"
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("kernel", lambda: b"second") == b"second"
    assert cache.fetch("kernel", lambda: b"third") == b"second"


def test_an_entry_under_another_name_is_not_trusted(folder):
    cache.fetch("a", lambda: b"code a")
    cache.fetch("b", lambda: b"code b")
    one, other = cache.entries()
    shutil.copy(one, other)
    assert [cache.fetch(name, lambda name=name: f"code {name}".encode()) for name in "ab"] == [b"code a", b"code b"]


def test_code_is_not_stored_if_the_sources_changed_after_import(folder, monkeypatch):
    monkeypatch.setattr(cache, "_source_digest", lambda: "newer")
    assert cache.fetch("kernel", lambda: b"code") == b"code"
    assert not cache.entries()


def test_it_works_with_nowhere_to_write(folder):
    folder.write_text("a file, so that not even root can make it a folder")
    assert run_python(FIRST_CALL) == "[0.         0.02040816] True"
