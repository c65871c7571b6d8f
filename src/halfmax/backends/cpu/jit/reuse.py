"""Records which of a variant's constants a function reads, so that other variants can share its compiled code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

Reads: TypeAlias = dict[str, Any]

_being_compiled: list[tuple[Any, Reads]] = []


class VariantType:
    """The type of a first argument that carries compile-time constants. Its run-time layout must not depend on them."""

    held: Any

    def read(self, name: str) -> Any:
        """Return a constant, and record that every function now being compiled for this variant depends on it."""
        value = getattr(self.held, name)
        for variant, reads in _being_compiled:
            if variant is self:
                reads[name] = value
        return value

    def agrees_with(self, reads: Reads) -> bool:
        if any(getattr(self.held, name, None) != value for name, value in reads.items()):
            return False
        for name in reads:  # Whoever calls the shared code depends on the same constants.
            self.read(name)
        return True


@contextmanager
def recording(variant: VariantType | None, reads: Reads) -> Iterator[None]:
    _being_compiled.append((variant, reads))
    try:
        yield
    finally:
        _being_compiled.pop()
