"""Appending to a dynamic cache in place. transformers copies all the keys and values to add one token's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

# The room left after each copy is this many tokens and an eighth of the length, so copying costs O(1) a token.
_MIN_ROOM = 64


class Buffer:
    """Memory with room for more tokens. What it has handed out is never written again."""

    def __init__(self) -> None:
        self.memory: Any = None
        self.end = 0
        self.latest: Tensor | None = None
        """The view that ends at `end`. If the layer holds anything else, it has been cropped or reordered."""

    def cat(self, old: Tensor, new: Tensor) -> Tensor:
        """`torch.cat([old, new], -2)`."""
        length, added = old.shape[-2], new.shape[-2]
        if old is not self.latest or self.end + added > self.memory.shape[-2]:
            capacity = length + added + _MIN_ROOM + length // 8
            self.memory, self.end = old.new_empty((*old.shape[:-2], capacity, old.shape[-1])), length
            self.memory.narrow(-2, 0, length).copy_(old)
        self.memory.narrow(-2, self.end, added).copy_(new)
        self.end += added
        self.latest = self.memory.narrow(-2, self.end - length - added, length + added)
        return self.latest


def _fits(old: Any, new: Tensor) -> bool:
    if old is None or old.ndim != 4 or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    have, add = old.shape, new.shape
    return old.dtype == new.dtype and have[:2] == add[:2] and have[3:] == add[3:]


class AppendingLayer(DynamicLayer):
    buffers: tuple[Buffer, Buffer]

    def update(self: Any, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not (_fits(self.keys, key_states) and _fits(self.values, value_states)):
            return super().update(key_states, value_states, *args, **kwargs)
        self.keys = self.buffers[0].cat(self.keys, key_states)
        self.values = self.buffers[1].cat(self.values, value_states)
        return self.keys, self.values


class AppendingWindowLayer(DynamicSlidingWindowLayer):
    buffers: tuple[Buffer, Buffer]

    def update(self: Any, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if getattr(self, "record_past", False) or not (
            _fits(self.keys, key_states) and _fits(self.values, value_states)
        ):
            return super().update(key_states, value_states, *args, **kwargs)
        self.cumulative_length += key_states.shape[-2]
        keys, values = self.buffers[0].cat(self.keys, key_states), self.buffers[1].cat(self.values, value_states)
        self.keys = self.buffers[0].latest = keys[:, :, -self.sliding_window + 1 :]
        self.values = self.buffers[1].latest = values[:, :, -self.sliding_window + 1 :]
        return keys, values


_REPLACEMENTS = {DynamicLayer: AppendingLayer, DynamicSlidingWindowLayer: AppendingWindowLayer}


@contextmanager
def appending_in_place(cache: Any, is_seen: bool) -> Iterator[None]:
    """Afterwards the layers are transformers' own again, and if the program will see them, they have no spare room."""
    cache = getattr(cache, "self_attention_cache", cache)
    layers = [] if getattr(cache, "offloading", False) else getattr(cache, "layers", [])
    changed = [(layer, type(layer)) for layer in layers if type(layer) in _REPLACEMENTS]
    for layer, cls in changed:
        layer.__class__, layer.buffers = _REPLACEMENTS[cls], (Buffer(), Buffer())
    try:
        yield
    finally:
        for layer, cls in changed:
            if is_seen and layer.keys is not None and layer.buffers[0].memory is not None:
                layer.keys = layer.keys.clone(memory_format=torch.contiguous_format)
                layer.values = layer.values.clone(memory_format=torch.contiguous_format)
            layer.__class__ = cls
            del layer.buffers
