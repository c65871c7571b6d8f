"""Rules of the design that import-linter cannot express."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import halfmax as hm
from halfmax.core.declaration import OPS

SOURCE = Path(hm.__file__).parent


def test_no_import_cycle():
    """Imports inside functions count too."""
    graph = grimp.build_graph("halfmax", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


def test_no_front_end_or_back_end_compares_an_ops_name():
    found = []
    for path in [path for folder in ("core", "frontends", "backends") for path in (SOURCE / folder).rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Compare) and "op.name" in ast.unparse(node):
                found.append(f"{path.name}:{node.lineno}")
    assert not found


def test_an_ops_gradient_op_is_declared_too():
    assert {op.gradient for op in OPS.values()} - {None} <= set(OPS.values())
