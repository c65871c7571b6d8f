"""The ONNX standard's node tests for Attention, at their own tolerances."""

import numpy as np
from contract.test_onnx import one_node_cases
from onnx.helper import get_attribute_value

import halfmax as hm


def by_halfmax(attributes, query, key, value, mask=None, past_key=None, past_value=None, lengths=None):
    is_flat = query.ndim == 3
    if is_flat:
        heads = attributes["q_num_heads"], attributes["kv_num_heads"], attributes["kv_num_heads"]
        query, key, value = (
            each.reshape(*each.shape[:2], count, -1).swapaxes(1, 2)
            for each, count in zip((query, key, value), heads, strict=True)
        )
    offsets = np.zeros(len(query), int) if lengths is None else lengths - query.shape[2]
    if past_key is not None:
        key, value = np.concatenate([past_key, key], 2), np.concatenate([past_value, value], 2)
        offsets += past_key.shape[2]
    if mask is not None:
        mask = np.broadcast_to(mask, (*query.shape[:3], mask.shape[-1]))
    y = np.stack(
        [
            one_sequence(attributes, *inputs, None if mask is None else mask[at], lengths is not None, offsets[at])
            for at, inputs in enumerate(zip(query, key, value, strict=True))
        ]
    )
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if is_flat else y


def one_sequence(attributes, query, key, value, mask, is_padded, offset):
    """ONNX puts query i at the position offset + i. Cutting the keys after the last query's gives our alignment."""
    causal, left, right = (attributes.get(name, -1) for name in ("is_causal", "left_window_size", "right_window_size"))
    queries, keys = query.shape[1], key.shape[1] if mask is None else mask.shape[-1]
    keys = min(keys, offset + queries) if causal == 1 or is_padded else keys
    options = {"scale": attributes.get("scale"), "softcap": attributes.get("softcap") or None, "where": True}
    if mask is not None:
        options["where" if mask.dtype == bool else "bias"] = mask[..., :keys]
    if causal == 1 and keys == offset + queries:
        options |= {"causal": True, "window": left + 1 or None}
    else:
        age = offset + np.arange(queries)[:, None] - np.arange(keys)
        right = 0 if causal == 1 else right
        options["where"] = options["where"] & ((left < 0) | (age <= left)) & ((right < 0) | (-age <= right))
    return hm.attention(query, key[:, :keys], value[:, :keys], **options)


def test_attention_nodes():
    """Only Y is compared: the other outputs are the cache and the score matrix."""
    cases = [case for case in one_node_cases() if case.model.graph.node[0].op_type == "Attention"]
    assert len(cases) >= 93
    for case in cases:
        node = case.model.graph.node[0]
        attributes = {each.name: get_attribute_value(each) for each in node.attribute}
        for arrays, (expected, *_) in case.data_sets:
            given = iter(arrays)
            got = by_halfmax(attributes, *[next(given) if name else None for name in node.input])
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), case.name
            rtol = 2.0**-6 if expected.dtype.name == "bfloat16" else case.rtol  # As in ONNX's own runner.
            np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, case.atol, err_msg=case.name)
