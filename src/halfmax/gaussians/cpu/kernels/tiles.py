"""What each op does with a tile.

A piece's *weights* end up as the derivative by the model at each pixel. In chi-square they are first its ierr.
"""

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import fma, maximum, minimum, splat, where
from halfmax.backends.cpu.simd.grids import sum_of_lanes
from halfmax.backends.cpu.simd.lanes import all_true
from halfmax.backends.cpu.simd.memory import load, store, stream
from halfmax.backends.cpu.simd.records import write_record
from halfmax.backends.cpu.simd.system import call_address
from halfmax.gaussians.cpu.job import BAD_NUMBER, BAND_ROWS, BLOCK_ROWS, MODEL_AT, PULL_BACK, RENDER, Job, Note
from halfmax.gaussians.cpu.kernels.model import Tile, paint
from halfmax.gaussians.cpu.kernels.records import Image, Spec, note_at, note_fault, source_at
from halfmax.gaussians.rules import MAX_IERR


@kernel
def do_tile(spec: Spec, job: Job, image: Image, number: int, scratch: int) -> None:
    band, across = divmod(number, job.tiles_across)
    first = across * job.tile_strips
    tile = Tile(band, first, min(first + job.tile_strips, job.strips), scratch + MODEL_AT)
    top = band * BAND_ROWS
    rows = min(BAND_ROWS, job.height - top)
    live_rows = rows
    if job.op != RENDER:
        live_rows = 0
        for strip in range(first, tile.end_strip):
            live_rows += _fetch_weights(spec, job, image, band, strip, rows)
    if (job.op == PULL_BACK) | (live_rows == 0):
        return
    _clear(spec, tile.model, (tile.end_strip - first) * job.piece_bytes // (4 * spec.width))
    paint(spec, job, image, tile)
    for strip in range(first, tile.end_strip):
        model = tile.model + (strip - first) * job.piece_bytes
        if job.op == RENDER:
            _deliver(spec, job, image, strip, top, rows, model)
        else:
            _compare(spec, job, image, band, strip, model, scratch)


@kernel
def weights_address(job: Job, image: Image, piece: int) -> int:
    return image.workspace + job.weights_at + piece * job.piece_bytes


@kernel
def _fetch_weights(spec: Spec, job: Job, image: Image, band: int, strip: int, rows: int) -> int:
    """Returns how many rows are left once the masked ones at either end are dropped."""
    piece, top = band * job.strips + strip, band * BAND_ROWS
    weights = weights_address(job, image, piece)
    _read(spec, job, job.weights, image.number, strip, top, rows, 0, weights)
    _clear(spec, weights + 4 * spec.width * rows, BLOCK_ROWS - 1)
    first, end = 0, rows
    while first < end and _is_masked(spec, weights, first):
        first += 1
    while first < end and _is_masked(spec, weights, end - 1):
        end -= 1
    write_record(image.workspace + job.notes_at, piece, Note(top + first, top + end, 0.0, 0.0))
    return end - first


@kernel
def _compare(spec: Spec, job: Job, image: Image, band: int, strip: int, model_at: int, scratch: int) -> None:
    piece, notes = band * job.strips + strip, image.workspace + job.notes_at
    top, bottom = note_at(notes, piece).top, note_at(notes, piece).bottom
    _read(spec, job, job.data, image.number, strip, top, bottom - top, job.background + 8 * image.number, scratch)
    skipped = 4 * spec.width * (top - band * BAND_ROWS)
    data, model = stream(spec.single, scratch), stream(spec.single, model_at + skipped)
    weights = stream(spec.single, weights_address(job, image, piece) + skipped)
    chi2 = d_background = least = most = splat(spec.lanes, 0.0)
    for row in range(bottom - top):
        at = row * spec.width
        ierr = load(spec.lanes, weights, at, spec.width)
        difference = load(spec.lanes, data, at, spec.width) - load(spec.lanes, model, at, spec.width)
        residual = where(ierr == 0.0, 0.0, ierr * difference)
        d_model = residual * ierr * -2.0
        store(weights, at, spec.width, d_model)
        chi2, d_background = fma(residual, residual, chi2), d_background + d_model
        least, most = minimum(ierr, least), maximum(ierr, most)
    write_record(notes, piece, Note(top, bottom, sum_of_lanes(chi2), sum_of_lanes(d_background)))
    if not all_true((least == 0.0) & (most < MAX_IERR)):
        note_fault(job, BAD_NUMBER)


@kernel
def _deliver(spec: Spec, job: Job, image: Image, strip: int, top: int, rows: int, model_at: int) -> None:
    model, result = stream(spec.single, model_at), stream(spec.single, job.model)
    width, left = job.width, strip * spec.width
    corner, columns = (image.number * job.height + top) * width + left, min(spec.width, width - left)
    for row in range(rows):
        store(result, corner + row * width, columns, load(spec.lanes, model, row * spec.width, spec.width))


@kernel
def _read(spec: Spec, job: Job, at: int, image: int, strip: int, top: int, rows: int, offset: int, to: int) -> None:
    source, left = source_at(at, 0), strip * spec.width
    corner = source.address + image * source.image_stride + top * source.row_stride + left * source.column_stride
    call_address(source.reader, at, corner, rows, min(spec.width, job.width - left), offset, to)


@kernel
def _is_masked(spec: Spec, weights: int, row: int) -> bool:
    return all_true(load(spec.lanes, stream(spec.single, weights), row * spec.width, spec.width) == 0.0)


@kernel
def _clear(spec: Spec, address: int, rows: int) -> None:
    for row in range(rows):
        store(stream(spec.single, address), row * spec.width, spec.width, splat(spec.lanes, 0.0))
