"""Each op as a short formula in a framework's own operations, computed in float32 or wider.

Devices with no halfmax kernel run these, and derivatives with no kernel of their own differentiate them. They
keep the special values, and zero gradients for what `where` leaves out, but not the error bounds.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from halfmax.core.old_ops import WEIGHTED, Request

_SAFE_EXPONENT = 80.0


class Framework(NamedTuple):
    xp: Any
    """A namespace with NumPy's `where`, `exp`, `log`, `abs`, `sign`, `isfinite`, `finfo` and the dtypes."""
    cast: Callable[[Any, Any], Any]
    sum: Callable[[Any, tuple[int, ...]], Any]
    """It and `peak` keep the reduced axes."""
    peak: Callable[[Any, tuple[int, ...]], Any]
    """The maximum, as a constant that has no derivative."""
    count_to: Callable[[int, Any], Any]
    """The first so many integers, on an array's device."""


def evaluate(framework: Framework, request: Request, first: Any, second: Any, mask: Any) -> Any:
    xp = framework.xp
    result = getattr(xp, request.dtype)
    is_double = xp.float64 in [result, first.dtype, (first if second is None else second).dtype]
    wide = xp.float64 if is_double else xp.float32
    rows = _Rows(framework, request, mask, first.shape, xp.finfo(wide))
    second = None if second is None else framework.cast(second, wide)
    values = _FORMULAS[request.op](rows, rows.masked(framework.cast(first, wide), 0.0), second)
    return framework.cast(values if request.alpha == 1 else values * request.alpha, result)


class _Rows:
    """Whatever is left out is replaced before any arithmetic, so that its value cannot reach a gradient."""

    def __init__(self, framework: Framework, request: Request, mask: Any, shape: Any, limits: Any) -> None:
        self.framework, self.xp, self.op, self.axes, self.mask = framework, framework.xp, request.op, request.axes, mask
        self.temperature = min(max(request.temperature, float(limits.tiny)), float(limits.max))
        self.is_empty = 0 in shape

    def masked(self, values: Any, left_out: float) -> Any:
        return values if self.mask is None else self.xp.where(self.mask, values, left_out)

    def sum(self, terms: Any) -> Any:
        return self.framework.sum(self.masked(terms, 0.0), self.axes)

    def finite_peak(self, x: Any) -> Any:
        """The maximum, or 0 where it is not finite."""
        peak = self.sum(x) if self.is_empty else self.framework.peak(self.masked(x, -math.inf), self.axes)
        return self.xp.where(self.xp.isfinite(peak), peak, 0.0)

    def shifted(self, x: Any) -> Any:
        shifted = self.masked(x - self.finite_peak(x), -math.inf)
        return shifted if self.temperature == 1 else shifted / self.temperature

    def normaliser(self, exps: Any) -> Any:
        """Their sum; NaN if a row has +inf; 1 for a row that is wholly left out."""
        total = self.sum(exps)
        total = self.xp.where(total == math.inf, math.nan, total)
        return total if self.mask is None else self.xp.where(self.sum(self.xp.ones_like(exps)) == 0, 1.0, total)


def _softmax(rows: _Rows, x: Any, _: Any = None) -> Any:
    exps = rows.xp.exp(rows.shifted(x))
    return rows.masked(exps / rows.normaliser(exps), 0.0)


def _log_softmax(rows: _Rows, x: Any, _: Any) -> Any:
    shifted = rows.shifted(x)
    return rows.masked(shifted - rows.xp.log(rows.normaliser(rows.xp.exp(shifted))), -math.inf)


def _logsumexp(rows: _Rows, x: Any, b: Any) -> Any:
    xp = rows.xp
    if b is None:
        peak = rows.finite_peak(x)
        total = rows.sum(xp.exp(rows.masked(x - peak, -math.inf)))
    else:
        b = rows.masked(b, 0.0)
        peak = rows.finite_peak(xp.where(b == 0, -math.inf, x))
        # A zero weight hides any x, but still has a derivative wherever that is finite.
        total = rows.sum(b * xp.exp(xp.where((b != 0) | (x - peak < _SAFE_EXPONENT), x - peak, -math.inf)))
    if rows.op == "weighted_sign":
        return xp.where(total == total, xp.sign(total), math.nan)
    total = xp.abs(total) if rows.op == "weighted_log_magnitude" else total
    return xp.where(total == 0, -math.inf, peak + xp.log(xp.where(total == 0, 1.0, total)))


def _softmax_backward(rows: _Rows, y: Any, dy: Any) -> Any:
    dy = rows.masked(dy, 0.0)
    return rows.masked(y * (dy - rows.sum(y * dy)), 0.0)


def _log_softmax_backward(rows: _Rows, y: Any, dy: Any) -> Any:
    return rows.masked(dy - rows.xp.exp(y) * rows.sum(dy), 0.0)


def _logsumexp_tangent(rows: _Rows, x: Any, change: Any) -> Any:
    return rows.sum(_softmax(rows, x) * rows.masked(change, 0.0))


_FORMULAS: dict[str, Callable[[_Rows, Any, Any], Any]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "softmax_backward": _softmax_backward,
    "log_softmax_backward": _log_softmax_backward,
    "log_softmax_tangent": lambda rows, x, change: rows.masked(change - _logsumexp_tangent(rows, x, change), 0.0),
    "log_softmax_gradient": lambda rows, x, dy: rows.masked(dy - _softmax(rows, x) * rows.sum(dy), 0.0),
    "logsumexp_tangent": _logsumexp_tangent,
    "logsumexp_gradient": lambda rows, x, dy: rows.masked(_softmax(rows, x) * dy, 0.0),
    **dict.fromkeys(["logsumexp", *WEIGHTED], _logsumexp),
}
