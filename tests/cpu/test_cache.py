import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import halfmax
from halfmax.backends.cpu.jit import cache, sources
from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.runtime import interface
from halfmax.backends.cpu.targets import TARGETS

CPU = "halfmax.backends.cpu"
FIRST_CALL = """
    import sys, numpy as np, halfmax as hm
    print(f"{hm.softmax(np.float32([0] * 50), where=np.arange(50) > 0)[:2]}", "numba" in sys.modules)
"""
RECIPE = Recipe(f"{CPU}.runtime.native.build", TARGETS["baseline"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFMAX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_importing_halfmax_imports_nothing_heavy():
    heavy = "{'numba', 'torch', 'jax', 'triton', 'matplotlib', 'rich'}"
    assert run_python(f"import sys, halfmax; print({heavy} & set(sys.modules))") == "set()"


def test_concurrent_first_runs_then_a_warm_one_then_edited_sources(folder, tmp_path):
    package = shutil.copytree(Path(halfmax.__file__).parent, tmp_path / "halfmax")

    def first_call(_=None):
        return run_python(FIRST_CALL, PYTHONPATH=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")

    def edit(pattern, change):
        paths = list(package.glob(pattern))
        assert paths
        for path in paths:
            path.write_text(change(path.read_text()))

    with ThreadPoolExecutor(3) as executor:
        assert all(each.startswith("[0.         0.02040816]") for each in executor.map(first_call, range(3)))
    assert {each.suffix for each in folder.iterdir()} == {".kernel", ".index"}
    assert first_call() == "[0.         0.02040816] False"

    edit("**/*.py", lambda text: "# A comment.\n" + text.replace('"""', '"""Reworded. ', 1))
    for unrelated in ("frontends/**/*.py", "ops/*.py", "gaussians/**/*.py", "backends/cpu/kernels/row_losses*.py"):
        edit(unrelated, lambda text: text + "\nUNUSED = 1\n")
    assert first_call() == "[0.         0.02040816] False"

    edit("backends/cpu/kernels/*.py", lambda text: text.replace("masked_result = 0.0", "masked_result = 7.0"))
    assert first_call() == "[7.         0.02040816] True"


@pytest.mark.parametrize(
    ("statement", "imported"),
    [
        ("import halfmax.a.b", "halfmax.a.b"),
        ("from halfmax.a import b as other", "halfmax.a.b"),
        ("from halfmax.a.b import name", "halfmax.a.b"),
        ("from halfmax.a import name", "halfmax.a"),
        ("from . import b", "halfmax.a.b"),
        ("def late():\n    from .b import name", "halfmax.a.b"),
    ],
)
def test_every_form_of_import_is_followed(statement, imported):
    deeper = b"import numpy, halfmax.c"
    modules = {"halfmax.a.x": statement.encode(), "halfmax.a.__init__": deeper, "halfmax.a.b": deeper, "halfmax.c": b""}
    assert sources.dependencies(sources.index_of(modules), ["halfmax.a.x"]) == ["halfmax.a.x", imported, "halfmax.c"]


def test_the_key_covers_every_module_that_compiling_imports(folder):
    source = """
        import pickle, sys
        from halfmax.backends.cpu.jit import cache, machine_code
        recipe, before = pickle.loads(bytes.fromhex({!r})), set(sys.modules)
        machine_code.pkgutil.resolve_name(recipe.builder)(recipe.variant, recipe.target)
        new = [name for name in set(sys.modules) - before if not hasattr(sys.modules[name], "__path__")]
        print([name for name in new if name.startswith("halfmax") and name not in cache._dependencies(recipe)])
    """
    recipes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interface, "function_address", lambda recipe, _: recipes.append(recipe) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            halfmax.entropy(np.zeros((7, 1234), "float32"))
    assert run_python(source.format(pickle.dumps(recipes[0]).hex())) == "[]"


def test_numbas_debugging_settings_change_neither_the_result_nor_the_settings(folder):
    names = ["DISABLE_JIT", "DEBUG_JIT", "DEBUGINFO", "BOUNDSCHECK", "JIT_COVERAGE", "EXTEND_VARIABLE_LIFETIMES"]
    settings = {f"NUMBA_{name}": "1" for name in names} | {"NUMBA_OPT": "0", "NUMBA_CPU_NAME": "generic"}
    source = FIRST_CALL + "    print(sys.modules['numba'].config.DISABLE_JIT)"
    assert run_python(source, **settings) == "[0.         0.02040816] True\n1"


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b"?" + b[1:], lambda b: b + b"\0"]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    assert cache.fetch(RECIPE, lambda: b"first") == b"first"
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch(RECIPE, lambda: b"second") == b"second"
    assert cache.fetch(RECIPE, lambda: b"third") == b"second"


def test_an_entry_under_another_name_is_not_trusted(folder):
    def fetch_both():
        return [cache.fetch(RECIPE._replace(variant=name), name.encode) for name in "ab"]

    fetch_both()
    shutil.copy(*cache.entries())
    assert fetch_both() == [b"a", b"b"]


def test_code_is_not_stored_if_its_sources_changed_after_import(folder, monkeypatch):
    edited = sources.read_modules() | {f"{CPU}.simd.system": b"newer"}
    monkeypatch.setattr(sources, "read_modules", lambda: edited)
    assert cache.fetch(RECIPE, lambda: b"code") == b"code"
    assert not cache.entries()


def test_it_works_with_nowhere_to_write(folder):
    folder.write_text("a file, so that not even root can make it a folder")
    assert run_python(FIRST_CALL) == "[0.         0.02040816] True"
