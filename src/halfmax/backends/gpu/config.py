"""What a kernel knows at compile time. Triton drops the branches that these constants rule out."""

import hashlib
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import triton
import triton.language as tl

from halfmax.backends.gpu.kernels.base import RowKernel
from halfmax.backends.gpu.tuning import LaunchShape, TileShape
from halfmax.core import coefficients
from halfmax.core.formats import FLOAT32, Format
from halfmax.core.scalars import LOG2_E, Scalars


class Operand(NamedTuple):
    name: str
    dtype: str
    starts_aligned: bool
    is_packed: bool
    """Whether it is contiguous on the axis along which the kernel loads vectors."""
    is_aligned: bool
    """Whether its vectors also start on vector boundaries; in rotated rows, at the same phase as operand 0."""


class Variant(NamedTuple):
    """Everything that a kernel is compiled for."""

    kernel: type[RowKernel]
    compute: Format
    is_precise: bool
    """Whether the result is as wide as the arithmetic, so that it needs the accurate exp and compensated sums."""
    operands: tuple[Operand, ...]
    """Operand 0 is the input whose layout chose the loop. A per-element result is last."""
    scalars_used: tuple[str, ...]
    is_contiguous: bool
    tile: TileShape
    launch: LaunchShape
    has_whole_vectors: bool
    """Whether a row's length is a multiple of the vector's."""
    is_rotated: bool
    """Whether rows start between vector boundaries, and are read through the aligned vectors that they straddle."""
    ranks: tuple[int, ...]
    """The length of each tuple of sizes or strides, which is part of the kernel's signature."""


class Constants:
    """A variant, spelled out as the attributes that kernels read."""

    def __init__(self, variant: Variant) -> None:
        self.kernel, self.operands, self.is_precise = variant.kernel, variant.operands, variant.is_precise
        self.names = (*(each.name for each in variant.operands), *variant.scalars_used)
        self.leader, self.output = variant.operands[0].name, variant.operands[-1].name
        self.has_finish, self.has_prepare = hasattr(self.kernel, "finish"), hasattr(self.kernel, "prepare")
        self.sums_may_overflow = any(each.dtype not in ("float16", "bool") for each in variant.operands[:-1])
        self.summary_fields = 1 + self.kernel.has_compensated_max + 2 * self.kernel.sum_count
        # Triton's comprehensions take tuples, but not ranges.
        self.each_sum, self.each_field = tuple(range(self.kernel.sum_count)), tuple(range(self.summary_fields))
        self.each_scalar = tuple(range(len(Scalars._fields)))
        self.scalar_is_float = tuple(isinstance(default, float) for default in Scalars())

        self.repeats, self.lanes, self.slots, self.max_parts = variant.tile
        self.rows, self.rows_per_thread, self.threads = variant.launch
        self.block, self.ranks = variant.tile.block, variant.ranks
        self.is_contiguous, self.is_rotated = variant.is_contiguous, variant.is_rotated
        self.has_whole_vectors = variant.has_whole_vectors
        if variant.is_rotated:  # Such a row is written as an aligned middle and two short ends.
            self.for_middle = Constants(variant._replace(is_rotated=False, has_whole_vectors=True))
            unaligned = tuple(each._replace(is_aligned=False) for each in variant.operands)
            one_vector = variant.tile._replace(repeats=1, lanes=1)
            self.for_ends = Constants(variant._replace(is_rotated=False, operands=unaligned, tile=one_vector))

        compute, is_single = variant.compute, variant.compute is FLOAT32
        self.format = compute
        self.compute, self.bits = (tl.float32, tl.int32) if is_single else (tl.float64, tl.int64)
        self.accumulator = getattr(self.kernel, "accumulator", self.compute)  # Tests narrow it, to plant a fault.
        self.largest, self.fraction_bits = compute.largest, compute.precision - 1
        self.exponent_bias = 1.0 - compute.min_exponent
        self.rounder = 1.5 * 2.0**self.fraction_bits
        """Adding it rounds a float to an integer, and leaves that integer in the sum's lowest bits."""
        self.log2_e = float(compute.dtype.type(float(LOG2_E)))
        self.log2_e_error = float(LOG2_E - Fraction(self.log2_e))
        self.exp2_coefficients = coefficients.EXP2_SINGLE if is_single else coefficients.EXP2_DOUBLE
        self.log_coefficients = coefficients.LOG_SINGLE if is_single else coefficients.LOG_DOUBLE

        # Triton's disk cache identifies a constant by its repr, so that must change with the kernel class's source.
        members = [getattr(self.kernel, name) for name in dir(self.kernel) if not name.startswith("_")]
        described = repr([vars(self), *(getattr(each, "cache_key", each) for each in members)])
        self._name = f"{self.kernel.__name__}_{hashlib.sha256(described.encode()).hexdigest()[:32]}"

    def __repr__(self) -> str:
        return self._name


config_of: Callable[..., Constants] = cache(Constants)

# The type of every `config` parameter. mypy checks its attributes, and Triton needs it marked as a constant.
if TYPE_CHECKING:
    Config = Constants
else:
    Config = tl.constexpr


@triton.constexpr_function
def has(config: Constants, name: str) -> bool:
    """Whether the call has an operand of this name, or a scalar of this name that is not at its default."""
    return name in config.names


@triton.constexpr_function
def index_of(config: Constants, name: str) -> int:
    return config.names.index(name)
