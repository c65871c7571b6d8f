"""Pictures of the reports, drawn on a figure from `halfmax.plotting.new_figure`."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from halfmax.core.formats import Format
from halfmax.verify.checking.verdict import Verdict
from halfmax.verify.headroom import Headroom

SMALLEST_SHOWN = 0.05

MARGIN = 4
"""Binades shown beyond the format's range and the data's."""


def draw_errors(verdict: Verdict, figure: Any) -> None:
    """A checked kernel's error against row length, with the bound."""
    axes = figure.add_subplot()
    outcome = ", ".join(each.cause for each in verdict.findings) or "no finding"
    axes.set_title(f"{verdict.kernel} as {verdict.op}, {verdict.dtype}\n{outcome}", parse_math=False)
    axes.set(xlabel="row length", ylabel="error of the worst element (ULPs)")
    if not verdict.errors:
        axes.text(0.5, 0.5, "the kernel returned no result", ha="center", transform=axes.transAxes)
        return

    widths, errors, bounds = np.array(verdict.errors).T
    finite = np.isfinite(errors)
    top = 4 * max(bounds.max(), errors[finite].max(initial=0))
    heights = np.where(finite, np.maximum(errors, SMALLEST_SHOWN), top)
    axes.set(xscale="log", yscale="log", ylim=(SMALLEST_SHOWN / 1.5, 1.5 * top))
    axes.fill_between(widths, SMALLEST_SHOWN / 1.5, bounds, color="0.93")
    axes.plot(widths, bounds, "_-", color="0.4", linewidth=1, label="bound for a sound kernel")
    for chosen, marker, color, label in (
        (errors <= bounds, "o", "tab:blue", "within the bound"),
        (finite & (errors > bounds), "X", "tab:red", "beyond the bound"),
        (~finite, "^", "tab:red", "wrongly NaN or infinite"),
    ):
        if chosen.any():
            axes.plot(widths[chosen], heights[chosen], marker, color=color, markersize=5, label=label)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)


def draw_headroom(figure: Any, reports: Iterable[Headroom], format: Format, name: str) -> None:
    """One histogram of the values of all the reports, over bands for what the format does to them."""
    binades: Counter[int] = Counter()
    totals: Counter[str] = Counter()
    for report in reports:
        binades.update(report.binades)
        totals.update(vanish=report.vanish, subnormal=report.subnormal, overflow=report.overflow)
    totals["normal"] = binades.total() - totals.total()

    vanishes, top = format.min_exponent - format.precision, math.log2(format.largest)
    left, right = min([vanishes, *binades]) - MARGIN, max([math.ceil(top), *binades]) + MARGIN
    bands = {
        "vanish": (left, vanishes, "#d9d9d9"),
        "subnormal": (vanishes, format.min_exponent, "#fde9b8"),
        "normal": (format.min_exponent, top, "#dff0e0"),
        "overflow": (top, right, "#f8cfcb"),
    }
    axes = figure.subplots()
    for label, (start, end, colour) in bands.items():
        axes.axvspan(start, end, facecolor=colour, label=f"{label}: {totals[label]:,}")
    axes.bar(list(binades), list(binades.values()), width=1, align="edge", color="#27496d")
    # Logarithmic, so that one overflowing value shows beside a million that fit.
    axes.set_ylim(0.5, 2 * max([5, *binades.values()]))
    axes.set(yscale="log", xlim=(left, right), xlabel="magnitude", ylabel="values in each power of two")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.xaxis.set_major_formatter(lambda exponent, _: f"$2^{{{exponent:.0f}}}$")
    axes.set_title(f"{name} in {format.name}", parse_math=False)
    figure.legend(loc="outside lower center", ncols=len(bands), frameon=False)
