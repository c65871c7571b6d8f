"""The layout of a thread's scratch memory, as offsets in bytes. Kernels check no bounds: plans must fit these sizes."""

from halfmax.backends.cpu.variant import OUT, PER_ROW

MAX_PARTS = 128
MAX_LANEWISE_PARTS = 32
"""Fewer where each lane is a row, because each part then has a summary for every row of a wide tile."""
MAX_TILE_ROWS = 4096
MAX_SUMMARY_NUMBERS = 12
ROW_COLUMNS, ROW_PITCH = 44, MAX_TILE_ROWS + 64
"""The shape of `row_scratch`. A pitch that is a power of two would put all of a row's numbers in one cache set."""

BUFFER_BYTES = 1 << 14
"""Scratch begins with one buffer for each per-element slot."""
STAGE_BYTES = (1 << 20) + 2048
"""The stage holds a transposed tile: this much for each of an element's two values."""
KEPT_BYTES = 1 << 20
GATHERED_BYTES = 9 << 17
"""For each per-element input."""
SUMMARIES_BYTES = (MAX_LANEWISE_PARTS + 1) * MAX_SUMMARY_NUMBERS * BUFFER_BYTES

TARGET_LOGITS_AT, TARGET_WEIGHTS_AT, TARGET_RESULTS_AT, IGNORED_AT = ((PER_ROW + n) * BUFFER_BYTES for n in range(4))
OUTSIDE_AT = IGNORED_AT + MAX_TILE_ROWS
ROWS_AT = OUTSIDE_AT + MAX_TILE_ROWS
STAGE_AT = ROWS_AT + ROW_COLUMNS * ROW_PITCH * 8
SUMMARIES_AT = STAGE_AT + 2 * STAGE_BYTES
KEPT_AT = SUMMARIES_AT + SUMMARIES_BYTES
GATHERED_AT = KEPT_AT + KEPT_BYTES
END = GATHERED_AT + OUT * GATHERED_BYTES
