"""What all of the main kernel's files use: its compile-time constants, and its view of the records in `layout`."""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.grids import rounded_to_half
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.types import Lanes, Vec
from halfmax.backends.cpu.targets import Target
from halfmax.gaussians.cpu.layout import BLOCK_ROWS, Args, Blend, Box, Gaussian, Operands, Piece, Source


class Run(NamedTuple):
    """Limits on a run: the rows of a column whose values come by recurrence from one exponential."""

    sigmas: float
    """A run that starts farther than this above the peak is only this long, so that its error dies in the tail."""
    blocks: int
    """No run is longer, since rounding errors add up along it."""


NO_RUN = Run(0.0, 1)
"""An exponential for every block. float16 is too narrow for the recurrence."""


@kernel
def _unchanged(x: Vec) -> Vec:
    return x


class Config:
    def __init__(self, compute: str, target: Target) -> None:
        self.single = Storage("float32", 4)
        self.lanes, self.block = Lanes(target, 32), Lanes(target, 32, BLOCK_ROWS)
        self.width = self.lanes.width
        is_half = compute == "float16"
        self.narrow = rounded_to_half if is_half else _unchanged
        """Rounds to the compute format. It is applied after each operation on the unit-height Gaussian."""
        # The model's runs are shorter, since its errors are multiplied by the signal-to-noise ratio.
        self.model_run = NO_RUN if is_half else Run(sigmas=4.0, blocks=16)
        self.gradient_run = NO_RUN if is_half else Run(sigmas=5.0, blocks=32)


class Sample(NamedTuple):
    """A row of `rules.SAMPLES`."""

    x: float
    y: float
    laplacian: float
    share: float


class Image(NamedTuple):
    """The image that is being worked on: its index, and the addresses of all that belongs to it."""

    number: int
    boxes: int
    gaussians: int
    blends: int
    pieces: int
    weights: int
    redo_flag: int
    sources: int
    operands: Operands


args_at, operands_at, source_at, sample_at = map(record_reader, (Args, Operands, Source, Sample))
box_at, gaussian_at, blend_at, piece_at = map(record_reader, (Box, Gaussian, Blend, Piece))
