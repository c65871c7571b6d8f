"""The run-time arguments of a kernel. The host fills them with numbers, and a kernel sees those as tensors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Sizes(NamedTuple):
    length: Any
    rows: Any
    """On the axes that tiles lie across."""
    tiles_across: Any
    parts: Any
    part_length: Any
    across: Any
    along: Any
    """Of the reduced axes. Like `across` and `outer`, innermost first."""
    outer: Any


class Strides(NamedTuple):
    """One operand's, in elements. Axes that it steps through evenly have one stride between them."""

    across: Any
    along: Any
    outer: Any


class Numbers(NamedTuple):
    """In the compute format. They travel as their bits, since Triton would round a float in a tuple to float32."""

    rate: Any
    """log2(e) / temperature."""
    rate_error: Any
    per_rate: Any
    step: Any
    per_step: Any
    headroom: Any
    per_temperature: Any
    alpha: Any
    beta: Any
    softcap: Any
    per_softcap: Any
    keep: Any
    spread: Any


class Job(NamedTuple):
    pointers: Any
    strides: Any
    sizes: Any
    numbers: Any
    ignore_index: Any


@triton.jit
def decoded(spec: tl.constexpr, job: Job) -> Job:
    numbers = [each.to(spec.bits).to(spec.compute, bitcast=True) for each in job.numbers]
    return Job(job.pointers, job.strides, job.sizes, Numbers(*numbers), job.ignore_index)


@triton.constexpr_function
def has(spec: Any, name: str) -> bool:
    return name in spec.names


@triton.constexpr_function
def index_of(spec: Any, name: str) -> int:
    return spec.names.index(name)
