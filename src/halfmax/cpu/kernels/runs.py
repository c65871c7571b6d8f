"""The inner loops: lane-wise passes over the packed elements of a line."""

from typing import Any

from halfmax.cpu.compiler.functions import kernel
from halfmax.cpu.kernels.exact import add_to_wide
from halfmax.cpu.kernels.operands import Line
from halfmax.cpu.vectors.arithmetic import fma, maximum, splat, where
from halfmax.cpu.vectors.jobs import Job
from halfmax.cpu.vectors.lanes import first_lanes
from halfmax.cpu.vectors.memory import CACHE_LINE, load, load_flags, prefetch, store
from halfmax.cpu.vectors.types import Stream, Vec


@kernel
def read(job: Job, line: Line, index: int, count: int) -> tuple[Vec, Vec]:
    """Both inputs, with the op's padding in place of what is masked or past `count`."""
    counted = first_lanes(job.lanes, count) & load_flags(job.lanes, line.mask, index, count)
    first, second = load(job.lanes, line.first, index, count), load(job.lanes, line.second, index, count)
    return where(counted, first, job.op.padding), where(counted, second, 0.0)


@kernel
def write(job: Job, line: Line, index: int, count: int, result: Vec) -> None:
    result = where(load_flags(job.lanes, line.mask, index, count), result, job.op.left_out)
    if job.scales and line.is_final:
        result *= job.alpha
    if job.blends and line.is_final:
        result = fma(load(job.lanes, line.out, index, count), job.beta, result)
    store(line.out, index, count, result)


@kernel
def run_peak(job: Job, line: Line, length: int) -> Vec:
    """The largest of each lane. NaN is skipped here, and reaches the result through the sum."""
    width = job.width
    a = b = c = d = splat(job.lanes, job.op.padding)
    index = 0
    while index + 4 * width <= length:
        a = maximum(read(job, line, index, width)[0], a)
        b = maximum(read(job, line, index + width, width)[0], b)
        c = maximum(read(job, line, index + 2 * width, width)[0], c)
        d = maximum(read(job, line, index + 3 * width, width)[0], d)
        index += 4 * width
    while index < length:
        a = maximum(read(job, line, index, min(width, length - index))[0], a)
        index += width
    return maximum(maximum(a, b), maximum(c, d))


@kernel
def run_sum(
    job: Job, line: Line, length: int, scale: Any, kept: Stream, upcoming: tuple[int, int, int]
) -> tuple[Vec, Vec, Vec]:
    """The wide sum of each lane's terms, and its count of omitted maxima.

    This is the pass with the most arithmetic, so it also fetches the `upcoming` inputs and result.
    """
    width = job.width
    high = low = ties = splat(job.lanes, 0.0)
    index = 0
    while index + 4 * width <= length:
        if line.is_final:
            _prefetch_four_vectors(job, upcoming[0], index, job.itemsizes[0])
            _prefetch_four_vectors(job, upcoming[1], index, job.itemsizes[1])
            _prefetch_four_vectors(job, upcoming[2], index, 0 if job.reduces else job.itemsizes[3])
        a, a_ties = _term(job, line, index, width, scale, kept)
        b, b_ties = _term(job, line, index + width, width, scale, kept)
        c, c_ties = _term(job, line, index + 2 * width, width, scale, kept)
        d, d_ties = _term(job, line, index + 3 * width, width, scale, kept)
        high, low = _accumulate(job, high, low, (a + b) + (c + d))
        ties += (a_ties + b_ties) + (c_ties + d_ties)
        index += 4 * width
    while index < length:
        a, a_ties = _term(job, line, index, min(width, length - index), scale, kept)
        high, low = _accumulate(job, high, low, a)
        ties += a_ties
        index += width
    return high, low, ties


@kernel
def run_finish(job: Job, line: Line, length: int, row: Any, kept: Stream) -> None:
    width, index = job.width, 0
    while index + 2 * width <= length:
        a, b = (
            _result(job, line, index, width, row, kept),
            _result(job, line, index + width, width, row, kept),
        )
        write(job, line, index, width, a)
        write(job, line, index + width, width, b)
        index += 2 * width
    while index < length:
        count = min(width, length - index)
        write(job, line, index, count, _result(job, line, index, count, row, kept))
        index += width


@kernel
def _term(job: Job, line: Line, index: int, count: int, scale: Any, kept: Stream) -> tuple[Vec, Vec]:
    first, second = read(job, line, index, count)
    term, ties = job.op.term(job, scale, first, second)
    if job.keeps_terms:
        store(kept, index, job.width, term)
    return term, ties


@kernel
def _result(job: Job, line: Line, index: int, count: int, row: Any, kept: Stream) -> Vec:
    second = load(job.lanes, kept, index, job.width) if job.keeps_terms else load(job.lanes, line.second, index, count)
    return job.op.finish(job, row, load(job.lanes, line.first, index, count), second)


@kernel
def _accumulate(job: Job, high: Vec, low: Vec, term: Vec) -> tuple[Vec, Vec]:
    return add_to_wide(high, low, term) if job.is_precise else (high + term, low)


@kernel
def _prefetch_four_vectors(job: Job, address: int, index: int, itemsize: int) -> None:
    size, address = 4 * job.width * itemsize, address + index * itemsize
    if size > 0:
        prefetch(address)
    if size > CACHE_LINE:
        prefetch(address + CACHE_LINE)
    if size > 2 * CACHE_LINE:
        prefetch(address + 2 * CACHE_LINE)
        prefetch(address + 3 * CACHE_LINE)
