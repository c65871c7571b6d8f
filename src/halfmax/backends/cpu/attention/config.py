"""What the attention kernel knows at compile time."""

from halfmax.backends.cpu.attention.layout import Variant
from halfmax.backends.cpu.loops.config import MathConfig
from halfmax.backends.cpu.products import Products
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.types import Lanes
from halfmax.backends.cpu.targets import Target


class Config(MathConfig):
    def __init__(self, variant: Variant, target: Target) -> None:
        lanes = Lanes(target, variant.compute_bits)
        super().__init__(lanes, is_precise=variant.compute_bits == 64 or variant.query.itemsize > 2)
        self.chain = 32 if self.is_precise else 64
        """How many products are added up in a register. A longer chain would round too often for the bound."""
        self.query, self.key, self.value = (Products(lanes, each, self.chain) for each in variant[:3])
        self.bias, self.where, self.y = variant.bias, Storage("bool", 1), variant.query._replace(swapped=False)
        self.itemsize, self.vector_bytes, self.step = self.compute.itemsize, target.vector_bytes, self.bundle.width
        self.alignment = max(self.step, self.chain)
        self.statistics = Storage(f"float{8 * variant.statistics_itemsize}", variant.statistics_itemsize)
        self.may_overflow = variant.value.name != "float16"
        """Whether a sum of values can overflow the compute format."""
        self.has_softcap = True
        """For `capped`. Whether a call has one is decided at run time."""
