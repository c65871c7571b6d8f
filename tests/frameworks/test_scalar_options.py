"""Options that are one number: they compile nothing new, lose no gradient, and keep float64's precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_judged_right

import halfmax as hm

CALLS = {
    "softmax, temperature": lambda x, value: hm.softmax(x, temperature=value),
    "softmax, alpha": lambda x, value: hm.softmax(x, alpha=value),
    "log_softmax, temperature": lambda x, value: hm.log_softmax(x, temperature=value),
    "logsumexp, temperature": lambda x, value: hm.logsumexp(x, -1, temperature=value),
    "log_prob, temperature": lambda x, value: hm.log_prob(x, [0, 1], temperature=value),
    "entropy, softcap": lambda x, value: hm.entropy(x, softcap=value),
    "cross_entropy, label_smoothing": lambda x, value: hm.cross_entropy(x, [0, 1], label_smoothing=value),
    "cross_entropy, z_loss": lambda x, value: hm.cross_entropy(x, [0, 1], z_loss=value),
}


def compilations(caplog, function, *values):
    caplog.clear()
    with jax.log_compiles():
        results = [np.asarray(function(value)).tobytes() for value in values]
    assert len(set(results)) == len(values)
    return sum(each.startswith("Compiling") for each in caplog.messages)


def test_compilations_are_counted(caplog):
    assert compilations(caplog, jax.jit(lambda value: jnp.float32(value), static_argnums=0), 0.2, 0.3) == 2


@pytest.mark.parametrize("call", [*CALLS, "grad_scale"])
def test_jax_keeps_no_program_for_each_value(call, caplog):
    x = jnp.asarray(np.float32([[0, 1, 3], [2, 0, 1]]))

    def gradient(value):
        if call not in CALLS:
            return hm.cross_entropy_and_grad(x, [0, 1], grad_scale=value)[1]
        return jax.grad(lambda x: jnp.square(CALLS[call](x, value)).sum())(x)

    gradient(0.9)
    assert compilations(caplog, gradient, 0.6, 0.7, 0.8) == 0


MORE_CALLS = {
    "softmax, beta": lambda x, value: hm.softmax(x, out=x * 0, beta=value),
    "softmax_backward, alpha": lambda x, value: hm.softmax_backward(x, x, alpha=value),
    "chi2, cutoff": lambda x, value: hm.gaussians.chi2([1], [[1, 1]], [np.eye(2)], x, 1, cutoff=value),
}


@pytest.mark.parametrize("call", CALLS | MORE_CALLS)
@pytest.mark.parametrize("convert", [torch.tensor, np.array])
def test_a_learned_option_is_refused(call, convert):
    x, value = convert([[0.0, 1, 3], [2, 0, 1]]), torch.tensor(0.5, requires_grad=True)
    with pytest.raises(TypeError, match=f"{call.split()[-1]} .*detach"):
        (CALLS | MORE_CALLS)[call](x, value)


def test_a_detached_option_is_its_number():
    x = torch.tensor([0.0, 1, 3])
    assert torch.equal(hm.softmax(x, temperature=torch.tensor(0.5)), hm.softmax(x, temperature=0.5))


@pytest.mark.parametrize("convert", [torch.tensor, jnp.asarray])
def test_lists_and_numbers_beside_float64_stay_float64(convert):
    x, tenths, target = np.array([[0.0, 1, 3]]), [0.1, 0.2, 0.7], [1]
    with jax.enable_x64(True):
        given = convert(x)
        for b in (0.1, tenths):
            assert_judged_right(hm.logsumexp(given, b=b), "logsumexp", x, b=b)
        assert_judged_right(hm.softmax_backward(given, [tenths]), "softmax_backward", x, [tenths])
        assert_judged_right(hm.cross_entropy(given, [tenths]), "cross_entropy", x, [tenths])
        options = {"weight": tenths, "reduction": "none"}
        loss, gradient = hm.cross_entropy_and_grad(given, target, grad_scale=[0.1], **options)
        assert loss.dtype == gradient.dtype == given.dtype
        assert_judged_right(loss, "cross_entropy", x, target, **options)
        assert_judged_right(gradient, "cross_entropy_grad", x, target, grad_scale=[0.1], **options)
