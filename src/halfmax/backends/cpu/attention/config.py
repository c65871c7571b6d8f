"""What the attention kernel knows at compile time."""

from halfmax.backends.cpu.attention.layout import BLOCK, Variant
from halfmax.backends.cpu.kernels.elementary import exp, precise_exp
from halfmax.backends.cpu.loops.config import MathConfig
from halfmax.backends.cpu.products import Products
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.types import Lanes
from halfmax.backends.cpu.targets import Target
from halfmax.core.coefficients import EXP2_MEDIUM


class Config(MathConfig):
    def __init__(self, variant: Variant, target: Target) -> None:
        lanes = Lanes(target, variant.compute_bits)
        is_narrow = variant.compute_bits == 32 and variant.query.itemsize == 2
        # The bound lets a weight's error grow with its score, so the rounding of log2(e) needs no correction.
        super().__init__(lanes, is_precise=False)
        self.exp = exp if is_narrow else precise_exp
        if variant.compute_bits == 32:
            self.exp2_coefficients = EXP2_MEDIUM  # type: ignore[assignment]
        self.bundle = lanes._replace(vectors=2)  # With four, the exponential's constants do not fit in registers.
        # `chain` is how many products one accumulator sums. With more, the rounding error would exceed the bound.
        self.key = Products(lanes, variant.key, chain=64 if is_narrow else 32)
        self.value = Products(lanes, variant.value, chain=64 if is_narrow else 16)
        self.query = variant.query
        self.bias, self.where, self.y = variant.bias, Storage("bool", 1), variant.query._replace(swapped=False)
        self.itemsize, self.vector_bytes, self.step = self.compute.itemsize, target.vector_bytes, self.bundle.width
        self.alignment = max(self.step, self.value.chain)
        self.section = BLOCK if is_narrow else BLOCK // 2
        """How many weighted values are added up, chain by chain, before a new sum is started."""
        self.statistics = Storage(f"float{8 * variant.statistics_itemsize}", variant.statistics_itemsize)
        self.may_overflow = variant.value.name != "float16"
        """Whether a sum of values can overflow the compute format."""
        self.has_softcap = True
        """For `capped`. Whether a call has one is decided at run time."""
