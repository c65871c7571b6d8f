"""What Python and the kernels agree on.

An image is cut into *bands* of rows and *strips* one vector wide; where they cross is a *piece*, whose rows the
kernels keep one after another. A *tile* is neighbouring pieces of a band. The pieces depend only on the image's
shape, and nothing is summed across tiles, so tiles and threads cannot change a bit.
"""

import struct
from typing import Any, NamedTuple

BAND_ROWS = 128
"""Bounds the serial float32 additions in one lane."""
BLOCK_ROWS = 2
"""The rows that the inner loops take at once. A piece has spare rows, so that a block can start at any row."""
MAX_TILE_COLUMNS = 2048

RENDER, CHI2, PULL_BACK = range(3)
"""The ops. The last takes a derivative by the model to derivatives by the Gaussians."""
PREPARE, TILES, GRADIENTS = 1, 2, 4
"""The steps of an op, as bits. Each needs the one before to be finished for the whole image."""
BAD_GAUSSIAN, BAD_NUMBER = range(2)
"""The words in which the kernel notes a fault."""

# A thread's scratch, as offsets in bytes: one piece of data, a tile of the model, and then a workspace.
MODEL_AT = (BAND_ROWS + BLOCK_ROWS) * 64
WORKSPACE_AT = MODEL_AT + (BAND_ROWS + BLOCK_ROWS) * MAX_TILE_COLUMNS * 4


class Share(NamedTuple):
    """One launch's part of a job. It follows the pool's header, and a `Job` follows it."""

    steps: int
    first_image: int
    workspace: int
    """The first image's workspace, or 0 if a unit is a whole image and uses its thread's scratch."""
    units_per_image: int
    gaussians_per_unit: int
    tiles_per_unit: int


class Job(NamedTuple):
    op: int
    gaussians: int
    height: int
    width: int
    bands: int
    strips: int
    tile_strips: int
    tiles_across: int
    piece_bytes: int
    # An image's workspace holds its boxes, and then these.
    table_at: int
    notes_at: int
    weights_at: int
    workspace_bytes: int
    integrates: int
    reach: float
    least_variance: float
    # The addresses of packed float64 arrays.
    samples: int
    faults: int
    flux: int
    mean: int
    cov: int
    origin: int
    background: int = 0
    value: int = 0
    d_flux: int = 0
    d_mean: int = 0
    d_cov: int = 0
    d_background: int = 0
    # Of packed float32 images.
    model: int = 0
    # Of a `Source` each.
    data: int = 0
    weights: int = 0


class Source(NamedTuple):
    """Images in any format, with strides in bytes."""

    reader: int
    address: int
    image_stride: int
    row_stride: int
    column_stride: int


class Box(NamedTuple):
    """The pixels that a Gaussian may reach. Right and bottom are one past the last."""

    left: int
    right: int
    top: int
    bottom: int


class Gaussian(NamedTuple):
    """With d = pixel - centre, z1 = per_x * dx and z2 = per_y * (dy - slope * dx) are in sigmas, and independent."""

    x: float
    y: float
    per_x: float
    slope: float
    per_y: float
    height: float
    """At unit flux."""
    flux: float
    decay: float
    """The relative change, from one block of rows to the next, in the ratio of a block's values to the last's."""


class Blend(NamedTuple):
    """A Gaussian's rows of `rules.SAMPLES`: one level, and perhaps the next, with the rest of the weight."""

    first: int
    finer: int
    end: int
    weight: float
    d_xx: float
    d_xy: float
    d_yy: float


class Note(NamedTuple):
    """A piece's rows from the first to the last that is not masked, and its sums."""

    top: int
    bottom: int
    chi2: float
    d_background: float


def packer(kind: Any) -> struct.Struct:
    return struct.Struct("".join("d" if each is float else "q" for each in kind.__annotations__.values()))


SHARE, JOB = packer(Share), packer(Job)
SHARE_BYTES, BOX_BYTES, GAUSSIAN_BYTES, NOTE_BYTES = (packer(each).size for each in (Share, Box, Gaussian, Note))
ENTRY_BYTES = GAUSSIAN_BYTES + packer(Blend).size
"""An entry of the table is a `Gaussian` and its `Blend`."""
