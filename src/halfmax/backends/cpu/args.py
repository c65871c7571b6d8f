"""What a row kernel reads at run time. The planner packs these records, and the kernel reads their fields in place."""

from typing import NamedTuple

from halfmax.backends.cpu.runtime.interface import MAX_OPERANDS, record_struct
from halfmax.core.scalars import Scalars


class Sizes(NamedTuple):
    """How a call is divided. A *tile* is up to `tile_rows` neighbouring rows by up to `block` positions along them.

    A *unit* is those rows in full. A *part* is a run of a unit's tiles that is always summed by one thread.
    """

    length: int
    """Elements in a row."""
    block: int
    parts: int
    part_length: int
    blocks_at_once: int
    """How many blocks of a split row make a tile."""
    rows: int
    """Rows along the one axis that tiles span."""
    tile_rows: int
    tiles_across: int
    along_rank: int
    outer_rank: int
    has_scattered_lines: int
    """Whether a tile's lines are far apart and not in the cache, so that the hardware cannot prefetch them."""


class Rates(NamedTuple):
    """Constants that follow from the temperature T and the softcap, for one compute format."""

    rate: float
    """log2(e) / T, rounded to the compute format."""
    rate_error: float
    """What that rounding lost."""
    inv_rate: float
    step: float
    """A power of two. Every `ExpShift.offset` is a multiple of it."""
    inv_step: float
    headroom: float
    """1/2 if T > 1, where x - max may overflow although (x - max) / T does not; otherwise 1."""
    inv_temperature: float
    cap_rate: float
    """2 * log2(e) / softcap."""
    x_factor: float
    """1; but in a call with a bias, the s of `fields_with_bias`. T then stands for T * s in all the other fields."""
    bias_factor: float
    """T, rounded to the compute format."""
    bias_factor_error: float


class Args(NamedTuple):
    sizes: Sizes
    scalars: Scalars
    rates: Rates
    axes: int
    """The address of the table of axes: the axis across rows, its fold, the reduced axes, and the outer axes."""
    operands: int
    """The address of the operands' addresses, by slot."""
    scratch: int
    shared: int
    """Scratch for the parts' summaries and the kept terms, which all threads on a unit see."""


SIZES, SCALARS, RATES = map(record_struct, (Sizes, Scalars, Rates))
AXES_AT = SIZES.size
AXIS_BYTES = 8 * (1 + MAX_OPERANDS)
"""An entry in the table of axes is the axis's size, and then each slot's stride in bytes."""
