from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks.calls import CALLS, inputs
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from support import FORWARD, logits, run_python, slow

import halfmax as hm


@pytest.mark.parametrize("call", [slow(each) if f"{each}, all options" in CALLS else each for each in CALLS])
def test_check_grads(call):
    function = jax.jit(partial(CALLS[call], jnp))
    with jax.enable_x64(True):
        check_grads(function, tuple(map(jnp.asarray, inputs())), order=2, eps=1e-6)


TRANSFORMS = {
    "hessian": jax.hessian,
    "forward over forward": lambda function: jax.jacfwd(jax.jacfwd(function)),
    "reverse over reverse": lambda function: jax.jacrev(jax.jacrev(function)),
    "vmap of grad": lambda function: jax.vmap(jax.grad(function), in_axes=1),
    "grad of vmap": lambda function: jax.grad(lambda x: jax.vmap(function)(x).sum()),
    "grad of checkpoint": lambda function: jax.grad(jax.checkpoint(function)),
    "grad of scan": lambda function: jax.grad(lambda x: jax.lax.map(function, x).sum()),
}


@pytest.mark.parametrize("op", FORWARD)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_agree_with_jax(op, transform):
    with jax.enable_x64(True):
        x = jnp.asarray(logits((2, 3), "float64", 1))
        ours, theirs = (
            jax.jit(TRANSFORMS[transform](lambda x, library=library: jnp.sin(getattr(library, op)(x, axis=-1)).sum()))(
                x
            )
            for library in (hm, jax.nn)
        )
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-14)


def test_a_jitted_gradient_is_two_kernels_and_no_python():
    text = jax.jit(jax.grad(lambda x: hm.log_softmax(x)[0] ** 2)).lower(jnp.ones(100)).as_text()
    assert text.count("custom_call @halfmax_rows") == 2
    assert "callback" not in text and "exponential" not in text


def test_other_platforms_get_the_formula():
    text = jax.export.export(jax.jit(hm.softmax), platforms=["tpu"])(jnp.ones(100, "bfloat16")).mlir_module()
    assert "custom_call" not in text and "exponential" in text and "100xf32" in text


def test_vmap_over_the_mask_alone():
    x, masks = jnp.asarray(logits(5, "float32")), jnp.asarray(logits((3, 5), "float32") > -1)
    expected = hm.softmax(jnp.broadcast_to(x, (3, 5)), where=masks)
    assert_array_equal(jax.vmap(lambda where: hm.softmax(x, where=where))(masks), expected)


def test_integers_take_the_default_float_and_jit_may_be_off():
    with jax.enable_x64(False), jax.disable_jit():
        assert_array_equal(hm.softmax(jnp.array([1, 1])), np.float32([0.5, 0.5]), strict=True)


def test_what_jax_cannot_do_is_refused():
    x = jnp.ones(3, "float32")
    with pytest.raises(TypeError, match="immutable"):
        hm.softmax(x, out=x)
    with pytest.raises(TypeError, match="temperature is a traced array"):
        jax.jit(lambda temperature: hm.softmax(x, temperature=temperature))(2.0)
    with jax.enable_x64(False), pytest.raises(TypeError, match="jax_enable_x64"):
        hm.softmax(x, dtype="float64")


def test_programs_survive_the_persistent_cache_and_sharding(tmp_path):
    source = """
        import sys, jax, jax.numpy as jnp, halfmax as hm
        from jax.sharding import NamedSharding, PartitionSpec as P
        mesh = jax.make_mesh((2,), ("rows",))
        x = jax.device_put(jnp.zeros((4, 128)), NamedSharding(mesh, P("rows")))
        by_shard = jax.shard_map(hm.softmax, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
        gradient = jax.grad(lambda x: hm.logsumexp(x, -1).sum())
        with jax.set_mesh(mesh):
            print({float(f(x).max()) for f in (hm.softmax, jax.jit(by_shard), gradient)}, "torch" in sys.modules)
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_NUM_CPU_DEVICES": "2",
    }
    assert run_python(source, **settings) == "{0.0078125} False"
    stored = set(tmp_path.iterdir())
    assert run_python(source, **settings) == "{0.0078125} False"
    assert stored and set(tmp_path.iterdir()) == stored
