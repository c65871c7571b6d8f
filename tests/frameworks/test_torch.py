from functools import partial

import numpy as np
import pytest
import torch
from frameworks.calls import CALLS, inputs
from support import FORWARD, run_python
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import halfmax as hm
from halfmax.core.declaration import OPS

every_call = pytest.mark.parametrize("call", CALLS)
every_forward_op = pytest.mark.parametrize("op", FORWARD)


def tensors():
    return [torch.tensor(each, requires_grad=True) for each in inputs()]


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@every_call
def test_gradcheck(call):
    function = partial(CALLS[call], torch)
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(
        function, tensors(), check_forward_ad=True, check_batched_forward_grad=True, **options
    )
    assert torch.autograd.gradgradcheck(function, tensors(), check_fwd_over_rev=True, **options)


class Recorder(TorchDispatchMode):
    def __init__(self):
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "halfmax":
            self.calls[operator] = arguments
        return operator(*arguments, **options or {})


def test_every_operator_that_a_graph_can_hold_passes_opcheck():
    x, z = (each.detach().float().permute(2, 0, 1).requires_grad_() for each in tensors())
    mask, index = z.detach()[:, :1] > -1, torch.zeros(5, 3, dtype=torch.long)
    with Recorder() as recorder:
        results = [
            hm.softmax(x, (0, 2), where=mask, temperature=0.7),
            hm.log_softmax(x, 1),
            hm.logsumexp(x, (1, 2), where=mask),
            hm.logsumexp(x, 1, b=z[0], return_sign=True)[0],
            hm.softmax_backward(x, z),
            hm.log_softmax_backward(x, z),
            hm.attention(x, z, z, causal=True),
            hm.linear(x, z[0]),
            hm.linear_cross_entropy(x, z[0], index),
            hm.linear_log_prob(x, z[0], index),
            hm.kl_divergence(x, z),
            hm.js_divergence(x, z),
            hm.topk_softmax(x, 2)[0],
            hm.sample(x.detach(), top_k=2) * x[..., 0],
            hm.log_prob(x, index),
            hm.entropy(x, 0, softcap=2.0),
            hm.cross_entropy(x, index, label_smoothing=0.1, reduction="none"),
        ]
        torch.autograd.grad([each.sum() for each in results], x)
    only_within_others = {
        "row_losses_with_cross",
        "kl_sums",
        "js_sums",
        "sorted_softmax",
        "linear_product",
    }
    assert {each._opname for each in recorder.calls} == set(OPS) - only_within_others
    for operator, arguments in recorder.calls.items():
        given = [each.detach().requires_grad_(each is x) if torch.is_tensor(each) else each for each in arguments]
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        assert set(torch.library.opcheck(operator, tuple(given), test_utils=checks).values()) == {"SUCCESS"}


f = torch.func
TRANSFORMS = {
    "grad": f.grad,
    "hessian": f.hessian,
    "forward over forward": lambda function: f.jacfwd(f.jacfwd(function)),
    "reverse over forward": lambda function: f.jacrev(f.jacfwd(function)),
    "reverse over reverse": lambda function: f.jacrev(f.jacrev(function)),
    "third order": lambda function: f.jacrev(f.jacrev(f.grad(function))),
    "vmap of grad": lambda function: lambda x: f.vmap(f.grad(function), in_dims=1)(x),
    "grad of vmap": lambda function: f.grad(lambda x: f.vmap(function)(x).sum()),
    "functionalize": f.functionalize,
}


@every_forward_op
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_agree_with_pytorch(op, transform):
    x = randn(2, 3, dtype=torch.float64)
    ours, theirs = (
        TRANSFORMS[transform](lambda x, library=library: getattr(library, op)(x, -1).sin().sum())(x)
        for library in (hm, torch)
    )
    assert theirs.abs().max() > 1e-4
    assert_close(ours, theirs)


def test_forward_mode_keeps_the_kernels_value():
    x = torch.tensor([25.0, 0, 0, -torch.inf])
    value, change = f.jvp(hm.log_softmax, (x,), (torch.tensor([0.0, 0, 0, 2]),))
    assert torch.equal(value, hm.log_softmax(x)) and value[0] < 0
    assert change.tolist() == [0, 0, 0, 2]


def test_vmap_over_the_mask_alone():
    x, masks = randn(5), randn(3, 5) > -0.5
    assert torch.equal(f.vmap(lambda where: hm.softmax(x, where=where))(masks), hm.softmax(x.expand(3, 5), where=masks))


def test_a_weight_of_zero_still_has_a_derivative():
    b = torch.tensor([0.0, 1.0], requires_grad=True)
    hm.logsumexp(torch.tensor([1.0, 0.0]), b=b).backward()
    assert_close(b.grad, torch.tensor([np.e, 1.0]))


