"""Lets a test written for NumPy arrays run on the GPU, with their strides, alignment and overlaps kept."""

import ctypes
import inspect

import numpy as np
import torch
from gpu.interpreter import DEVICE
from numpy.lib.array_utils import byte_bounds

from halfmax.verify.arrays import as_numpy

MARGIN, POISON = 256, 0xFF
"""The bytes around each array, which read as NaN in every format and must stay as they are."""


class Mirror:
    """A stretch of the host's memory, copied to the GPU."""

    def __init__(self, start, end):
        self.start, self.end, self.first = start, end, MARGIN + start % MARGIN
        self.host = np.ctypeslib.as_array((ctypes.c_uint8 * (end - start)).from_address(start))
        copy = np.full((end - start) // MARGIN * MARGIN + 4 * MARGIN, POISON, "uint8")
        copy[self.first :][: end - start] = self.host
        self.memory = torch.tensor(copy, device=DEVICE)

    def view_of(self, array):
        strides = [each // array.itemsize for each in array.strides]
        offset = (self.first + array.ctypes.data - self.start) // array.itemsize
        return self.memory.view(getattr(torch, array.dtype.name)).as_strided(array.shape, strides, offset)

    def copy_back(self):
        before, inside, after = np.split(self.memory.cpu().numpy(), [self.first, self.first + len(self.host)])
        assert (before == POISON).all() and (after == POISON).all(), "a kernel wrote outside its arrays"
        self.host[:] = inside


def on_mirrors(function):
    def call(*arguments, **options):
        given = inspect.signature(function).bind(*arguments, **options).arguments
        arrays = {name: _forwards(value) for name, value in given.items() if _is_numeric(value)}
        mirrors = _mirrors(arrays.values())
        tensors = {name: _view(mirrors, array) for name, array in arrays.items()}
        results = function(**given | tensors)
        for mirror in mirrors:
            mirror.copy_back()
        if given.get("out") is not None:
            return given["out"]
        return tuple(map(_fetched, results)) if isinstance(results, tuple) else _fetched(results)

    return call


def _is_numeric(value):
    return type(value) is np.ndarray and value.dtype.kind in "biufVc"


def _forwards(array):
    return array.copy() if min(array.strides, default=0) < 0 else array  # PyTorch has no negative strides.


def _mirrors(arrays):
    spans = []
    for start, end in sorted(byte_bounds(each) for each in arrays if each.size):
        if spans and start < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    return [Mirror(*span) for span in spans]


def _view(mirrors, array):
    if not array.size:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=DEVICE)
    return next(each for each in mirrors if each.start <= array.ctypes.data < each.end).view_of(array)


def _fetched(tensor):
    assert tensor.device.type == DEVICE
    return as_numpy(tensor, "the result")[()]
