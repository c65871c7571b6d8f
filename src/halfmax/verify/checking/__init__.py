"""Black-box checking: run a kernel on inputs that expose each known fault, and name the cause."""

from halfmax.verify.checking.run import check
from halfmax.verify.checking.verdict import Accumulator, Example, Finding, Verdict

__all__ = ["Accumulator", "Example", "Finding", "Verdict", "check"]
