"""What Python and the kernels agree on: variants, the layout of a job, and of a thread's scratch."""

import struct
from typing import Literal, NamedTuple

from halfmax.backends.cpu.simd.storage import Storage
from halfmax.backends.cpu.targets import Target
from halfmax.core.old_scores import SCORES, STATISTICS

Tiling = Literal["rows", "columns", "transposed"]

FIRST, SECOND, MASK, OUT, INDEX = range(5)
"""The operands' slots: x or y; dy or a soft target; where or the class weights; the result; the target classes."""
PER_ROW_SLOTS = {name: slot for slot, name in enumerate(SCORES + STATISTICS, INDEX + 1)}
MAX_SLOTS = 16


class Variant(NamedTuple):
    """All that is fixed when a kernel is compiled. Sizes, strides and scalars are not."""

    target: Target
    op: str
    tiling: Tiling
    is_folded: bool
    """Whether each of a tile's rows is several, which alternate in memory. See `Geometry.fold`."""
    is_split: bool
    """Whether a unit is one row, whose blocks take the place of a tile's rows."""
    is_long: bool
    """Whether a row is more than one block."""
    keeps_terms: bool
    """Whether the terms of the sum wait in scratch for the finisher."""
    compute_bits: int
    storages: tuple[Storage | None, ...]
    """By slot."""
    gathered: tuple[bool, ...]
    """By slot: whether the operand is not packed the way that its tiling loads it, and so passes through scratch."""
    scales: bool
    """alpha != 1."""
    blends: bool
    """beta != 0."""
    caps: bool
    """Whether there is a softcap."""

    @property
    def overlaps(self) -> bool:
        """Whether a tile can be finished while the next is summed, which keeps memory and arithmetic both busy."""
        return self.tiling != "transposed" and not any(self.gathered)

    @property
    def is_precise(self) -> bool:
        """Whether the result needs all of the compute format's accuracy. 16-bit results leave bits to spare."""
        out = self.storages[OUT]
        return self.compute_bits == 64 or out is None or out.itemsize > 2


class Header(NamedTuple):
    """The run-time side of a job, as 8-byte fields. The table of axes follows it in memory.

    A *tile* is up to `tile_rows` neighbouring rows by up to `block` positions along them. A *unit* is those
    rows in full, and a *part* is the tiles of a unit that one thread sums before any merging.
    """

    has_scattered_lines: int
    """Whether a tile's lines lie apart and beyond the caches, where the hardware cannot see them coming."""
    parts: int
    part_length: int
    block: int
    blocks_at_once: int
    """How many blocks of a split row make a tile."""
    length: int
    """Elements in a row."""
    rows: int
    """Rows along the one axis that tiles span."""
    tile_rows: int
    tiles_across: int
    along_rank: int
    outer_rank: int
    rate: float
    """log2(e) / temperature, rounded to the compute format."""
    rate_error: float
    """What that rounding lost."""
    per_rate: float
    step: float
    """A power of two of which every exponential's offset is a multiple."""
    per_step: float
    headroom: float
    """1/2 where x - max may overflow although (x - max) / temperature does not; otherwise 1."""
    per_temperature: float
    """1 / (temperature * headroom)."""
    alpha: float
    beta: float
    softcap: float = 0.0
    cap_rate: float = 0.0
    """2 * log2(e) / softcap."""
    keep: float = 1.0
    spread: float = 0.0
    ignore_index: int = 0


HEADER = struct.Struct("".join("d" if kind is float else "q" for kind in Header.__annotations__.values()))
HEADER_BYTES = HEADER.size

AXIS_BYTES = 8 * (1 + MAX_SLOTS)
"""An axis is its size and each slot's stride in bytes. First come the axis across rows and its fold; then the
reduced axes, innermost first; then the outer axes."""

MAX_PARTS = 128
MAX_LANEWISE_PARTS = 32
"""Fewer, since each has a summary for every row of a wide tile."""
MAX_TILE_ROWS = 4096
"""Counting each step along a fold."""
MAX_NUMBERS_PER_ROW = 12
"""In one summary or conclusion."""

# A thread's scratch, as offsets in bytes. When threads share a unit, they use one thread's summaries and kept terms.
BUFFER_BYTES = 1 << 14
TABLE_PITCH = MAX_TILE_ROWS + 64
"""In numbers. Not a power of two, which would put all of a row's numbers in one cache set."""
STAGE_BYTES = (1 << 20) + 2048
KEPT_BYTES = 1 << 20
TARGET_LOGITS_AT, TARGET_WEIGHTS_AT, TARGET_RESULTS_AT, IGNORED_AT = (each * BUFFER_BYTES for each in range(4, 8))
OUTSIDE_AT = IGNORED_AT + MAX_TILE_ROWS
TABLES_AT = OUTSIDE_AT + MAX_TILE_ROWS
STAGE_AT = TABLES_AT + 3 * MAX_NUMBERS_PER_ROW * TABLE_PITCH * 8
SUMMARIES_AT = STAGE_AT + 2 * STAGE_BYTES
SUMMARIES_BYTES = (MAX_LANEWISE_PARTS + 1) * MAX_NUMBERS_PER_ROW * BUFFER_BYTES
KEPT_AT = SUMMARIES_AT + SUMMARIES_BYTES
GATHERED_AT = KEPT_AT + KEPT_BYTES
GATHERED_BYTES = 9 << 17
"""For each input."""
