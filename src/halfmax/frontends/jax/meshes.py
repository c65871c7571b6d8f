"""Arrays that are spread over a mesh of devices."""

from collections.abc import Sequence
from typing import Any

import jax


def varying_alike(inputs: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, mark every input as varying over each mesh axis that any of them varies over.

    The transpose of that cast is the sum over devices that a replicated input's gradient needs.
    """
    own: list[Any] = [frozenset() if each is None else jax.typeof(each).manual_axis_type.varying for each in inputs]
    missing = [tuple(frozenset().union(*own) - each) for each in own]
    return [
        jax.lax.pcast(each, axes, to="varying") if axes and each is not None else each
        for each, axes in zip(inputs, missing, strict=True)
    ]


def replicated(array: Any) -> Any:
    """Whole on every device, if its type says that it is sharded."""
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array
