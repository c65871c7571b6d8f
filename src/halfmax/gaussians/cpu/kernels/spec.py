"""Variants, spelled out as the constants and functions that kernels read."""

from dataclasses import dataclass
from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel
from halfmax.backends.cpu.simd.arithmetic import fma
from halfmax.backends.cpu.simd.grids import rounded_to_half
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.types import Lanes, Vec
from halfmax.backends.cpu.targets import Target
from halfmax.core import coefficients
from halfmax.gaussians.cpu.job import BLOCK_ROWS

SINGLE = Storage("float32", 4)


@kernel
def unchanged(x: Vec) -> Vec:
    return x


@dataclass(frozen=True)
class BaseTwo:
    """What `precise_exp` reads from a job, here for 2**x in float32."""

    lanes: Lanes
    rate = per_rate = 1.0
    rate_error = 0.0
    bias = 127.0
    rounder = 1.5 * 2.0**23
    exact_fma = fma  # A product with 1 is exact on every target.
    exp2_coefficients = coefficients.EXP2_SINGLE


class Run(NamedTuple):
    """How far down a column values may follow from one exponential."""

    sigmas: float
    """The length of a run that starts farther than this before the peak, to which it must not carry its error."""
    blocks: int
    """Rounding errors add up along a run."""


NO_RUN = Run(0.0, 1)
"""float16 has no bits to spare."""


class MixturesSpec:
    def __init__(self, compute: str, target: Target) -> None:
        self.single = SINGLE
        self.lanes = Lanes(target, 32)
        self.block = self.lanes._replace(vectors=BLOCK_ROWS)
        self.width = self.lanes.width
        self.base_two = BaseTwo(self.lanes)
        is_half = compute == "float16"
        self.narrow = rounded_to_half if is_half else unchanged
        """Follows each operation on the unit-height shape."""
        # An error in the model counts times the signal-to-noise ratio, and one in a derivative does not.
        self.model_run = NO_RUN if is_half else Run(sigmas=4.0, blocks=16)
        self.gradient_run = NO_RUN if is_half else Run(sigmas=5.0, blocks=32)


class ReaderSpec:
    def __init__(self, storage: Storage, target: Target) -> None:
        self.single, self.storage, self.itemsize = SINGLE, storage, storage.itemsize
        fits_single = self.itemsize < 4 or self.storage.name == "float32"
        self.lanes = Lanes(target, 32 if fits_single else 64)
        self.width, self.strip = self.lanes.width, Lanes(target, 32).width
