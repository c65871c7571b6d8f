"""Which source code a kernel depends on, in a form that ignores comments, docstrings and formatting."""

import ast
import hashlib
import importlib.util
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

Index: TypeAlias = dict[str, tuple[str, list[str]]]
"""For each module, the digest of its code and the modules of this package that it imports."""

_ROOT = Path(__file__).parents[4]
_FOLDERS = ("halfmax/core", "halfmax/backends/cpu", "halfmax/gaussians")
"""Kernels, and all of halfmax that they import, must lie in these."""


def read_modules() -> dict[str, bytes]:
    """The source of each module, by dotted name."""
    modules = {}
    for folder in _FOLDERS:
        for parent, _, files in os.walk(_ROOT / folder):
            package = parent[len(str(_ROOT)) :].strip(os.sep).replace(os.sep, ".")
            for file in files:
                if file.endswith(".py") and file[:-3].isidentifier():
                    modules[f"{package}.{file[:-3]}"] = Path(parent, file).read_bytes()
    return modules


def index_of(modules: Mapping[str, bytes]) -> Index:
    index = {}
    for name, source in modules.items():
        tree = _DropDocstrings().visit(ast.parse(source))
        imports = [each for each in _imports(tree, name, modules) if each.startswith("halfmax.")]
        index[name.removesuffix(".__init__")] = hashlib.sha256(ast.dump(tree).encode()).hexdigest(), imports
    return index


def dependencies(index: Index, roots: Iterable[str]) -> list[str]:
    """The given modules and all that they import, directly or not."""
    found = list(dict.fromkeys(roots))
    for name in found:  # The list grows during the loop.
        found += [each for each in dict.fromkeys(index[name][1]) if each not in found]
    return found


class _DropDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _imports(tree: ast.AST, importer: str, modules: Mapping[str, bytes]) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), importer.rpartition(".")[0])
            for name in (f"{origin}.{alias.name}" for alias in node.names):
                yield name if name in modules or f"{name}.__init__" in modules else origin
