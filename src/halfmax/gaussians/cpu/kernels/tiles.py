"""Draws a tile of the model, and stores it or compares it with the data.

A piece's *weights* end up as the derivative by the model at each pixel. In chi-square they are first its ierr.
"""

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import fma, maximum, minimum, splat, where
from halfmax.backends.cpu.simd.grids import sum_of_lanes
from halfmax.backends.cpu.simd.lanes import all_true
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.records import write_record
from halfmax.backends.cpu.simd.system import call_address, write_word
from halfmax.gaussians.cpu.kernels.config import Config, Image, piece_at, source_at
from halfmax.gaussians.cpu.kernels.model import Tile, draw
from halfmax.gaussians.cpu.layout import BAND_ROWS, BLOCK_ROWS, MODEL_AT, PULL_BACK, RENDER, Args, Piece

WEIGHTS_SOURCE, DATA_SOURCE = range(2)
"""The order of the `Source` records."""


@kernel
def do_tile(config: Config, args: Args, image: Image, number: int, scratch: int) -> None:
    band, across = divmod(number, args.tiles_across)
    first = across * args.tile_strips
    tile = Tile(band, first, min(first + args.tile_strips, args.strips), scratch + MODEL_AT)
    top = band * BAND_ROWS
    rows = min(BAND_ROWS, args.height - top)
    live_rows = rows
    if args.mode != RENDER:
        live_rows = 0
        for strip in range(first, tile.end_strip):
            live_rows += _fetch_weights(config, args, image, band, strip, rows)
    if (args.mode == PULL_BACK) | (live_rows == 0):
        return
    _clear(config, tile.model, (tile.end_strip - first) * args.piece_bytes // (4 * config.width))
    draw(config, args, image, tile)
    for strip in range(first, tile.end_strip):
        model = tile.model + (strip - first) * args.piece_bytes
        if args.mode == RENDER:
            _store_model(config, args, image, strip, top, rows, model)
        else:
            _compare(config, args, image, band, strip, model, scratch)


@kernel
def _fetch_weights(config: Config, args: Args, image: Image, band: int, strip: int, rows: int) -> int:
    """Returns how many rows are left once the masked ones at either end are dropped."""
    piece, top = band * args.strips + strip, band * BAND_ROWS
    weights = image.weights + piece * args.piece_bytes
    has_underflow = _read(config, args, image, WEIGHTS_SOURCE, strip, top, rows, weights)
    if has_underflow:
        write_word(image.redo_flag, 1)
    _clear(config, weights + 4 * config.width * rows, BLOCK_ROWS - 1)
    first, end = 0, rows
    while first < end and _is_masked(config, weights, first):
        first += 1
    while first < end and _is_masked(config, weights, end - 1):
        end -= 1
    write_record(image.pieces, piece, Piece(top + first, top + end, 0.0, 0.0, 0.0))
    return end - first


@kernel
def _compare(config: Config, args: Args, image: Image, band: int, strip: int, model_at: int, scratch: int) -> None:
    piece = band * args.strips + strip
    top, bottom = piece_at(image.pieces, piece).top, piece_at(image.pieces, piece).bottom
    _read(config, args, image, DATA_SOURCE, strip, top, bottom - top, scratch)
    skipped = 4 * config.width * (top - band * BAND_ROWS)
    data, model = stream(config.single, scratch), stream(config.single, model_at + skipped)
    weights = stream(config.single, image.weights + piece * args.piece_bytes + skipped)
    chi2 = d_background = min_ierr = max_ierr = splat(config.lanes, 0.0)
    for row in range(bottom - top):
        at = row * config.width
        ierr = load(config.lanes, weights, at, config.width)
        difference = load(config.lanes, data, at, config.width) - load(config.lanes, model, at, config.width)
        residual = where(ierr == 0.0, 0.0, ierr * difference)
        d_model = residual * ierr * -2.0
        store(weights, at, config.width, d_model)
        chi2, d_background = fma(residual, residual, chi2), d_background + d_model
        min_ierr, max_ierr = minimum(ierr, min_ierr), maximum(ierr, max_ierr)
    # The sum of the lanes' maxima is a close enough bound on the largest, and is quicker to find.
    sums = Piece(top, bottom, sum_of_lanes(chi2), sum_of_lanes(d_background), sum_of_lanes(max_ierr))
    write_record(image.pieces, piece, sums)
    if not all_true(min_ierr == 0.0):
        write_word(image.redo_flag, 1)


@kernel
def _store_model(config: Config, args: Args, image: Image, strip: int, top: int, rows: int, model_at: int) -> None:
    model, result = stream(config.single, model_at), stream(config.single, image.operands.model)
    width, left = args.width, strip * config.width
    corner, columns = (image.number * args.height + top) * width + left, min(config.width, width - left)
    for row in range(rows):
        store(result, corner + row * width, columns, load(config.lanes, model, row * config.width, config.width))


@kernel
def _read(config: Config, args: Args, image: Image, which: int, strip: int, top: int, rows: int, to: int) -> int:
    """Call `read_piece` on a piece of the weights, or of the data minus the background."""
    source, left, is_data = source_at(image.sources, which), strip * config.width, which == DATA_SOURCE
    start = (image.operands.data if is_data else image.operands.weights) + image.number * source.image_stride
    corner = start + top * source.row_stride + left * source.column_stride
    columns = min(config.width, args.width - left)
    offset = image.operands.background + 8 * image.number if is_data else 0
    return call_address(source.reader, corner, source.row_stride, source.column_stride, rows, columns, offset, to)


@kernel
def _is_masked(config: Config, weights: int, row: int) -> bool:
    return all_true(load(config.lanes, stream(config.single, weights), row * config.width, config.width) == 0.0)


@kernel
def _clear(config: Config, address: int, rows: int) -> None:
    for row in range(rows):
        store(stream(config.single, address), row * config.width, config.width, splat(config.lanes, 0.0))
