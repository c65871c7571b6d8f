"""The tiling for inner and leading axes, where neighbouring rows are neighbours in memory."""

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import method
from halfmax.backends.cpu.loops.config import Config
from halfmax.backends.cpu.loops.gathering import close_line, fetch_prior, gather_inputs, open_line
from halfmax.backends.cpu.loops.lanewise import Lanewise, finish_line
from halfmax.backends.cpu.loops.operands import Tile, Upcoming, upcoming_at

LINES_AHEAD = 2
"""The hardware's prefetcher starts only after a few misses on each line, so later lines are prefetched explicitly."""


class Columns(Lanewise):
    is_packed_along = False
    fetch, line = gather_inputs, open_line

    @method
    def line_length(config: Config, args: Args, tile: Tile) -> int:
        return tile.rows

    @method
    def finish(config: Config, args: Args, tile: Tile) -> None:
        for position in range(tile.length):
            fetch_prior(config, args, tile, position)
            finish_line(config, args, tile, position)
            close_line(config, args, tile, position)

    @method
    def ahead_of_maxima(config: Config, args: Args, tile: Tile, position: int) -> Upcoming:
        near = upcoming_at(config, args, tile, 0, position + LINES_AHEAD)
        return Upcoming(near.first, near.second, None)

    @method
    def ahead_of_sums(config: Config, args: Args, tile: Tile, position: int) -> Upcoming:
        """After a pass for the maxima this tile's first input is in the cache, so the next tile's is prefetched."""
        near = upcoming_at(config, args, tile, 0, position + LINES_AHEAD)
        row, further = (0, tile.length) if config.is_long else (tile.rows, 0)
        far = upcoming_at(config, args, tile, row, position + further)
        return Upcoming(far.first if config.op.has_max else near.first, near.second, near.out)

    @method
    def ahead_of_finish(config: Config, args: Args, tile: Tile, position: int) -> Upcoming:
        return upcoming_at(config, args, tile, 0, position + LINES_AHEAD)
