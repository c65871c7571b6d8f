"""What `accelerate` did to a model."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Finding(NamedTuple):
    """The decision on one part of one module."""

    part: str
    """One of "linear", "attention", "softmax", "loss", "sampling" and "cache"."""
    module: str
    """The module's name in `named_modules()`."""
    reason: str | None = None
    """Why it was left, or None if it was replaced."""


_REPLACEMENTS = {
    "linear": "hm.linear, in the calls where it is faster",
    "attention": "hm.attention, in the calls where it is exact and faster",
    "softmax": "hm.softmax or hm.log_softmax",
    "loss": "hm.linear_cross_entropy; outputs.logits is formed on first use",
    "sampling": "hm.sample: the same distribution, but other text for a given seed",
    "cache": "generate appends to it in place",
}


class Report:
    """What `accelerate` replaced, what it left and why. Calls that later ran the stock code are added as they occur."""

    def __init__(
        self, title: str, findings: list[Finding], fallbacks: Callable[[], list[Finding]], undo: Callable[[], None]
    ) -> None:
        self._title, self._findings, self._fallbacks, self._undo = title, findings, fallbacks, undo
        self._is_undone = False

    @property
    def replaced(self) -> dict[str, int]:
        """For each part, the number of modules in which it was replaced."""
        return dict(Counter(each.part for each in self._findings if each.reason is None))

    @property
    def left(self) -> list[Finding]:
        """What was left alone, always or in some call so far."""
        return [each for each in self._findings if each.reason is not None] + self._fallbacks()

    def undo(self) -> None:
        """Give the model its stock code back. A second call does nothing."""
        if not self._is_undone:
            self._undo()
            self._is_undone = True

    def __repr__(self) -> str:
        if self._is_undone:
            return f"{self._title}: restored"
        sections = {
            "Replaced": [each for each in self._findings if each.reason is None],
            "Left": [each for each in self._findings if each.reason is not None],
            "Left in some calls so far": self._fallbacks(),
        }
        lines = [self._title if self.replaced else f"{self._title}: nothing was replaced"]
        for heading, findings in sections.items():
            if findings:
                lines += [f"{heading}:", *_rows(findings)]
        return "\n".join(lines)


def _rows(findings: Iterable[Finding]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for part, module, reason in sorted(findings, key=lambda each: list(_REPLACEMENTS).index(each.part)):
        groups.setdefault((part, reason or _REPLACEMENTS[part]), []).append(module or "the model")
    return [
        f"  {part:<9}  {modules[0] if len(modules) == 1 else f'{len(modules)} modules':<12}  {text}"
        for (part, text), modules in groups.items()
    ]
