"""What a row kernel knows at compile time. A branch on `config` is removed before it is typed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from halfmax.backends.cpu.simd.arithmetic import fma
from halfmax.backends.cpu.simd.codes import MINUS_INFINITY
from halfmax.backends.cpu.simd.compensated import Compensated, product_error, split_fma
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.tuples import Several
from halfmax.backends.cpu.simd.types import Lanes, Vec
from halfmax.backends.cpu.variant import FIRST, MASK, PER_ROW, Variant
from halfmax.core import coefficients
from halfmax.core.formats import FLOAT32, FLOAT64


class Summary(NamedTuple):
    """The online-softmax state of a stretch of a row. Two summaries merge into that of both stretches."""

    row_max: Vec
    scale: Vec
    """For kernels that scale their terms to keep a sum in range, the scale that they chose."""
    max_terms: Any
    """The terms that were left out of the sums: see `RowKernel.omitted_terms`."""
    sums: Any
    """A `Compensated` for each of the kernel's terms."""


class Operand(NamedTuple):
    slot: int
    storage: Storage | None

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize if self.storage else 0

    @property
    def is_given(self) -> bool:
        return self.storage is not None


@dataclass(frozen=True)
class Operands:
    """A call's operands, as attributes with their declared names. One that the call lacks has no storage."""

    names: tuple[str, ...]
    storages: tuple[Storage | None, ...]

    def __getattr__(self, name: str) -> Operand:
        if name.startswith("_"):
            raise AttributeError(name)
        slot = self.names.index(name) if name in self.names else None
        return Operand(FIRST, None) if slot is None else Operand(slot, self.storages[slot])


class MathConfig:
    """The compute format and the target, which is all that the elementary functions need."""

    def __init__(self, lanes: Lanes, is_precise: bool) -> None:
        compute = FLOAT32 if lanes.bits == 32 else FLOAT64
        self.lanes, self.bundle, self.width = lanes, lanes._replace(vectors=4), lanes.width
        self.compute, self.largest = Storage(compute.name, compute.itemsize), compute.largest
        self.exponent_bias = 1.0 - compute.min_exponent
        self.rounder = 1.5 * 2.0 ** (compute.precision - 1)
        """Adding it rounds to a whole number, and leaves that number in the lowest bits."""
        self.is_precise = is_precise
        """False for 16-bit results, which allow a shorter exponential and fewer compensated additions."""
        self.exact_fma = fma if lanes.target.has_fma else split_fma
        self.product_error = fma if lanes.target.has_fma else product_error
        self.exp2_coefficients = coefficients.EXP2_SINGLE if compute is FLOAT32 else coefficients.EXP2_DOUBLE
        self.expm1_coefficients = self.exp2_coefficients[1:]
        self.log_coefficients = coefficients.LOG_SINGLE if compute is FLOAT32 else coefficients.LOG_DOUBLE


class Config(MathConfig):
    """`op` is a `RowKernel` class. `tiling` is the class that sums a tile, and `finisher` the one that writes it."""

    def __init__(self, variant: Variant, op: Any, tiling: Any, finisher: Any) -> None:
        inputs = [each for each in variant.storages[:MASK] if each]
        self.first, self.second, self.third, self.mask, self.out = variant.storages[:PER_ROW]
        is_precise = variant.itemsize == 8 or (op.is_precise and variant.result_itemsize > 2)
        super().__init__(Lanes(variant.target, 8 * variant.itemsize), is_precise)
        self.op, self.tiling, self.finisher = op, tiling, finisher
        self.flag_storage = Storage("bool", 1)
        # Clear `is_broadcast`: kernels use these storages to load from scratch, where each row has its own value.
        in_scratch = tuple(each and each._replace(is_broadcast=False) for each in variant.storages)
        self.operands = Operands(variant.names, in_scratch)
        self.itemsizes = tuple(each.itemsize if each else 0 for each in variant.storages[:PER_ROW])
        self.gathered, self.gathers = variant.gathered, any(variant.gathered)
        self.is_long, self.is_folded, self.is_split = variant.is_long, variant.is_folded, variant.is_split
        self.has_sums, self.keeps_terms, self.has_out = variant.has_sums, variant.keeps_terms, self.out is not None
        self.has_alpha, self.has_beta, self.has_softcap = variant.has_alpha, variant.has_beta, variant.has_softcap
        self.overlaps = op.overlaps and variant.tiling != "transposed" and not self.gathers
        self.may_overflow = any(each.name != "float16" for each in inputs)
        """Whether a sum of the inputs, or of their products, can overflow the compute format."""
        self.has_bias, self.scales_bias = "bias" in variant.names, variant.scales_bias
        self.scales_bias_exactly = variant.itemsize == 8 and variant.target.has_fma
        """Whether one FMA adds the bias times any temperature."""
        has_codes = inputs[0].name in MINUS_INFINITY and not (inputs[0].swapped or inputs[0].is_broadcast)
        self.compares_codes = has_codes and op.key_is_input and not (self.mask or self.has_softcap or self.has_bias)
        """Whether a row's maximum can be found by comparing the first input's bits as integers."""
        self.plain_terms = op.plain_terms if is_precise else 16

        # The shapes of the records that the loops keep in scratch, for `load_record`.
        self.terms, self.sums = Several(Vec, op.sum_count), Several(Compensated, op.sum_count)
        self.max_terms = Several(Vec, op.omitted_terms)
        self.summary = Summary(Vec, Vec, self.max_terms, self.sums)
