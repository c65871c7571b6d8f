"""The numbers that a call gives its kernel, and the constants of every back end's exponential."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from halfmax.core.arguments import check_blend, check_temperature, real_number
from halfmax.core.formats import FLOAT32, FLOAT64

LOG2_E = Fraction("1.44269504088896340735992468100189213742664595")
LN2_HIGH = 45426 / 65536  # Few enough bits that its product with an exponent is exact.
LN2_LOW = 1.4286068203094172321e-6

ORDINARY = 2.0**60
"""A temperature, alpha or beta within this factor of 1 is safe in float32, even with subnormals flushed to zero."""

ROW_TEMPERATURE_LIMIT = 2.0**100
"""In float32 arithmetic, the temperature of a single row is held within this factor of 1."""

NEAR_ZERO = 10.0
"""If |row max| is within this many `Rates.step`, no offset is subtracted before exp. Otherwise all x that matter are
within a factor of 2 of the offset, so subtracting the offset is exact."""


class Scalars(NamedTuple):
    """The numbers of a call. They reach kernels at run time, so a new value compiles nothing."""

    temperature: float = 1.0
    alpha: float = 1.0
    beta: float = 0.0
    softcap: float = 0.0
    """0 for none."""
    confidence: float = 1.0
    """1 - label_smoothing: the share of the target that stays where it is."""
    smoothing: float = 0.0
    """label_smoothing / classes: the share that every class gets."""
    z_loss: float = 0.0
    ignore_index: int = -100
    scale: float = 1.0
    """Multiplies attention's scores."""
    top_k: float = 0.0
    """A whole number, or 0 for no limit."""
    top_p: float = 1.0
    min_p: float = 0.0
    p_weight: float = 0.5
    q_weight: float = 0.5
    """The two sides' shares of a mixture. 1 - p_weight would lose a small share in float32."""

    def used(self) -> tuple[str, ...]:
        """The names of those that differ from their defaults."""
        return tuple([_NAMES[place] for place in range(len(_NAMES)) if self[place] != DEFAULT_SCALARS[place]])

    def need_float64(self) -> bool:
        factors = (self.temperature, self.alpha, self.beta, self.scale)
        return not all([each == 0 or 1 / ORDINARY <= abs(each) <= ORDINARY for each in factors])


DEFAULT_SCALARS, _NAMES = Scalars(), Scalars._fields


def row_scalars(temperature: Any, alpha: Any, beta: Any) -> Scalars:
    """The checked scalars of the softmax family."""
    if not type(temperature) is type(alpha) is type(beta) is float:
        temperature = real_number(temperature, "temperature")
        alpha, beta = real_number(alpha, "alpha"), real_number(beta, "beta")
    if temperature == 1 and alpha == 1 and beta == 0:
        return DEFAULT_SCALARS
    check_temperature(temperature)
    check_blend(alpha, beta, True)
    return Scalars(temperature, alpha, beta)


@lru_cache(maxsize=256)
def temperature_fields(temperature: float, itemsize: int, is_precise: bool) -> dict[str, float]:
    """The constants of a kernel's exponential. `backends.cpu.args.Rates` describes them."""
    compute = FLOAT32 if itemsize == 4 else FLOAT64
    exact_rate = LOG2_E / Fraction(temperature)
    rate = float(compute.dtype.type(float(exact_rate)))
    # Between a quarter and a half of the distance over which an exponential falls to 0.
    step = 2.0 ** math.ceil(math.log2((2 - compute.min_exponent) / 4 / rate))
    return {
        "rate": rate,
        "rate_error": float(exact_rate - Fraction(rate)) if is_precise else 0.0,
        "inv_rate": 1 / rate,
        "step": step,
        "inv_step": 1 / step,
        "headroom": 0.5 if temperature > 1 else 1.0,
        "inv_temperature": 1 / temperature,
        "x_factor": 1.0,
        "bias_factor": (rounded := float(compute.dtype.type(temperature))),
        "bias_factor_error": temperature - rounded,
    }


def fields_with_bias(fields: dict[str, float]) -> dict[str, float]:
    """The `temperature_fields` for T * s, since x / T + bias = (x * s + bias * T * s) / (T * s).

    s is a power of two that is at most 1/2 and 1 / (2 * T), so scaling by it is exact, and the sum cannot overflow.
    """
    s = math.ldexp(0.5, -math.frexp(fields["bias_factor"])[1]) if fields["bias_factor"] > 1 else 0.5
    inverses = {name: fields[name] / s for name in ("rate", "rate_error", "inv_step", "inv_temperature")}
    return {name: value * s for name, value in fields.items()} | inverses | {"headroom": 1.0}
