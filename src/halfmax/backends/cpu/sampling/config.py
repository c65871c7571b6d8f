"""What the sampling kernels know at compile time."""

import importlib
from typing import Any

from halfmax.backends.cpu.loops.config import MathConfig
from halfmax.backends.cpu.sampling.layout import Variant
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.types import Lanes
from halfmax.backends.cpu.targets import Target
from halfmax.core.coefficients import EXP2_MEDIUM

BUNDLES_PER_BLOCK = 8


class Config(MathConfig):
    def __init__(self, variant: Variant, target: Target) -> None:
        super().__init__(Lanes(target, 8 * variant.itemsize), is_precise=True)
        self.weight_coefficients = EXP2_MEDIUM if variant.itemsize == 4 else self.exp2_coefficients
        """A draw needs its masses only to 2**-20."""
        self.x, self.has_mask = variant.x, variant.has_mask
        self.mask = Storage("bool", 1, is_paired=variant.x.is_paired) if variant.has_mask else None
        self.bundle_width = self.bundle.width
        self.block_length = BUNDLES_PER_BLOCK * self.bundle.width
        self.int32, self.int64 = Storage("int32", 4), Storage("int64", 8)
        self.float32, self.float64 = Storage("float32", 4), Storage("float64", 8)


def build(variant: Variant, target: Target) -> tuple[list[Any], Config]:
    return [importlib.import_module(f"{__package__}.{variant.kernel}").work], Config(variant, target)
