"""A variant, spelled out as the constants and functions that kernels read from `job`."""

from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import Kernel
from halfmax.backends.cpu.job import FIRST, INDEX, MASK, OUT, PER_ROW_SLOTS, SECOND, Variant
from halfmax.backends.cpu.kernels import elementary
from halfmax.backends.cpu.kernels.exact import split_fma
from halfmax.backends.cpu.kernels.ops import OPS
from halfmax.backends.cpu.loops import schedules
from halfmax.backends.cpu.loops.columns import Columns
from halfmax.backends.cpu.loops.rows import Rows
from halfmax.backends.cpu.loops.tables import Summary
from halfmax.backends.cpu.loops.transposed import Transposed
from halfmax.backends.cpu.simd.arithmetic import fma
from halfmax.backends.cpu.simd.codes import MINUS_INFINITY
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.simd.types import Lanes
from halfmax.backends.cpu.targets import Target
from halfmax.core import coefficients
from halfmax.core.formats import FLOAT32, FLOAT64
from halfmax.core.old_ops import PER_ROW_SECOND, WEIGHTED

TILINGS: dict[str, Any] = {"rows": Rows, "columns": Columns, "transposed": Transposed}


class Slot(NamedTuple):
    """An operand that is reached one element at a time, or one value a row. Its size is 0 if the call lacks it."""

    slot: int
    storage: Storage | None

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize if self.storage else 0


class Spec:
    def __init__(self, variant: Variant, component: int | None = None) -> None:
        """The spec of a variant's op, or of one of its components."""
        whole = OPS[variant.op]
        self.op = whole if component is None else whole.components[component]
        self.summary_column = len(Summary._fields) * (component or 0)
        components = [Spec(variant, each) for each in range(len(self.op.components))]
        self.first_component, self.second_component, self.third_component = (*components, None, None, None)[:3]
        self.tiling = TILINGS[variant.tiling]
        self.is_long, self.is_folded, self.is_split = variant.is_long, variant.is_folded, variant.is_split
        self.keeps_terms = variant.keeps_terms and not component
        self.scales, self.blends, self.caps = variant.scales, variant.blends, variant.caps
        self.schedule = whole.schedule or (schedules.long_rows if variant.is_long else schedules.short_rows)
        self.has_full_result = not whole.reduces
        # Long rows are read again, and finishing them needs no transposing.
        self.finisher = Rows if variant.is_long and self.tiling is Transposed and not variant.is_folded else self.tiling
        self.overlaps = variant.overlaps and whole.overlaps

        storages = dict(enumerate(variant.storages))
        self.first, second, mask, self.out = variant.storages[:INDEX]
        self.upstream = Slot(SECOND, second if variant.op in PER_ROW_SECOND else None)
        self.second = None if self.upstream.storage else second
        self.mask = mask if mask and mask.name == "bool" else None
        self.weight = Slot(MASK, None if self.mask else mask)
        named = {"logits": FIRST, "result": OUT, "index": INDEX, **PER_ROW_SLOTS}
        vars(self).update({name: Slot(slot, storages.get(slot)) for name, slot in named.items()})
        self.stages_second = bool(self.second or storages.get(PER_ROW_SLOTS["cross"]))
        self.itemsizes = tuple(each.itemsize if each else 0 for each in (self.first, self.second, mask, self.out))
        self.flag_storage = Storage("bool", 1)
        self.gathered, self.gathers = variant.gathered, any(variant.gathered)
        self.may_overflow = any(each and each.name != "float16" for each in (self.first, self.second))
        is_short_float = self.first and self.first.name in MINUS_INFINITY and not self.first.swapped
        are_levels_stored = not (self.mask or variant.caps or variant.op in WEIGHTED)
        self.compares_codes = bool(is_short_float and are_levels_stored)

        compute = FLOAT32 if variant.compute_bits == 32 else FLOAT64
        self.compute = Storage(compute.name, compute.itemsize)
        self.lanes = Lanes(variant.target, variant.compute_bits)
        self.bundle = self.lanes._replace(vectors=4)
        self.width = self.lanes.width
        self.largest = compute.largest
        self.bias = 1.0 - compute.min_exponent
        self.rounder = 1.5 * 2.0 ** (compute.precision - 1)
        """Adding it rounds to a whole number, and leaves that number in the lowest bits."""

        self.is_precise = variant.is_precise
        self.plain_terms = 3 if self.is_precise else 16
        """How many terms a lane may add up in the compute format, before their sum joins the wide one."""
        narrow_exp = elementary.narrow_exp_avx512 if variant.target.is_avx512 else elementary.narrow_exp
        self.exp = elementary.precise_exp if self.is_precise else narrow_exp
        self.exact_fma = fma if variant.target.has_fma else split_fma
        self.exp2_coefficients = coefficients.EXP2_SINGLE if compute is FLOAT32 else coefficients.EXP2_DOUBLE
        self.expm1_coefficients = self.exp2_coefficients[1:]
        self.log_coefficients = coefficients.LOG_SINGLE if compute is FLOAT32 else coefficients.LOG_DOUBLE


def build(variant: Variant, target: Target) -> tuple[list[Kernel], Spec]:
    return [schedules.work], Spec(variant)
