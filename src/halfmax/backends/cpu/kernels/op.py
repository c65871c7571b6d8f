"""What an op is made of. Its kernels take `job` in place of `self`."""

from typing import Any

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.loops.operands import Tile, store_per_row
from halfmax.backends.cpu.loops.tables import Summary, note_conclusion
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.types import Vec


class Op:
    """Its kind of statistics, from `statistics`, supplies `summarize`, `term` and `merge`. The op itself adds:

    - `conclude(job, summary, upstream)`, which gives a `conclusion`: the few numbers that a row's result needs;
    - `finish(job, conclusion, first, second)`, which gives an element's result, unless the op `reduces`.
    """

    sums = True
    reduces = False
    has_peaks = False
    """Whether a pass for the largest `level` comes before the sum."""
    omits_top = False
    """Whether the largest term stays out of the sum, so that the rest cannot round away beside it."""
    prefetches = True
    """Whether its arithmetic leaves time to ask for memory ahead. If not, the hardware mostly does better alone."""
    overlaps = False
    """Whether it pays to finish one tile while the next is summed."""
    padding = 0.0
    """Read in place of a first input that is masked."""
    left_out = 0.0
    """Written where the mask is false."""
    components: tuple[type["Op"], ...] = ()
    """The ops whose summaries, in this order, make up this one's. They are `job.first_component` and so on."""
    summary: type = Summary
    conclusion: type = Summary
    schedule: Any = None
    """In place of the usual ones."""

    @kernel
    def deliver(job: Job, tile: Tile, lane: int, conclusion: Any) -> None:
        note_conclusion(job, lane, conclusion)

    @kernel
    def for_part(job: Job, conclusion: Any, summary: Any) -> Any:
        """The conclusion with which to finish the terms that were kept from a part with this summary."""
        return conclusion


class Reduction(Op):
    """Its conclusion is its result."""

    reduces = True

    @kernel
    def deliver(job: Job, tile: Tile, lane: int, result: Vec) -> None:
        store_per_row(job, tile, lane, job.result, result)
