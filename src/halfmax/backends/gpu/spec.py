"""A variant is all that a kernel is compiled for. Its spec spells that out, as the constants that kernels read."""

import hashlib
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import triton.language as tl

from halfmax.backends.gpu.tilings import Crew, Cut
from halfmax.core import coefficients
from halfmax.core.formats import FLOAT32, Format
from halfmax.core.scalars import LN2_HIGH, LN2_LOW, LOG2_E, NEAR_ZERO


class Operand(NamedTuple):
    name: str
    dtype: str
    starts_aligned: bool
    is_packed: bool
    """Whether it has side by side the elements that the first operand has."""
    is_aligned: bool
    """Whether its vectors also start where those of an aligned array would, or if rotated, the first operand's."""


class Variant(NamedTuple):
    op: Any
    compute: Format
    is_precise: bool
    """Whether the result is as wide as the arithmetic, which then has no bits to spare."""
    operands: tuple[Operand, ...]
    is_contiguous: bool
    cut: Cut
    crew: Crew
    has_whole_vectors: bool
    """Whether a row ends where a vector does."""
    is_rotated: bool
    """Whether rows start inside aligned vectors, and are read through those."""
    scales: bool
    blends: bool
    caps: bool
    ranks: tuple[int, ...]
    """The number of axes in each tuple of the job."""


class Spec:
    def __init__(self, variant: Variant) -> None:
        self.op, self.operands, self.is_precise = variant.op, variant.operands, variant.is_precise
        self.names = tuple(each.name for each in variant.operands)
        self.finishes = hasattr(variant.op, "finish")
        self.each_sum, self.summary_fields = tuple(range(self.op.sum_count)), 1 + 2 * self.op.sum_count
        self.scales, self.blends, self.caps = variant.scales, variant.blends, variant.caps
        self.may_overflow = any(
            each.dtype != "float16" for each in variant.operands if each.name in ("first", "second")
        )

        self.repeats, self.lanes, self.slots, self.most_parts = variant.cut
        self.rows, self.abreast, self.threads = variant.crew
        self.block, self.ranks = variant.cut.block, variant.ranks
        self.is_contiguous, self.is_rotated = variant.is_contiguous, variant.is_rotated
        self.has_whole_vectors = variant.has_whole_vectors
        if variant.is_rotated:
            self.for_aligned = Spec(variant._replace(is_rotated=False, has_whole_vectors=True))
            narrow = tuple(each._replace(is_aligned=False) for each in variant.operands)
            one_vector = variant.cut._replace(repeats=1, lanes=1)
            self.for_ends = Spec(variant._replace(is_rotated=False, operands=narrow, cut=one_vector))

        compute, is_single = variant.compute, variant.compute is FLOAT32
        self.compute, self.bits = (tl.float32, tl.int32) if is_single else (tl.float64, tl.int64)
        self.accumulator = getattr(variant.op, "accumulator", self.compute)
        self.largest, self.bias, self.fraction_bits = compute.largest, 1.0 - compute.min_exponent, compute.precision - 1
        self.rounder = 1.5 * 2.0**self.fraction_bits
        """A sum with it is rounded to a whole number, which its lowest bits hold."""
        self.near_zero, self.ln2_high, self.ln2_low = NEAR_ZERO, LN2_HIGH, LN2_LOW
        self.log2_e = float(compute.dtype.type(float(LOG2_E)))
        self.log2_e_error = float(LOG2_E - Fraction(self.log2_e))
        # Highest power first.
        self.exp2_coefficients = (coefficients.EXP2_SINGLE if is_single else coefficients.EXP2_DOUBLE)[::-1]
        self.log_coefficients = (coefficients.LOG_SINGLE if is_single else coefficients.LOG_DOUBLE)[::-1]

        # Triton's cache knows a constant by its repr, and cannot see the op's source through it.
        members = [getattr(self.op, name) for name in dir(self.op) if not name.startswith("_")]
        described = repr([vars(self), *(getattr(each, "cache_key", each) for each in members)])
        self._name = f"{self.op.__name__}_{hashlib.sha256(described.encode()).hexdigest()[:32]}"

    def __repr__(self) -> str:
        return self._name


spec_of = cache(Spec)
