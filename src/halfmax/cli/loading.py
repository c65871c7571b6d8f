"""Finding the function that a user names on the command line."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any


def load_function(name: str) -> Callable[..., Any]:
    """The function named by `module:function` or `file.py:function`. Its name may be dotted."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise ValueError(f"kernel is {name!r}; accepted: module:function or file.py:function")
    try:
        module = _from_file(Path(source)) if source.endswith(".py") else _from_module(source)
    except (Exception, SystemExit) as error:  # A script that exits with 0 must not look like a pass.
        raise ValueError(f"cannot load {source}: {type(error).__name__}: {error}") from error
    try:
        return attrgetter(attribute)(module)
    except AttributeError:
        raise ValueError(f"kernel is {name!r}, but {source} has no {attribute!r}") from None


def _from_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does.
    return importlib.import_module(name)


def _from_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.resolve().parent))  # As `python file.py` does.
    # The prefix keeps a file called torch.py from replacing that module in sys.modules.
    spec = importlib.util.spec_from_file_location(f"_checked_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
