"""What the planner and the kernel agree on. The planner imports this, so it must not import Numba.

The product is `y[row, column] = sum(x[row, :] * weight[column, :]) + bias[row, column]`, with `depth` terms a sum.
"""

from typing import Literal, NamedTuple, TypeAlias

from halfmax.backends.cpu.simd.storage import Storage

Method: TypeAlias = Literal["inner_products", "row_combinations", "packed"]
"""The first two stream the weights from where they lie, and serve at most MAX_FEW_ROWS rows."""

MAX_FEW_ROWS = 48
PACKED_DEPTH = 256
"""The terms of each sum that the packed method takes at a time."""
STRIP_ROWS = 48
"""The rows of x that are widened, multiplied and written together."""
MAX_BLOCK_ELEMENTS = 1 << 18
"""A limit on a block's rows times its columns, so that its sums fit in scratch."""

X_AT, BIAS_AT, PANELS_AT, SUMS_AT, HIGH_AT, LOW_AT = (megabytes << 20 for megabytes in (0, 4, 5, 6, 9, 12))
"""Places in scratch."""


class Variant(NamedTuple):
    """The compile-time choices."""

    method: Method
    x: Storage
    weight: Storage
    bias: Storage
    y: Storage
    compute_bits: int


class Operands(NamedTuple):
    x: int
    weight: int
    bias: int
    y: int


class Args(NamedTuple):
    """The run-time numbers. A unit of work is one block of rows by one block of columns, in one product of a batch.

    Strides are in bytes, and y is dense. `batch_rank` records of `BatchAxis` follow, innermost first.
    """

    rows: int
    columns: int
    depth: int
    block_rows: int
    block_columns: int
    x_row_stride: int
    x_depth_stride: int
    weight_column_stride: int
    weight_depth_stride: int
    has_bias: int
    bias_row_stride: int
    bias_column_stride: int
    batch_rank: int


class BatchAxis(NamedTuple):
    size: int
    x_stride: int
    weight_stride: int
    bias_stride: int


class Block(NamedTuple):
    """A piece of the product: the addresses where it begins, and its sizes."""

    x: int
    weight: int
    bias: int
    y: int
    rows: int
    columns: int
    depth: int
