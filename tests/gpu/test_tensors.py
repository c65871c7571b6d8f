"""What PyTorch users rely on besides values: gradients, compilers, streams, graphs and large tensors."""

import mmap

import pytest
import torch
from frameworks.calls import inputs
from gpu import subjects
from gpu.interpreter import DEVICE, HAS_GPU
from gpu.stand_in import tensors_passing_for_cuda
from support import assert_judged_right
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import halfmax as hm
from halfmax.verify.arrays import as_numpy

needs_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="the interpreter has no streams or graphs")


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)


def model(x, target):
    attention = hm.softmax(2 * x, where=x[0] > -1, temperature=0.5)
    log_prob, entropy = hm.log_prob_and_entropy(attention + hm.log_softmax(x, 0), target, softcap=5.0)
    return (log_prob * entropy + hm.logsumexp(x, -1)).sum() + hm.cross_entropy(x, target, label_smoothing=0.1)


def by_pytorch(x, target):
    attention = torch.softmax((4 * x).masked_fill(x[0] <= -1, -torch.inf), -1)
    log_p = torch.log_softmax(5 * torch.tanh((attention + torch.log_softmax(x, 0)) / 5), -1)
    scores = log_p.gather(1, target[:, None])[:, 0] * -(log_p.exp() * log_p).sum(1)
    return (scores + torch.logsumexp(x, -1)).sum() + torch.nn.functional.cross_entropy(x, target, label_smoothing=0.1)


def value_and_gradient(function, x, target):
    value = function(x.requires_grad_(), target)
    return value, torch.autograd.grad(value, x)[0]


def test_gradients_run_kernels_and_agree_with_pytorch(loops_run):
    x, target = randn(6, 20, dtype=torch.float64), torch.arange(6, device=DEVICE)
    got = value_and_gradient(model, x, target)
    assert len(loops_run) == 10
    assert_close(got, value_and_gradient(by_pytorch, x, target), rtol=1e-12, atol=1e-13)


def test_second_derivatives_and_vmap(loops_run):
    x = torch.tensor(inputs()[0][0], device=DEVICE)
    ours, theirs = (torch.func.hessian(lambda x, f=f: f(x, -1).sin().sum())(x) for f in (hm.softmax, torch.softmax))
    assert_close(ours, theirs)
    loops_run.clear()
    assert torch.equal(torch.func.vmap(hm.log_softmax)(x), hm.log_softmax(x))
    assert loops_run == ["whole rows"] * 2


def test_tracing_cuda_tensors_finds_the_operators():
    with FakeTensorMode():
        x, target = torch.empty(6, 20, device="cuda"), torch.empty(6, dtype=torch.int64, device="cuda")
        graph = make_fx(lambda x, target: (hm.softmax(x), hm.log_prob(x, target)))(x, target)
    assert "halfmax.softmax" in graph.code and "halfmax.row_losses" in graph.code


def test_the_operator_has_a_cuda_kernel(loops_run):
    x, cuda = randn(6, 20), torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    (node,) = [each for each in make_fx(lambda x: hm.softmax(x))(x).graph.nodes if each.op == "call_function"]
    loops_run.clear()
    assert torch.equal(node.target.redispatch(cuda, x, *node.args[1:]), hm.softmax(x))
    assert loops_run == ["whole rows"] * 2


def passing_for_cuda_at_run_time(graph, _):
    def run(arguments):
        with tensors_passing_for_cuda():
            return graph(*arguments)

    run._boxed_call = True
    return run


def test_compiled_code_runs_the_same_kernels(loops_run):
    torch.compiler.reset()
    backend = "inductor" if HAS_GPU else aot_autograd(fw_compiler=passing_for_cuda_at_run_time)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    x, target = randn(6, 20), torch.arange(6, device=DEVICE)
    with pytest.MonkeyPatch.context() as patch:
        for name in () if HAS_GPU else ("is_cpu", "is_cuda"):  # Dynamo cannot trace the pretence.
            patch.delattr(torch.Tensor, name)
        got = value_and_gradient(compiled, x, target)
    assert len(loops_run) == 10
    assert_close(got, value_and_gradient(by_pytorch, x, target))


@pytest.mark.parametrize("bad", [4, -3, 2**32 + 1, 2**62])
def test_a_class_out_of_range_gives_its_row_nan_and_reads_nothing(bad, loops_run):
    target = torch.tensor([1, bad], device=DEVICE)
    loss, gradient = hm.cross_entropy_and_grad(torch.zeros(2, 4, device=DEVICE), target, reduction="none")
    assert loss.isnan().tolist() == [False, True]
    assert gradient[0].tolist() == pytest.approx([0.25, -0.75, 0.25, 0.25]) and gradient[1].isnan().all()


@pytest.mark.parametrize(("shape", "axis"), [((3, 40), 1), ((3, 1001), 1), ((3, 40), 0)])
def test_offsets_beyond_32_bits(shape, axis, loops_run):
    stride, x = 2**30 + 8, randn(*shape, dtype=torch.float16)
    if HAS_GPU:
        memory = torch.empty(2 * stride + 2048, dtype=x.dtype, device=DEVICE)
    else:  # Only the pages that are touched take memory.
        memory = torch.frombuffer(mmap.mmap(-1, 4 * stride + 4096), dtype=x.dtype)
    spread_out = memory.as_strided(shape, (stride, 1)).copy_(x)
    hm.softmax(spread_out, axis, out=spread_out)
    assert_judged_right(as_numpy(spread_out.contiguous(), "y"), "softmax", as_numpy(x, "x"), axis=axis)


def test_check_passes_the_kernel_and_catches_its_twin_with_a_narrow_sum(loops_run, few_programs):
    options = {"array": "torch", "device": DEVICE, "layouts": [], "widths": None if HAS_GPU else [1500]}
    assert hm.check(hm.log_softmax_backward, "log_softmax_backward", **options).ok
    verdict = hm.check(subjects.narrow_sum, "log_softmax_backward", **options)
    assert verdict.findings[0].cause == "narrow-accumulator"


@needs_a_gpu
def test_a_loss_on_more_than_two_billion_logits():
    x = torch.zeros(16385, 131072, dtype=torch.bfloat16, device=DEVICE)
    x[-1, 0] = 10
    losses = hm.cross_entropy(x, torch.zeros(16385, dtype=torch.int64, device=DEVICE), reduction="none")
    assert_close(losses.cpu(), torch.tensor([11.7835021] * 16384 + [1.9388300]), rtol=5e-7, atol=0)
    assert hm.logsumexp(x, dtype="float32").item() == pytest.approx(21.4876339, rel=5e-7)


@needs_a_gpu
def test_nothing_waits_for_the_gpu_and_a_graph_replays_every_loop():
    x, target = randn(4, 70_000), torch.arange(4, device=DEVICE)

    def calls():
        return [hm.softmax(x), hm.log_softmax(x, 0), hm.softmax(x[:, :1001]), *hm.cross_entropy_and_grad(x, target)]

    calls()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capture fails if anything waits, and misses what another stream is given.
        replayed = calls()
    x.mul_(2)
    graph.replay()
    assert all(map(torch.equal, replayed, calls()))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu_than_the_current_one():
    x = randn(4, 1000)
    assert torch.equal(hm.softmax(x.to("cuda:1")).to(x.device), hm.softmax(x))
    assert torch.cuda.current_device() == 0
