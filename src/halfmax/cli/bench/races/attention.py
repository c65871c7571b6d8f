"""`attention` against PyTorch's `scaled_dot_product_attention` and ONNX Runtime, on tensors.

"folded" passes the heads that share a key head as the queries of one head, which is PyTorch's quickest way to decode.
ONNX Runtime has no bfloat16 attention on CPUs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import halfmax as hm
from halfmax.cli.bench.races import Race

JUDGED_QUERIES = 4


class Case(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    size: int
    queries: int
    keys: int
    causal: bool = False

    def __str__(self) -> str:
        shape = f"{self.batch} x {self.heads}/{self.key_heads} x {self.size}, {self.queries} x {self.keys}"
        return shape + ", causal" * self.causal


DECODING = [
    Case(1, 9, 3, 64, 1, 512),
    Case(1, 12, 12, 64, 1, 1024),
    Case(1, 32, 8, 64, 1, 2048),
    Case(4, 28, 4, 128, 1, 1500),
    Case(1, 32, 8, 128, 1, 8192),
    Case(1, 8, 4, 256, 1, 4096),
    Case(1, 8, 1, 128, 1, 32768),
]
PROMPTS = [
    Case(16, 12, 12, 64, 64, 64),
    Case(8, 12, 12, 64, 128, 128),
    Case(1, 32, 8, 128, 256, 256, True),
    Case(2, 12, 12, 64, 512, 512),
    Case(1, 12, 12, 64, 1024, 1024, True),
    Case(1, 6, 6, 64, 1500, 1500),
    Case(1, 4, 1, 128, 4096, 4096, True),
]
CHUNKS = [Case(1, 32, 8, 128, 4, 4096, True), Case(1, 9, 3, 64, 32, 2048, True)]
TRAINING = [Case(4, 12, 12, 64, 128, 128, True), Case(1, 9, 3, 64, 512, 512, True)]


def races(seed: int, quick: bool) -> Iterator[Race]:
    rng = np.random.default_rng(seed)
    for kind, cases in (("decoding", DECODING), ("prompts", PROMPTS), ("chunks", CHUNKS)):
        cases = [_fresh(rng, each) for each in cases] if seed else cases
        for dtype in ["bfloat16"] if quick else ["bfloat16", "float16", "float32"]:
            for case in cases[:1] if quick else cases:
                group = f"{kind}, {'float32' if dtype == 'float32' else '16 bits'}"
                yield _race(group, case, getattr(torch, dtype), torch.Generator().manual_seed(seed))
    for case in [] if quick else TRAINING:
        for dtype in ("bfloat16", "float32"):
            yield _training_race(case, getattr(torch, dtype), torch.Generator().manual_seed(seed))


def _fresh(rng: np.random.Generator, like: Case) -> Case:
    """A case of the same kind, with other heads and lengths, and about as much work."""
    longest = 4096 if like.queries == like.keys else 32768
    keys = int(np.clip(like.keys * 2 ** rng.uniform(-1, 1), 512 if like.queries == 1 else 64, longest))
    queries = keys if like.queries == like.keys else like.queries
    size, group = int(rng.choice([64, 64, 80, 96, 128, 128, 256])), int(rng.choice([1, 2, 3, 4, 6, 8]))
    heads = like.heads * (like.size * like.keys * like.queries) / (size * keys * queries)
    key_heads = max(1, round(heads / group))
    return Case(like.batch, key_heads * group, key_heads, size, queries, keys, like.causal)


def _operands(case: Case, dtype: Any, generator: Any) -> list[Any]:
    lengths = ((case.heads, case.queries), (case.key_heads, case.keys), (case.key_heads, case.keys))
    return [torch.randn(case.batch, *each, case.size, generator=generator).to(dtype) for each in lengths]


def _race(group: str, case: Case, dtype: Any, generator: Any) -> Race:
    query, key, value = inputs = _operands(case, dtype, generator)
    ours, peers = partial(hm.attention, *inputs, causal=case.causal), {"torch": _pytorch(case, inputs)}
    if case.queries == 1:
        folded = query.reshape(case.batch, case.key_heads, -1, case.size)
        peers["folded"] = partial(scaled_dot_product_attention, folded, key, value)
    if dtype != torch.bfloat16 and find_spec("onnxruntime") and case.queries in (1, case.keys):
        peers |= _onnx_runtime(case, [each.numpy() for each in inputs])
    name = f"{str(dtype).removeprefix('torch.')} {case}"
    return Race(group, name, ours, peers, lambda: _is_within_bound(case, inputs, ours()))


def _training_race(case: Case, dtype: Any, generator: Any) -> Race:
    inputs = [each.requires_grad_() for each in _operands(case, dtype, generator)]
    dy = torch.randn(inputs[0].shape, generator=generator).to(dtype)

    def with_gradients(forward: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(forward(), inputs, dy)

    def is_within_bound() -> bool:
        got, arrays = _array(ours()[0][0]), [_array(each[0]) for each in (*inputs, dy)]
        options = {"by": "query", "causal": case.causal, "compute": "float64"}
        return not hm.reference.violations(got, "attention_gradient", *arrays, **options).any()

    ours = with_gradients(partial(hm.attention, *inputs, causal=case.causal))
    name = f"{str(dtype).removeprefix('torch.')} {case}"
    return Race("with gradients", name, ours, {"torch": with_gradients(_pytorch(case, inputs))}, is_within_bound)


def _pytorch(case: Case, inputs: list[Any]) -> Callable[[], Any]:
    options: dict[str, Any] = {"is_causal": case.causal}
    if case.causal and case.queries != case.keys:
        options = {"attn_mask": torch.ones(case.queries, case.keys, dtype=torch.bool).tril(case.keys - case.queries)}
    return partial(scaled_dot_product_attention, *inputs, enable_gqa=case.heads != case.key_heads, **options)


def _onnx_runtime(case: Case, arrays: list[Any]) -> dict[str, Callable[[], Any]]:
    """The standard's Attention operator, and Microsoft's GroupQueryAttention for a causal call, with its cache bound
    as both input and output, or else its MultiHeadAttention."""
    query, key, value = arrays

    def by_token(array: Any) -> Any:
        return np.ascontiguousarray(array.swapaxes(1, 2)).reshape(case.batch, array.shape[2], -1)

    standard = _session("Attention", "", {"q": query, "k": key, "v": value}, {}, is_causal=int(case.causal))
    if case.causal or case.queries == 1:
        new = {"k": by_token(key[:, :, -case.queries :]), "v": by_token(value[:, :, -case.queries :])}
        cache = {"past_k": key.copy(), "past_v": value.copy()}
        lengths = {"last": np.full(case.batch, case.keys - 1, np.int32), "total": np.array([case.keys], np.int32)}
        inputs, heads = {"q": by_token(query), **new, **cache, **lengths}, {"kv_num_heads": case.key_heads}
        own = _session("GroupQueryAttention", "com.microsoft", inputs, cache, num_heads=case.heads, **heads)
    else:
        group = case.heads // case.key_heads
        inputs = {"q": by_token(query), "k": by_token(key.repeat(group, 1)), "v": by_token(value.repeat(group, 1))}
        own = _session("MultiHeadAttention", "com.microsoft", inputs, {}, num_heads=case.heads)
    return {"onnx": standard, "onnx fused": own}


def _session(op: str, domain: str, inputs: dict[str, Any], cache: dict[str, Any], **attributes: int) -> Any:
    import onnxruntime
    from onnx import helper

    def described(name: str, array: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    outputs = {"y": inputs["q"], **{f"new_{name}": array for name, array in cache.items()}}
    node = helper.make_node(op, list(inputs), list(outputs), domain=domain, **attributes)
    graph = helper.make_graph([node], op, *([described(*each) for each in io.items()] for io in (inputs, outputs)))
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in inputs.items()}
    for name, each in values.items():
        binding.bind_ortvalue_input(name, each)
    binding.bind_output("y")
    for name in cache:
        binding.bind_ortvalue_output(f"new_{name}", values[name])
    return lambda: (session.run_with_iobinding(binding), values)[0]  # It keeps the bound arrays alive.


def _is_within_bound(case: Case, inputs: list[Any], y: Any) -> bool:
    """The last queries of the last head."""
    got, query = (_array(each[-1, -1, -JUDGED_QUERIES:]) for each in (y, inputs[0]))
    key, value = (_array(each[-1, -1]) for each in inputs[1:])
    return not hm.reference.violations(got, "attention", query, key, value, causal=case.causal, compute="float64").any()


def _array(tensor: Any) -> Any:
    return tensor.detach().float().numpy().astype(str(tensor.dtype).removeprefix("torch."))
