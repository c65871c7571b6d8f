"""Error against row length, with the bound."""

from typing import Any

import numpy as np

from halfmax.verify.checking.verdict import Verdict

SMALLEST_SHOWN = 0.05


def draw_errors(verdict: Verdict, figure: Any) -> None:
    """Draw on a figure from `halfmax.core.plotting.new_figure`."""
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
