"""MIOpenDriver's stream of random numbers."""

import math

import numpy as np

from halfmax.core.formats import Array, Format

SEED = 12345678
MULTIPLIER, INCREMENT, MODULUS = 1103515245, 12345, 2**31
CHUNK = 1 << 16


class Stream:
    """A linear congruential generator, advanced a whole chunk at a time."""

    def __init__(self) -> None:
        self._state = np.uint32(SEED)
        # After k steps the state is powers[k - 1] * state + sums[k - 1]. Wrapping at 2**32 does no harm.
        self._powers = np.cumprod(np.full(CHUNK, MULTIPLIER), dtype=np.uint32)
        self._sums = np.cumsum(np.append(1, self._powers[:-1]), dtype=np.uint32) * np.uint32(INCREMENT)

    def draw(self, shape: tuple[int, ...], stored: Format, low: float, high: float) -> Array:
        """The next numbers, spread evenly from `low` to `high`."""
        values = np.empty(math.prod(shape), stored.dtype)
        for start in range(0, values.size, CHUNK):
            count = min(CHUNK, values.size - start)
            states = (self._powers[:count] * self._state + self._sums[:count]) % MODULUS
            values[start : start + count] = stored.round(low + (high - low) * (states / MODULUS))
            self._state = states[-1]
        return values.reshape(shape)