def model(x, where):
    attention = hm.softmax(2 * x, where=where, temperature=0.5)
    return hm.logsumexp(attention + hm.log_softmax(x, dim=(0, 1), dtype=torch.float32), -1).sum()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_with_dynamic_shapes(backend):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for turn, shape in enumerate([(4, 100), (7, 301), (20, 9)]):
        x, where = randn(*shape).requires_grad_(), randn(shape[1]) > -1
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            got = compiled(x, where)
        expected = model(x, where)
        assert_close(got, expected)
        assert_close(torch.autograd.grad(got, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize("transform", ["grad", "hessian", "vmap of grad"])
def test_transforms_inside_compile(transform):
    torch.compiler.reset()
    function = TRANSFORMS[transform](lambda x: hm.softmax(x).sin().sum())
    x = randn(2, 3, dtype=torch.float64)
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@pytest.mark.parametrize("call", ["hm.softmax(x, out=out)", "hm.log_prob(x.expand(2, 2), out.long() * 0).exp()"])
def test_a_first_call_inside_compile_is_not_undone_by_an_eager_one(call):
    source = f"""
        import torch, halfmax as hm
        def function(x, out):
            return {call}
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        compiled(torch.zeros(2), torch.ones(2))
        function(torch.zeros(2), torch.ones(2))
        with torch.compiler.set_stance("fail_on_recompile"):
            print(compiled(torch.zeros(2), torch.ones(2)).round(decimals=5).tolist())
    """
    assert run_python(source) == "[0.5, 0.5]"


def test_an_exported_graph_is_differentiable():
    class Module(torch.nn.Module):
        def forward(self, x):
            return hm.log_softmax(x)

    x = randn(3, 5).requires_grad_()
    exported = torch.export.export(Module(), (x.detach(),)).module()
    assert_close(torch.autograd.grad(exported(x)[0, 0], x), torch.autograd.grad(x.log_softmax(-1)[0, 0], x))


@every_forward_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_gives_pytorchs_format(op, dtype):
    x = randn(3, 5, dtype=dtype)
    with torch.autocast("cpu"):
        assert getattr(hm, op)(x, -1).dtype == getattr(torch, op)(x, -1).dtype


def test_meta_tensors_inference_mode_and_integers():
    meta = hm.logsumexp(torch.empty(3, 5, device="meta", dtype=torch.float16), 0, dtype="float32")
    assert (meta.device.type, meta.shape, meta.dtype) == ("meta", (5,), torch.float32)
    with torch.inference_mode():
        assert hm.softmax(torch.nn.Parameter(torch.zeros(2))).tolist() == [0.5, 0.5]
    assert_close(hm.softmax(torch.tensor([1, 2])), torch.tensor([1.0, 2.0]).softmax(0))


def test_channels_last_and_a_stride_zero_upstream_gradient():
    x = randn(2, 100, 3, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    y = hm.log_softmax(x, 1)
    assert y.stride() == x.stride()
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(x.log_softmax(1).sum(), x))


def test_a_lazily_negated_view():
    x = torch.complex(torch.zeros(3), randn(3)).conj().imag
    assert x.is_neg()
    assert_close(hm.softmax(x), x.softmax(0))


def test_out_is_refused_with_autograd_and_bumps_the_version():
    weight, saved = torch.ones(3, requires_grad=True), randn(3)
    with pytest.raises(RuntimeError, match="out= does not support automatic differentiation"):
        hm.softmax(weight, out=saved)
    loss = (weight * saved).sum()
    assert hm.softmax(saved, out=saved) is saved
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_other_devices_and_sparse_tensors_are_named():
    with pytest.raises(ValueError, match="dy is on meta"):
        hm.softmax_backward(torch.ones(2), torch.ones(2, device="meta"))
    with pytest.raises(TypeError, match="sparse"):
        hm.softmax(torch.ones(2).to_sparse())
    with pytest.raises(TypeError, match=r"x holds .*complex64"):
        hm.softmax(torch.ones(2, dtype=torch.complex64))


def test_it_runs_on_pytorchs_threads_and_in_forked_workers():
    source = """
        import os, threading, torch, halfmax as hm
        x = torch.randn(2000, 301)
        torch.set_num_threads(1)
        expected = hm.softmax(x)
        before = len(os.listdir("/proc/self/task"))
        torch.set_num_threads(3)
        assert torch.equal(hm.softmax(x), expected) and torch.equal(hm.softmax(x[:1]), expected[:1])
        print(len(os.listdir("/proc/self/task")) >= before + 2, threading.active_count())
        loader = torch.utils.data.DataLoader(
            [x] * 4, None, num_workers=2, collate_fn=hm.softmax, multiprocessing_context="fork"
        )
        print(all(torch.equal(each, expected) for each in loader))
        if os.fork() == 0:
            os._exit(0 if (hm.softmax(x).numpy() == expected.numpy()).all() else 1)
        print(os.wait()[1])
    """
    assert run_python(source).split() == ["True", "1", "True", "0"]


def test_without_pytorchs_private_names_calls_take_a_public_way():
    source = """
        import torch, halfmax as hm
        hidden = ["_are_functorch_transforms_active", "_len_torch_dispatch_stack", "_is_tracing", "_has_storage",
                  "_AutoDispatchBelowAutograd"]
        kept = {name: vars(torch._C).pop(name) for name in hidden}
        import halfmax.frontends.torch.private as private
        kept.pop("_AutoDispatchBelowAutograd")
        vars(torch._C).update(kept)  # PyTorch itself needs them.
        x = torch.zeros(1, 2, requires_grad=True)
        hm.cross_entropy(hm.softmax(x), torch.tensor([0])).backward()
        print(private.is_eager(), x.grad.tolist(), hm.softmax(x.detach(), out=torch.ones(1, 2)).tolist())
    """
    assert run_python(source) == "False [[-0.25, 0.25]] [[0.5, 0.5]]"
