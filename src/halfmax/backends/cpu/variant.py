"""The choices that are fixed when a row kernel is compiled. Sizes, strides and scalars are not: see `args`."""

from typing import Literal, NamedTuple

from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.targets import Target

Tiling = Literal["rows", "columns", "transposed"]

FIRST, SECOND, THIRD, MASK, OUT, PER_ROW = range(6)
"""Operand slots: the float inputs in declared order, `where`, the per-element result, then the per-row operands."""


class Variant(NamedTuple):
    target: Target
    kernel: str
    """The kernel class, as "file.Class" under kernels/."""
    names: tuple[str, ...]
    """By slot, the operand's name, or "" if the call has none there."""
    storages: tuple[Storage | None, ...]
    gathered: tuple[bool, ...]
    """By slot: whether the operand is copied through scratch, because vectors cannot be loaded where it lies."""
    itemsize: int
    """Of the compute format: 4 or 8."""
    result_itemsize: int
    """Of the request's format, which says how precise the arithmetic must be. A `wide` result may be stored wider."""
    tiling: Tiling
    is_folded: bool
    """See `Geometry.fold`."""
    is_split: bool
    """See `Geometry.is_split`."""
    is_long: bool
    """Whether a row is more than one block."""
    has_sums: bool
    keeps_terms: bool
    """Whether the exponentials are saved in scratch, so that the last pass need not compute them again."""
    has_alpha: bool
    has_beta: bool
    has_softcap: bool
    scales_bias: bool
    """Whether the call has both a bias and a temperature."""

    @property
    def module(self) -> str:
        return f"halfmax.backends.cpu.kernels.{self.kernel.partition('.')[0]}"

    @property
    def width(self) -> int:
        return self.target.vector_bytes // self.itemsize
