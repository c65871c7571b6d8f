"""Chooses the kernel for a call of `sample` or `topk_softmax`. It imports no Numba."""

import math
import struct

import numpy as np

from halfmax.backends.cpu.jit.recipe import Recipe
from halfmax.backends.cpu.plan import Layout
from halfmax.backends.cpu.runtime.interface import Plan, Workload, build_plan, record_struct
from halfmax.backends.cpu.sampling.layout import MAX_K, MAX_LENGTH, SLOTS, Sizes, Variant
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.targets import Target, current_target
from halfmax.core.declaration import Request
from halfmax.core.layouts import Axis, ceil_div, merged

COST_PER_TASK, COST_PER_THREAD, ROW_COST = 1 << 13, 3 << 13, 256
"""The unit is the time that one logit of a long row takes."""
MAX_SHORT_ROW_COST = 1 << 14
"""The kernel for short rows makes k passes, and other work worth about 8 more. It wins while length * (k + 8) is
below this."""


def plan_sample(request: Request, layouts: dict[str, Layout], is_new: bool) -> Plan | None:
    return _plan("draw", request, {"indices" if name == "index" else name: each for name, each in layouts.items()})


def plan_topk(request: Request, layouts: dict[str, Layout], is_new: bool) -> Plan | None:
    length, k = (layouts[name][0][request.axes[0]] for name in ("x", "indices"))
    return _plan("top_short" if length * (k + 8) <= MAX_SHORT_ROW_COST else "top_long", request, layouts)


def recipe_of(variant: Variant, target: Target) -> Recipe:
    module = f"{__package__}.{variant.kernel}"
    return Recipe("halfmax.backends.cpu.sampling.config.build", target, variant, (module,))


def _plan(kernel: str, request: Request, layouts: dict[str, Layout]) -> Plan | None:
    (axis,), (shape, _, dtype), target = request.axes, layouts["x"], current_target()
    length, k, given = shape[axis], layouts["indices"][0][axis], [layouts.get(name) for name in SLOTS]
    if length > MAX_LENGTH or not 0 < k <= MAX_K:
        return None
    axes = [
        Axis(size, tuple(each[1][place] if each and each[0][place] > 1 else 0 for each in given))
        for place, size in enumerate(layouts["indices"][0])
    ]
    along = axes.pop(axis)
    outer = merged(axes[::-1], len(SLOTS))
    rows, options = math.prod(each.size for each in outer), dict(zip(request.op.options, request.options, strict=True))
    sizes = Sizes(length, rows, len(outer), k, *(options.get(name, 0) for name in ("renormalize", "log", "keep_ties")))
    lines = [(0, [each[2].itemsize if each else 0 for each in given]), along, *outer]
    table = b"".join(struct.pack(f"q{len(SLOTS)}q", size, *numbers) for size, numbers in lines)

    itemsize = 8 if dtype.type is np.float64 or request.needs_float64 else 4
    is_paired = dtype.type.__name__ == "bfloat16" and itemsize == 4 and kernel != "top_short"
    storage = Storage(
        dtype.type.__name__, dtype.itemsize, not dtype.isnative, keeps_subnormals=True, is_paired=is_paired
    )
    rows_per_unit = target.vector_bytes // itemsize if kernel == "top_short" else 1
    cost = ROW_COST + length * (3 if kernel == "top_short" else 1)
    workload = Workload(
        units=ceil_div(rows, rows_per_unit),
        units_per_task=ceil_div(COST_PER_TASK, rows_per_unit * cost),
        useful_threads=max(1, min(rows // rows_per_unit, rows * cost // COST_PER_THREAD)),
        flushes_subnormals=False,  # A subnormal logit may be the value of a cut.
    )
    recipe = recipe_of(Variant(kernel, storage, "where" in layouts, itemsize), target)
    return build_plan(recipe, workload, record_struct(Sizes).pack(*sizes) + table, [SLOTS[name] for name in layouts])
