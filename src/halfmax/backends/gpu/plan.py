"""Turns the description of a call into the kernels to launch and their run-time numbers."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from halfmax.backends.gpu import tilings
from halfmax.backends.gpu.geometry import Geometry, geometry_of
from halfmax.backends.gpu.kernels import ops, score_gradient, scores, weighted
from halfmax.backends.gpu.loops import schedules as loops
from halfmax.backends.gpu.loops.job import Job, Numbers, Sizes
from halfmax.backends.gpu.spec import Operand, Spec, Variant, spec_of
from halfmax.backends.gpu.tilings import Demand
from halfmax.core.formats import FLOAT32, FLOAT64, Format
from halfmax.core.layouts import ceil_div
from halfmax.core.scalars import Scalars, temperature_fields

OPS: dict[str, Any] = {
    "softmax": ops.Softmax,
    "log_softmax": ops.LogSoftmax,
    "logsumexp": ops.LogSumExp,
    "softmax_backward": ops.SoftmaxBackward,
    "log_softmax_backward": ops.LogSoftmaxBackward,
    "log_softmax_gradient": ops.LogSoftmaxGradient,
    "logsumexp_gradient": ops.LogSumExpGradient,
    "weighted_logsumexp": weighted.WeightedLogSumExp,
    "weighted_log_magnitude": weighted.WeightedLogMagnitude,
    "weighted_sign": weighted.WeightedSign,
    "scores": scores.Scores,
    "scores_with_entropy": scores.ScoresWithEntropy,
    "scores_with_cross": scores.ScoresWithCross,
    "score_gradient": score_gradient.ScoreGradient,
}

_ITEMSIZES = {"bool": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "float64": 8, "int64": 8}


class Array(NamedTuple):
    """It has the rank of the one named "first", and broadcasts to it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, and not negative."""
    starts_aligned: bool


class Plan(NamedTuple):
    spec: Spec
    launches: tuple[tuple[Any, int], ...]
    """Each kernel, and its number of programs."""
    job: Job
    """Without its pointers."""
    compute: str
    scratch_size: int
    """In elements of the compute format."""

    @property
    def loop_shape(self) -> str:
        """Such as "whole rows" or "split columns"."""
        schedule = {"whole_rows": "whole", "streamed_rows": "streamed"}.get(self.launches[0][0].__name__, "split")
        return f"{schedule} {'rotated ' * self.spec.is_rotated}{'rows' if self.spec.is_contiguous else 'columns'}"


@lru_cache(maxsize=4096)
def make_plan(op: str, reduced: tuple[int, ...], arrays: tuple[Array, ...], scalars: Scalars) -> Plan:
    """For an input that is not empty. It comes first in `arrays`, and a result comes last."""
    strides = [[stride if size > 1 else 0 for size, stride in zip(a.shape, a.strides, strict=True)] for a in arrays]
    geometry = geometry_of(arrays[0].shape, strides, reduced)
    variant = _choose_variant(OPS[op], arrays, geometry, scalars)
    spec, length, rows = spec_of(variant), geometry.length, geometry.rows
    part_length = tilings.part_length(variant.cut, length, geometry.is_contiguous)

    tiles_across, parts = ceil_div(rows, spec.rows), ceil_div(length, part_length)
    across, along, outer = (tuple(axis.size for axis in axes) for axes in geometry)
    job = Job(
        pointers=(),
        strides=tuple(map(geometry.strides, range(len(arrays)))),
        sizes=Sizes(length, rows, tiles_across, parts, part_length, across, along, outer),
        numbers=_numbers(scalars, variant.compute, variant.is_precise),
        ignore_index=scalars.ignore_index,
    )
    units, scratch_size = tiles_across * math.prod(outer), 0
    if not spec.most_parts:
        launches = [(loops.whole_rows, units)]
    elif not spec.op.sum_count:
        launches = [(loops.finish_parts, units * parts)]
    elif tilings.is_streamed(variant.cut, parts, units, spec.finishes):
        launches = [(loops.streamed_rows, units)]
    else:
        launches = [
            (loops.summarize_parts, units * parts),
            (loops.finish_parts, units * parts if spec.finishes else units),
        ]
        scratch_size = units * spec.summary_fields * spec.rows * parts
    return Plan(spec, tuple(launches), job, variant.compute.name, scratch_size)


def _choose_variant(op: Any, arrays: tuple[Array, ...], geometry: Geometry, scalars: Scalars) -> Variant:
    is_double = any(each.dtype == "float64" for each in arrays) or not scalars.are_ordinary
    compute, itemsize = FLOAT64 if is_double else FLOAT32, _ITEMSIZES[arrays[0].dtype]
    is_precise = is_double or arrays[-1].dtype == "float32"
    demand = _demand_of(op, is_double, is_precise)
    is_contiguous, rows = geometry.is_contiguous, geometry.rows
    cut = tilings.cut_of(geometry.length, is_contiguous, itemsize, demand)
    grain = math.gcd(rows, *geometry.jumps(0)) if geometry.is_packed(0) else 1
    crew = tilings.crew_of(cut, is_contiguous, rows, grain, demand)

    vector = cut.slots * crew.abreast
    is_ragged = any(each % cut.slots for each in (geometry.length, *geometry.jumps(0)))
    is_rotated = is_ragged and cut.most_parts > 0 and arrays[0].starts_aligned

    def operand(index: int, array: Array) -> Operand:
        is_packed = geometry.is_packed(index)
        phases = zip(geometry.jumps(index), geometry.jumps(0), strict=False)
        is_in_step = not any((own - first * is_rotated) % vector for own, first in phases)
        # A rotated read takes whole vectors. Only those of up to 16 bytes are sure to lie in the array's own pages.
        is_readable = not is_rotated or array.name == "out" or _ITEMSIZES[array.dtype] <= itemsize
        is_aligned = is_packed and array.starts_aligned and is_in_step and is_readable
        return Operand(array.name, array.dtype, array.starts_aligned, is_packed, is_aligned)

    tuples = [*geometry, *(each for index in range(len(arrays)) for each in geometry.strides(index))]
    return Variant(
        op=op,
        compute=compute,
        is_precise=is_precise,
        operands=tuple(operand(*each) for each in enumerate(arrays)),
        is_contiguous=is_contiguous,
        cut=cut,
        crew=crew,
        has_whole_vectors=geometry.length % cut.slots == 0 and not is_rotated,
        is_rotated=is_rotated,
        scales=scalars.alpha != 1,
        blends=scalars.beta != 0,
        caps=scalars.softcap != 0,
        ranks=tuple(map(len, tuples)),
    )


def _demand_of(op: Any, is_double: bool, is_precise: bool) -> Demand:
    working, finishes = op.values_held * (4 if is_double else 2 if is_precise else 1), hasattr(op, "finish")
    held = working if is_double else op.values_held
    return Demand(held if finishes and op.sum_count else 0, working, finishes)


def _numbers(scalars: Scalars, compute: Format, is_precise: bool) -> Numbers:
    numbers = Numbers(
        alpha=scalars.alpha,
        beta=scalars.beta,
        softcap=scalars.softcap,
        per_softcap=1 / (scalars.softcap or 1),
        keep=scalars.keep,
        spread=scalars.spread,
        **temperature_fields(scalars.temperature, compute.itemsize, is_precise),
    )
    return Numbers(*np.array(numbers, compute.dtype).view(f"i{compute.itemsize}").tolist())
