"""What a row kernel gives the loops. Its methods are static, and take the `config` and `args` of the call."""

from typing import Any, NamedTuple

from halfmax.backends.cpu.args import Args
from halfmax.backends.cpu.jit.functions import kernel, method
from halfmax.backends.cpu.kernels.elementary import ExpShift
from halfmax.backends.cpu.loops.config import Config, Summary
from halfmax.backends.cpu.loops.operands import Tile
from halfmax.backends.cpu.simd.arithmetic import maximum, minimum
from halfmax.backends.cpu.simd.compensated import add, plus
from halfmax.backends.cpu.simd.tuples import each, without_largest
from halfmax.backends.cpu.simd.types import Vec
from halfmax.backends.cpu.variant import Variant


class Basis(NamedTuple):
    """The per-row numbers that a row's terms are computed from."""

    scale: Vec
    origin: Vec
    """What differences are measured from: usually the row's maximum, made finite."""
    shift: ExpShift


class RowKernel:
    """A kernel sums some terms over each row, concludes a few numbers from the sums, and finishes each element.

    A subclass adds these methods, where `first` and `second` are an element's `values`:

    - `terms(config, args, basis, is_extreme, first, second)`: a tuple of `sum_count` terms.
    - `conclude(config, args, tile, lane, summary)`: stores the per-row results, or returns a `conclusion`.
    - `finish(config, args, conclusion, first, second)`: an element's result, if the op has one. With
      `config.keeps_terms`, `first` is the element's first term, and `for_part` adapts a long row's conclusion.
    """

    sum_count = 1
    omitted_terms = 0
    """How many of the sums leave out the row's largest element, whose terms go to `Summary.max_terms` instead.
    Adding the largest term would round the small ones away. Elements are compared by their first term."""
    plain_terms = 3
    """Where each lane is a row: how many terms are added uncompensated, before their total joins a compensated sum."""
    has_max = False
    """Whether `prepare` makes a pass for the rows' maxima."""
    key_is_input = False
    """Whether those are the maxima of the first input."""
    uses_second_value = False
    is_precise = True
    """False asks for the short exponential even if the result is float32."""
    prefetches = True
    """Whether to prefetch explicitly. With little arithmetic, the hardware's prefetcher does better alone."""
    overlaps = False
    """Whether it is faster to write one tile's results while the next is summed."""
    padding = second_padding = 0.0
    """They replace the two values of an element that is masked, or past the row's end."""
    masked_result = 0.0
    basis: type = Basis
    conclusion: type

    @classmethod
    def for_variant(cls, variant: Variant) -> type["RowKernel"]:
        """The class to compile, for kernels whose attributes depend on the variant."""
        return cls

    @method
    def values(config: Config, args: Args, first: Vec, second: Vec, third: Vec) -> tuple[Vec, Vec]:
        """An element's two values, from its inputs in declared order. An input that is not given is 0."""
        return first, second

    @method
    def prepare(config: Config, args: Args, tile: Tile) -> bool:
        """Store each row's `basis`. Returns `is_extreme`: whether any row needs the slower path in `terms`."""
        return False

    @method
    def summarize(config: Config, args: Args, tile: Tile) -> None:
        """Leave each row's `Summary` in the row scratch."""
        config.tiling.sums(config, args, tile, config.op.prepare(config, args, tile))

    @method
    def rebased(config: Config, args: Args, part: Summary, row_max: Vec, scale: Vec) -> tuple[Any, Any]:
        """The `max_terms` and `sums` that a part of a row would have had with this maximum and scale."""
        return part.max_terms, part.sums

    @method
    def merge(config: Config, args: Args, a: Summary, b: Summary) -> Summary:
        return merged(config, args, a, b, maximum(a.row_max, b.row_max), minimum(a.scale, b.scale))

    @method
    def skips(config: Config, args: Args, unit: Tile) -> bool:
        """Whether a unit of long rows need not be summed, because `conclude` will ignore its summaries."""
        return False

    @method
    def amend(config: Config, args: Args, tile: Tile) -> None:
        """In an op without sums, overwrite single results after the tile has been written."""


@kernel
def merged(config: Config, args: Args, a: Summary, b: Summary, row_max: Vec, scale: Vec) -> Summary:
    a_max_terms, a_sums = config.op.rebased(config, args, a, row_max, scale)
    b_max_terms, b_sums = config.op.rebased(config, args, b, row_max, scale)
    smaller, max_terms = without_largest(b_max_terms, a_max_terms)
    return Summary(row_max, scale, max_terms, each(add, a_sums, each(plus, b_sums, smaller)))
