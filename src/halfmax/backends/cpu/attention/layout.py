"""What the planner tells the kernel. The planner imports this, so it must not import Numba."""

from typing import NamedTuple

from halfmax.backends.cpu.args import Rates
from halfmax.backends.cpu.simd.storage import Storage
from halfmax.core.scalars import Scalars

BLOCK = 256
"""Keys in a block. It sets the order of the sums."""
MAX_UNPACKED_ROWS = 16
"""With up to this many rows for each key head, keys and values are widened in registers, straight from memory."""
PACKED_TILE_ROWS = 12
"""With more, they are first packed into scratch, and this many rows pass over them at a time."""
MAX_UNIT_ROWS = 264
SHIFT_VECTORS = 4
"""The number of vectors in an `ExpShift`."""
MAX_PANEL_BYTES = 256
"""Rows in scratch are padded to a multiple of this, since the products write whole panels."""


class Variant(NamedTuple):
    """What is fixed when the kernel is compiled. The result is stored like the query, in the host's byte order."""

    query: Storage
    key: Storage
    value: Storage
    bias: Storage
    """The query's, if the call has no bias: most calls then share a kernel."""
    compute_bits: int
    statistics_itemsize: int


class Operands(NamedTuple):
    """An address, or a stride in bytes, for each operand."""

    query: int
    key: int
    value: int
    where: int
    bias: int
    y: int
    unrounded: int
    logsumexp: int


class Sizes(NamedTuple):
    """The kernel's args begin with this. Then come `Scratch`, and `Operands` strides for each axis, innermost first."""

    group: int
    """Heads for each key head."""
    queries: int
    keys: int
    size: int
    value_size: int
    unit_rows: int
    tile_rows: int
    is_packed: int
    outer_rank: int
    """The number of axes from the key heads outwards. Their sizes follow the strides."""
    causal: int
    window: int
    """The sliding window's length, or the number of keys if the call has no window."""
    has_where: int
    has_bias: int
    has_statistics: int
    scale: float
    """Multiplies `Scalars.scale`."""
    headroom: int
    """Dividing the exponentials by 2**headroom brings their sum below 1, so that no sum of values can overflow."""


COLUMN_AXIS, ROW_AXIS, HEAD_AXIS, OUTER_AXES = range(4)


class Scratch(NamedTuple):
    """Offsets of the regions of a thread's scratch, and the strides of their rows, in bytes."""

    rows: int
    spans: int
    headrooms: int
    where: int
    bias: int
    marks: int
    shifts: int
    scores: int
    queries: int
    gathered_keys: int
    gathered_values: int
    cleaned_values: int
    key_panels: int
    value_panels: int
    section_sums: int
    totals: int
    errors: int
    summaries: int
    """It comes last, and holds every block's summaries if threads share the unit."""
    score_stride: int
    query_stride: int
    summary_stride: int


class Args(NamedTuple):
    sizes: Sizes
    offsets: Scratch
    scalars: Scalars
    rates: Rates
    axes: int
    """The address of the strides."""
    scratch: int
