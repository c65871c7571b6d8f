"""The benchmarks of `halfmax bench --race NAME`. Each module here is one, and has a function `races(seed, quick)`."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Race(NamedTuple):
    """One job, done by halfmax and by its peers."""

    group: str
    """The races of a group share a table and a geometric mean."""
    case: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    is_within_bound: Callable[[], bool]
