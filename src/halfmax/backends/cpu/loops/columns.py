"""The tiling for inner and leading axes, where neighbouring rows are neighbours in memory."""

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.job import FIRST, OUT, SECOND
from halfmax.backends.cpu.loops.gathering import close_line, fetch_prior, gather_inputs, open_line
from halfmax.backends.cpu.loops.lanewise import Lanewise, finish_line
from halfmax.backends.cpu.loops.lines import Upcoming
from halfmax.backends.cpu.loops.operands import Line, Tile, address_of
from halfmax.backends.cpu.simd.jobs import Job
from halfmax.backends.cpu.simd.memory import stream

LINES_AHEAD = 2
"""The hardware's prefetcher needs a run-up on each line, so later lines are asked for by hand."""


class Columns(Lanewise):
    is_packed_along = False
    fetch = gather_inputs

    @kernel
    def line(job: Job, tile: Tile, position: int) -> Line:
        return open_line(job, tile, position)

    @kernel
    def line_length(job: Job, tile: Tile) -> int:
        return tile.rows

    @kernel
    def finish(job: Job, tile: Tile) -> None:
        for position in range(tile.length):
            fetch_prior(job, tile, position)
            finish_line(job, tile, position)
            close_line(job, tile, position)

    @kernel
    def ahead_of_peaks(job: Job, tile: Tile, position: int) -> Upcoming:
        near = _line_at(job, tile, 0, position + LINES_AHEAD)
        return Upcoming(near.first, near.second, None)

    @kernel
    def ahead_of_sums(job: Job, tile: Tile, position: int) -> Upcoming:
        """Exponentials leave time to ask for the next tile."""
        near = _line_at(job, tile, 0, position + LINES_AHEAD)
        far = (
            _line_at(job, tile, 0, position + tile.length) if job.is_long else _line_at(job, tile, tile.rows, position)
        )
        return Upcoming(far.first if job.op.has_peaks else near.first, near.second, near.out)

    @kernel
    def ahead_of_finish(job: Job, tile: Tile, position: int) -> Upcoming:
        return _line_at(job, tile, 0, position + LINES_AHEAD)


@kernel
def _line_at(job: Job, tile: Tile, row: int, position: int) -> Upcoming:
    return Upcoming(
        stream(job.first, address_of(job, tile, FIRST, row, position)),
        stream(job.second, address_of(job, tile, SECOND, row, position)),
        stream(job.out, address_of(job, tile, OUT, row, position)),
    )
