"""An array's magnitudes drawn against a format's range."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from halfmax.core.formats import Format
from halfmax.verify.headroom_report import Headroom

MARGIN = 4
"""Binades shown beyond the format's range and the data's."""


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
