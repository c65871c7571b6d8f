"""What the commands share: results on standard output, progress and errors on standard error."""

import json
import math
from typing import Any

from rich.console import Console
from rich.progress import Progress


def console() -> Console:
    """A console that prints users' text as it is, never as markup."""
    return Console(markup=False, emoji=False, highlight=False)


def progress_bar() -> Progress:
    """A bar that redraws only when told to, so that no thread of its own competes with a timed kernel."""
    errors = Console(stderr=True)
    return Progress(console=errors, transient=True, auto_refresh=False, disable=not errors.is_terminal)


def print_json(document: Any) -> None:
    """Print strict JSON: NaN and the infinities become the strings "nan", "inf" and "-inf"."""
    print(json.dumps(_finite(document), indent=2))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
