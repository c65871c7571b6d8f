"""The order in which a unit's tiles are summed, merged and written."""

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.loops.config import Config, Summary
from halfmax.backends.cpu.loops.operands import Tile, lane_count, stretch, tile_at
from halfmax.backends.cpu.loops.row_scratch import load_part, load_summary, store_conclusion, store_part
from halfmax.backends.cpu.runtime.interface import CONCLUDE, FINISH, SUMMARIZE
from halfmax.backends.cpu.simd.lanes import spread_lane


@kernel
def run_unit(config: Config, args: Args, unit: Tile, stages: int, first_part: int, end_part: int) -> None:
    start, end = first_part * args.sizes.part_length, min(end_part * args.sizes.part_length, args.sizes.length)
    if not config.has_sums:
        if stages & FINISH:
            _conclude_tile(config, args, unit)
            _finish_blocks(config, args, unit, start, end)
            config.op.amend(config, args, stretch(unit, unit.rows, start, end - start))
    elif not config.is_long:  # One block a row, so every pass finds the tile still in the cache.
        config.tiling.fetch(config, args, unit)
        config.op.summarize(config, args, unit)
        _conclude_tile(config, args, unit)
        if config.has_out and stages & FINISH:
            config.finisher.finish(config, args, unit)
    else:
        if stages & SUMMARIZE and not config.op.skips(config, args, unit):
            _summarize_parts(config, args, unit, start, end)
        if stages & CONCLUDE:
            _conclude_parts(config, args, unit)
        if config.has_out and stages & FINISH:
            _finish_parts(config, args, unit, start, end)


@kernel
def _conclude_tile(config: Config, args: Args, tile: Tile) -> None:
    for lane in range(0, lane_count(config, args, tile), config.width):
        conclusion = config.op.conclude(config, args, tile, lane, load_summary(config, args, lane))
        if config.has_out:
            store_conclusion(config, args, lane, conclusion)


@kernel
def _summarize_parts(config: Config, args: Args, unit: Tile, start: int, end: int) -> None:
    """Merge the blocks' summaries into their parts' in order, so that tile size and thread count change no bit."""
    while start < end:
        tile = tile_at(config, args, unit, start, end, args.sizes.blocks_at_once)
        if config.overlaps and unit.is_earlier_due:
            for block in range(_blocks_in(config, tile)):
                _fetch_conclusions(config, args, unit, start // args.sizes.block + block, block)
        config.tiling.fetch(config, args, tile)
        config.op.summarize(config, args, tile)
        for block in range(_blocks_in(config, tile)):
            part, within = divmod(start, args.sizes.part_length)
            for lane in range(0, lane_count(config, args, unit), config.width):
                summary = load_summary(config, args, lane + block)
                summary = spread_lane(summary, 0) if config.is_split else summary
                if within:
                    summary = config.op.merge(config, args, _summary_of_part(config, args, unit, part, lane), summary)
                store_part(config, args, unit, part, lane, summary)
            start += args.sizes.block


@kernel
def _conclude_parts(config: Config, args: Args, unit: Tile) -> None:
    for lane in range(0, lane_count(config, args, unit), config.width):
        summary = _summary_of_part(config, args, unit, 0, lane)
        for part in range(1, args.sizes.parts):
            summary = config.op.merge(config, args, summary, _summary_of_part(config, args, unit, part, lane))
        conclusion = config.op.conclude(config, args, unit, lane, summary)
        if config.has_out:  # The conclusion goes after the last part's summary, where every thread can read it.
            store_part(config, args, unit, args.sizes.parts, lane, conclusion)


@kernel
def _finish_parts(config: Config, args: Args, unit: Tile, start: int, end: int) -> None:
    """Stored exponentials are relative to their own block's maximum, so with them each block is rescaled separately."""
    while start < end:
        stop = min(start + args.sizes.block, end) if config.keeps_terms else end
        _fetch_conclusions(config, args, unit, start // args.sizes.block, 0)
        _finish_blocks(config, args, unit, start, stop)
        start = stop


@kernel
def _finish_blocks(config: Config, args: Args, unit: Tile, start: int, end: int) -> None:
    while start < end:
        tile = tile_at(config, args, unit, start, end, args.sizes.blocks_at_once if config.is_folded else 1)
        config.finisher.fetch(config, args, tile)
        config.finisher.finish(config, args, tile)
        start += args.sizes.block * _blocks_in(config, tile)


@kernel
def _fetch_conclusions(config: Config, args: Args, unit: Tile, part: int, block: int) -> None:
    for lane in range(0, lane_count(config, args, unit), config.width):
        conclusion = load_part(config, args, config.op.conclusion, unit, args.sizes.parts, lane)
        if config.keeps_terms:
            conclusion = config.op.for_part(config, args, conclusion, _summary_of_part(config, args, unit, part, lane))
        store_conclusion(config, args, lane + block, conclusion)


@kernel
def _blocks_in(config: Config, tile: Tile) -> int:
    return tile.rows if config.is_split else 1


@kernel
def _summary_of_part(config: Config, args: Args, unit: Tile, part: int, lane: int) -> Summary:
    return load_part(config, args, config.summary, unit, part, lane)
