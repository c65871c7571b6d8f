"""A kernel's run-time arguments. The host fills them with integers, which the kernel sees as scalar tensors."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from halfmax.backends.gpu.config import Config
from halfmax.core.formats import Format
from halfmax.core.scalars import Scalars, fields_with_bias, temperature_fields


class Sizes(NamedTuple):
    """`across`, `along` and `outer` hold the sizes of those axes of the `Geometry`, innermost first."""

    length: tl.tensor
    rows: tl.tensor
    tiles_across: tl.tensor
    parts: tl.tensor
    part_length: tl.tensor
    across: tl.tuple
    along: tl.tuple
    outer: tl.tuple


class Strides(NamedTuple):
    """One operand's strides, in elements. A group of axes that it walks with a constant step has just one."""

    across: tl.tuple
    along: tl.tuple
    outer: tl.tuple


class Derived(NamedTuple):
    """Numbers that the host derives from the scalars."""

    rate: tl.tensor
    """log2(e) / temperature, rounded. `rate_error` is what the rounding lost."""
    rate_error: tl.tensor
    inv_rate: tl.tensor
    step: tl.tensor
    """A power of two. The offset of an `ExpShift` is a multiple of it."""
    inv_step: tl.tensor
    inv_temperature: tl.tensor
    inv_softcap: tl.tensor
    x_factor: tl.tensor
    """1; but in a call with a bias, the s of `fields_with_bias`, which then scales the temperature in all fields."""
    bias_factor: tl.tensor
    """The temperature, rounded."""
    bias_factor_error: tl.tensor


class Args(NamedTuple):
    pointers: tl.tuple
    strides: tuple[Strides, ...]
    sizes: Sizes
    scalars: Scalars
    derived: Derived


@lru_cache(maxsize=256)
def encoded(scalars: Scalars, compute: Format, is_precise: bool, has_bias: bool) -> tuple[Scalars, Derived]:
    """With each float as its bits in the compute format, since Triton would round a float in a tuple to float32."""

    def bits(number: float) -> Any:
        return np.array(number, compute.dtype).view(f"i{compute.itemsize}").item()

    fields = temperature_fields(scalars.temperature, compute.itemsize, is_precise)
    derived = (fields_with_bias(fields) if has_bias else fields) | {"inv_softcap": 1 / (scalars.softcap or 1)}
    given = [
        bits(each) if isinstance(default, float) else each for each, default in zip(scalars, Scalars(), strict=True)
    ]
    return Scalars._make(given), Derived._make(bits(derived[name]) for name in Derived._fields)


@triton.jit
def decoded(config: Config, args: Args) -> Args:
    """The kernel's side of `encoded`."""
    scalars = [_decoded(config, args.scalars[at], config.scalar_is_float[at]) for at in tl.tuple(config.each_scalar)]
    derived = [_decoded(config, each, True) for each in args.derived]
    return Args(args.pointers, args.strides, args.sizes, Scalars(*scalars), Derived(*derived))


@triton.jit
def _decoded(config: Config, number: tl.tensor, is_float: tl.constexpr) -> tl.tensor:
    return number.to(config.bits).to(config.compute, bitcast=True) if is_float else number
