"""How a kernel is named before it is compiled."""

from collections.abc import Hashable
from typing import NamedTuple

from halfmax.backends.cpu.targets import Target


class Recipe(NamedTuple):
    """Identifies one compiled kernel. It names code by path, so that a cache hit imports neither that nor Numba."""

    builder: str
    """The dotted path of a function of `variant` and `target`, which returns the entry points and their config."""
    target: Target
    variant: Hashable = None
    """The compile-time choices. Its `repr` goes into the cache key, so that must be complete and reproducible."""
    imports: tuple[str, ...] = ()
    """Modules that the builder imports by name. The cache finds those in `import` statements by itself."""
