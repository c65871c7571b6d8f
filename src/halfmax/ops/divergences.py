"""The Kullback-Leibler and Jensen-Shannon divergences between the softmaxes of two sets of logits.

The terms of sum(p * log(p / q)) have both signs, and cancel as q nears p. Adding sum(q - p), which is 0, gives

    KL(p, q) = sum(q - p - p * d) = sum(p * (exp(d) - 1 - d))      with d = log(q / p),

where no term is negative, and an error in either normaliser counts only by its square.

A call runs `NORMALISER` on each side, and then the op that sums the terms. They give these statistics, with which the
gradient needs no sum of its own:

    p_max, q_max      each side's largest logit
    p_rest, q_rest    each side's sum(exp((logits - max) / temperature)) - 1
    excess            sum(q - p) as computed: the error that the two normalisers left in every d
    p_kl, q_kl        for JS: KL(p, m) and KL(q, m)
"""

import math
from dataclasses import replace
from types import EllipsisType
from typing import Any, NamedTuple

from halfmax.core.arguments import Axis, alias, format_name, real_number
from halfmax.core.array_types import ArrayT, Numbers
from halfmax.core.declaration import WHERE, Op, Operand, declare
from halfmax.core.formats import common_name
from halfmax.core.formulas import Rows, pullback
from halfmax.core.scalars import Scalars, row_scalars
from halfmax.frontends import frontend_for
from halfmax.frontends.symbolic import traceable
from halfmax.ops.softmax import normalised


@traceable
def kl_divergence(
    p_logits: ArrayT | Numbers,
    q_logits: Any,
    axis: Axis = -1,
    *,
    temperature: float = 1.0,
    where: Any = None,
    dim: Axis | EllipsisType = ...,
) -> ArrayT:
    """sum(p * log(p / q)) along `axis`, in nats, where p and q are the softmaxes of logits / temperature.

    Args:
        p_logits, q_logits: Arrays of one shape, in any two formats and layouts. Either may want a gradient.
        axis: An int, a tuple of ints, or None for all axes. `dim` is another name for it.
        temperature: A positive number that divides both sides' logits.
        where: Booleans that broadcast to the logits. False leaves a class out of both sides, whatever they hold.

    Returns:
        One value for each row: float64 if either input is, and otherwise float32. It is never negative, is 0 for
        equal rows, and is within 1e-4 of the exact value, relatively, plus 1e-10. A class that is -inf in q alone
        makes it infinite.

    >>> hm.kl_divergence(np.float16([0, 1, -np.inf]), np.float16([1, 0, -np.inf])).round(4)
    np.float32(0.4621)
    """
    axis = axis if dim is ... else alias("dim", dim, "axis", axis, -1)
    scalars = row_scalars(temperature, 1.0, 0.0)
    return _divergence(KL_DIVERGENCE, ("y", "excess"), p_logits, q_logits, where, axis, scalars)


@traceable
def js_divergence(
    p_logits: ArrayT | Numbers,
    q_logits: Any,
    axis: Axis = -1,
    *,
    weight: float = 0.5,
    temperature: float = 1.0,
    where: Any = None,
    dim: Axis | EllipsisType = ...,
) -> ArrayT:
    """weight * KL(p, m) + (1 - weight) * KL(q, m), for the mixture m = weight * p + (1 - weight) * q.

    `weight` lies strictly between 0 and 1. The other arguments and the bound are those of `kl_divergence`.
    The result is never infinite.

    >>> hm.js_divergence([3, 0], [0, 1], weight=0.25).round(7)
    np.float64(0.2015249)
    """
    axis, weight = axis if dim is ... else alias("dim", dim, "axis", axis, -1), real_number(weight, "weight")
    if not 0 < weight < 1:
        raise ValueError(f"weight is {weight!r}; accepted: more than 0 and less than 1")
    scalars = Scalars(row_scalars(temperature, 1.0, 0.0).temperature, p_weight=weight, q_weight=1 - weight)
    return _divergence(JS_DIVERGENCE, ("y", "excess", "p_kl", "q_kl"), p_logits, q_logits, where, axis, scalars)


def _divergence(op: Op, results: tuple[str, ...], p: Any, q: Any, where: Any, axis: Any, scalars: Scalars) -> Any:
    frontend = frontend_for(p)
    p = frontend.as_floats(p, "p_logits", None)
    q = frontend.as_floats(q, "q_logits", p)
    # The logits' format sets the precision of the arithmetic. The results are declared `wide`, so are at least float32.
    dtype = common_name(format_name(p.dtype, "p_logits"), format_name(q.dtype, "q_logits"))
    inputs, constant = [p, q, where], frontend.FRAMEWORK.stop_gradient
    for logits in (p, q):
        inputs += frontend.apply(NORMALISER, (constant(logits), where), axis, scalars, ("row_max", "rest"), dtype)
    return frontend.apply(op, tuple(inputs), axis, scalars, results, dtype)[0]


class _Side(NamedTuple):
    logits: Any
    probabilities: Any
    half_logs: Any
    """log(probabilities) / 2, which is finite for any finite logits at a temperature of 1."""


def _sides(rows: Rows, p_logits: Any, q_logits: Any) -> list[_Side]:
    """A class that is left out gets the logit -inf. A row with no class on either side becomes two equal rows."""
    xp, both = rows.xp, [rows.masked(rows.read(each), -math.inf) for each in (p_logits, q_logits)]
    is_empty = rows.sum(xp.where((both[0] == -math.inf) & (both[1] == -math.inf), 0, 1)) == 0
    softmaxes = [normalised(rows, xp.where(is_empty, 0.0, each)) for each in both]
    return [
        _Side(logits, each.probabilities(), each.half_log_probabilities(xp))
        for logits, each in zip(both, softmaxes, strict=True)
    ]


