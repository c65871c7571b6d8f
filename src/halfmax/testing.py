"""Assertions for test suites."""

import warnings
from typing import Any

from halfmax.verify.comparison import TOO_LOOSE, compare

__all__ = ["assert_close"]


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    ulps: float | None = None,
    msg: str | None = None,
) -> None:
    """Raise AssertionError, with `msg` and the report, unless `halfmax.compare` passes every element.

    A pass with a tolerance that would also pass all zeros proves nothing, so it warns.

    >>> hm.testing.assert_close(np.float16([1 / 3]), [1 / 3])
    """
    __tracebackhide__ = True  # pytest then points at the caller's line.
    report = compare(actual, expected, rtol=rtol, atol=atol, ulps=ulps)
    if not report.ok:
        raise AssertionError(f"{msg}\n{report}" if msg else str(report))
    if report.passes_zeros:
        warnings.warn(f"{report.tolerance}: {TOO_LOOSE}", stacklevel=2)
