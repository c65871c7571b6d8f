"""The kernels' view of the records in `layout`."""

from typing import NamedTuple

from halfmax.backends.cpu.simd.records import record_reader
from halfmax.gaussians.cpu.layout import Args, Blend, Box, Gaussian, Operands, Piece, Source


class Sample(NamedTuple):
    """A row of `rules.SAMPLES`."""

    x: float
    y: float
    laplacian: float
    share: float


class Image(NamedTuple):
    """The image that is being worked on: its index, and the addresses of all that belongs to it."""

    number: int
    workspace: int
    redo_flag: int
    sources: int
    operands: Operands


args_at, operands_at, source_at, sample_at = map(record_reader, (Args, Operands, Source, Sample))
box_at, gaussian_at, blend_at, piece_at = map(record_reader, (Box, Gaussian, Blend, Piece))
