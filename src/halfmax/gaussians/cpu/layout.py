"""The records and memory layout that Python and the kernels share.

An image is cut into horizontal *bands* and vertical *strips*, each strip one SIMD vector wide. A *piece* is where
a band and a strip cross, and its rows are stored contiguously. A *tile* is a run of pieces in one band. Pieces depend
only on the image's shape and no float32 sum crosses tiles, so results do not depend on the tiles or the threads.
"""

from typing import NamedTuple

BAND_ROWS = 128
"""A band's height. It limits the serial float32 additions in one lane, and so their rounding error."""
BLOCK_ROWS = 2
"""The rows that the inner loops take at once. Pieces are padded, so that a block can start at their last row."""
MAX_TILE_COLUMNS = 2048

RENDER, CHI2, PULL_BACK = range(3)
"""The modes. PULL_BACK turns the derivative by each pixel of the model into derivatives by the Gaussians."""
PREPARE, TILES, GRADIENTS = 1, 2, 4
"""The steps, as bits. Each needs the one before to be finished for the whole image."""

# A thread's scratch, as offsets in bytes: one piece of data, one tile of the model, and then an image's workspace.
MODEL_AT = (BAND_ROWS + BLOCK_ROWS) * 64
WORKSPACE_AT = MODEL_AT + (BAND_ROWS + BLOCK_ROWS) * MAX_TILE_COLUMNS * 4


class Args(NamedTuple):
    mode: int
    gaussians: int
    height: int
    width: int
    bands: int
    strips: int
    tile_strips: int
    tiles_across: int
    piece_bytes: int
    # An image's workspace is five arrays: of `Box`, `Gaussian`, `Blend`, `Piece`, and each piece's weights.
    gaussians_at: int
    blends_at: int
    pieces_at: int
    weights_at: int
    workspace_bytes: int
    integrates: int
    reach: float
    min_variance: float
    steps: int = 0
    units_per_image: int = 1
    uses_scratch: int = 1
    """Whether one thread does all of an image's steps, and so can keep the workspace in its own scratch."""


class Operands(NamedTuple):
    """Addresses, by slot. The arrays are contiguous float64 unless noted."""

    flags: int
    """int64: first whether any Gaussian is invalid, and then for each image whether `units` must redo it."""
    workspaces: int
    samples: int
    flux: int
    mean: int
    cov: int
    origin: int
    background: int
    data: int
    """This and `weights` may have any dtype and strides, which a `Source` gives."""
    weights: int
    value: int
    d_flux: int
    d_mean: int
    d_cov: int
    d_background: int
    model: int
    """float32."""


class Source(NamedTuple):
    """How to read images of any dtype and strides. The launch's scalars are the first image's index and these."""

    reader: int
    """The address of `read_piece`, compiled for the dtype."""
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
    """In whitened form: with d = pixel - (x, y), the exponent is -(z1**2 + z2**2) / 2.

    Here z1 = inv_sigma_x * dx and z2 = inv_sigma_y * (dy - slope * dx), where sigma_y is that at a fixed x.
    """

    x: float
    y: float
    inv_sigma_x: float
    slope: float
    inv_sigma_y: float
    unit_peak: float
    """The central value at unit flux."""
    flux: float
    decay: float
    """expm1(-(BLOCK_ROWS * inv_sigma_y)**2). The ratio of successive blocks' values changes by 1 + decay each time."""


class Blend(NamedTuple):
    """Which rows of `rules.SAMPLES` a Gaussian uses: first:finer with `weight`, and finer:end with 1 - weight."""

    first: int
    finer: int
    end: int
    weight: float
    # The weight's derivatives by the covariance.
    d_xx: float
    d_xy: float
    d_yy: float


class Piece(NamedTuple):
    """A piece's rows, without the fully masked ones at either end, and its contributions to the image's results."""

    top: int
    bottom: int
    chi2: float
    d_background: float
    max_ierr: float
