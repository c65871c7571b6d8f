"""JAX arrays on two devices. test_every_gradient.py has each mix of operands under `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks.ways import two_devices
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from support import logits

import halfmax as hm

PER_DEVICE = {
    "cross_entropy": (lambda x, target: hm.cross_entropy(x, target), [0, 3], [-0.5, 0.5, 0.5, -0.5]),
    "log_prob": (lambda x, index: hm.log_prob(x, index).sum(), [0, 3], [0.5, -0.5, -0.5, 0.5]),
    "where": (lambda x, where: hm.logsumexp(x, where=where), np.eye(4, dtype=bool)[[0, 3]], [1, 0, 0, 1]),
}


@pytest.mark.parametrize("call", PER_DEVICE)
@pytest.mark.parametrize("is_inside", [False, True])
def test_replicated_logits_get_every_devices_gradient(call, is_inside):
    function, varying, expected = PER_DEVICE[call]

    def total(x, own):
        return jax.lax.psum(function(x, own), "devices")

    specs = {"in_specs": (PartitionSpec(), PartitionSpec("devices")), "out_specs": PartitionSpec()}
    mapped = jax.shard_map(jax.grad(total) if is_inside else total, mesh=two_devices(), **specs)
    gradient = jax.jit(mapped if is_inside else jax.grad(mapped))
    assert_allclose(gradient(jnp.zeros((1, 4)), jnp.asarray(varying)), [expected], 1e-6)


CALLS = {
    "softmax": lambda x: hm.softmax(x),
    "log_softmax": lambda x: hm.log_softmax(x, where=x > -9),
    "logsumexp": lambda x: hm.logsumexp(x, -1),
    "logsumexp of all": lambda x: hm.logsumexp(x),
    "weighted logsumexp": lambda x: hm.logsumexp(x, -1, b=x * x),
    "cross_entropy": lambda x: hm.cross_entropy(x, jnp.arange(4)),
    "entropy": lambda x: hm.entropy(x),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("spec", [("devices", None), (None, "devices")], ids=["rows", "classes"])
def test_an_explicitly_sharded_axis(call, spec):
    function = jax.value_and_grad(lambda x: jnp.sin(CALLS[call](x)).sum())
    x, mesh = logits((4, 6), "float32", 1), two_devices(AxisType.Explicit)
    expected, (_, expected_gradient) = CALLS[call](jnp.asarray(x)), jax.jit(function)(x)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))
        assert_allclose(CALLS[call](sharded), expected, 1e-5)
        assert_allclose(jax.jit(function)(sharded)[1], expected_gradient, 1e-5, 1e-6)