def _expm1(xp: Any, d: Any) -> Any:
    """exp(d) - 1 for |d| < 1. ONNX has no such operator."""
    tanh = xp.tanh(d / 2)
    return 2 * tanh / (1 - tanh)


def _sum_of_terms(rows: Rows, p: Any, q: Any, half_d: Any) -> Any:
    """KL(p, q), given log(q / p) / 2."""
    xp, is_near = rows.xp, rows.xp.abs(half_d) < 0.5
    d = 2 * xp.where(is_near, half_d, 0.0)
    total = rows.sum(xp.where(is_near, p * (_expm1(xp, d) - d), q - p - 2 * (p * half_d)))
    # Rounding may take exp(d) - 1 below d. This lifts the value to 0 and leaves its derivatives as they are.
    return total - rows.framework.stop_gradient(xp.where(total < 0, total, 0.0))


def _kl_divergence(rows: Rows, p_logits: Any, q_logits: Any, where: Any, **statistics: Any) -> dict[str, Any]:
    xp, (p, q) = rows.xp, _sides(rows, p_logits, q_logits)
    # A class that q alone lacks makes KL infinite, even if its p has underflowed.
    is_lost = (q.logits == -math.inf) & (p.logits > -math.inf) & (p.probabilities == 0)
    probabilities = xp.where(is_lost, p.probabilities + float(xp.finfo(rows.dtype).tiny), p.probabilities)
    half_d = xp.where(probabilities == 0, 1.0, q.half_logs - p.half_logs)
    return {"y": _sum_of_terms(rows, probabilities, q.probabilities, xp.where(is_lost, -math.inf, half_d))}


def _js_divergence(rows: Rows, p_logits: Any, q_logits: Any, where: Any, **statistics: Any) -> dict[str, Any]:
    xp, (p, q) = rows.xp, _sides(rows, p_logits, q_logits)
    p_weight, q_weight = (
        rows.framework.cast(each, rows.dtype) if hasattr(each, "dtype") else each
        for each in (rows.scalars.p_weight, rows.scalars.q_weight)
    )
    mixture, limit = p_weight * p.probabilities + q_weight * q.probabilities, math.log(xp.finfo(rows.dtype).max) / 2

    def from_mixture(own: _Side, own_weight: Any, other: _Side, other_weight: Any) -> Any:
        """log(m / own) = log(own_weight + other_weight * exp(d)). Past the limit, its product with `own` is 0."""
        d = xp.clip(2 * xp.where(own.probabilities == 0, limit, other.half_logs - own.half_logs), -limit, limit)
        near = xp.log1p(other_weight * _expm1(xp, xp.where(xp.abs(d) < 1, d, 0.0)))
        far = xp.log(own_weight + other_weight * xp.exp(d))
        half_log = xp.where(own.probabilities == 0, 1.0, xp.where(xp.abs(d) < 1, near, far) / 2)
        return own_weight * _sum_of_terms(rows, own.probabilities, mixture, half_log)

    return {"y": from_mixture(p, p_weight, q, q_weight) + from_mixture(q, q_weight, p, p_weight)}


def _per_row(*names: str) -> tuple[Operand, ...]:
    return tuple([Operand(name, per="row", wide=True) for name in names])


INPUTS = (Operand("p_logits"), Operand("q_logits"), WHERE, *_per_row("p_max", "p_rest", "q_max", "q_rest"))
DY = Operand("dy", per="row", linear=True)

NORMALISER = declare(
    Op(
        "normaliser",
        inputs=(Operand("x"), WHERE),
        outputs=(),
        statistics=_per_row("row_max", "rest"),
        scalars=("temperature",),
        formula=lambda rows, x, where: {},  # The divergences' formulas start again from the logits.
        kernel="divergences.Normaliser",
    )
)

KL_GRADIENT = declare(
    Op(
        "kl_gradient",
        inputs=(*INPUTS, *_per_row("y", "excess"), DY),
        outputs=(Operand("dp_logits"), Operand("dq_logits")),
        scalars=("temperature",),
        formula=pullback(_kl_divergence, "p_logits", "q_logits", "where"),
        kernel="divergences.KLGradient",
        has_sums=False,
    )
)
KL_DIVERGENCE = declare(
    Op(
        "kl_divergence",
        inputs=INPUTS,
        outputs=_per_row("y"),
        statistics=_per_row("excess"),
        scalars=("temperature",),
        formula=_kl_divergence,
        kernel="divergences.KLDivergence",
        gradient=KL_GRADIENT,
    )
)

JS_GRADIENT = declare(
    replace(
        KL_GRADIENT,
        name="js_gradient",
        inputs=(*INPUTS, *_per_row("excess", "p_kl", "q_kl"), DY),
        scalars=("temperature", "p_weight", "q_weight"),
        formula=pullback(_js_divergence, "p_logits", "q_logits", "where"),
        kernel="divergences.JSGradient",
    )
)
JS_DIVERGENCE = declare(
    replace(
        KL_DIVERGENCE,
        name="js_divergence",
        statistics=_per_row("excess", "p_kl", "q_kl"),
        scalars=JS_GRADIENT.scalars,
        formula=_js_divergence,
        kernel="divergences.JSDivergence",
        gradient=JS_GRADIENT,
    )
)
