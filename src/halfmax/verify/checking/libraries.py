"""Handing a 2-D input to a kernel, in any memory layout and as an array of its own library."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from halfmax.core.extras import import_extra
from halfmax.core.formats import FLOAT64, Array, Format
from halfmax.verify.arrays import as_tensor

SPARE = 4096
"""Spare elements after each input, so that a kernel that reads past the end does not crash."""


class Placement(NamedTuple):
    """Strides and offset, in elements."""

    row_stride: int
    column_stride: int
    offset: int = 0


LAYOUTS: dict[str, Callable[[int, int], Placement]] = {
    "packed": lambda rows, width: Placement(width, 1),
    "sliced": lambda rows, width: Placement(width + 16, 1),
    "strided": lambda rows, width: Placement(2 * width, 2),
    "transposed": lambda rows, width: Placement(1, rows),
    "reversed": lambda rows, width: Placement(width, -1, width - 1),
    "broadcast": lambda rows, width: Placement(0, 1),
}


def view(memory: Array, shape: tuple[int, ...], placement: Placement) -> Array:
    size = memory.itemsize
    strides = (placement.row_stride * size, placement.column_stride * size)
    return np.ndarray(shape, memory.dtype, memory, placement.offset * size, strides)


def lay_out(values: Array, placement: Placement) -> Array:
    """Flat memory that holds `values` at `placement`, and is long enough to be misread as packed."""
    rows, width = values.shape
    memory = np.zeros(rows * max(placement.row_stride, width) + width + SPARE, values.dtype)
    view(memory, values.shape, placement)[...] = values
    return memory


class Library:
    """NumPy. The other libraries override these methods."""

    layouts = tuple(LAYOUTS)
    mutable = True

    def __init__(self, device: Any) -> None:
        if device not in (None, "cpu"):
            raise ValueError(f"device is {device!r}; accepted with array='numpy': None or 'cpu'")

    def upload(self, memory: Array) -> Any:
        return memory.copy()

    def view(self, memory: Any, shape: tuple[int, ...], placement: Placement) -> Any:
        return view(memory, shape, placement)

    def scope(self, dtype: Format) -> AbstractContextManager[Any]:
        """The context in which the kernel is called, for any setting that this format needs."""
        return nullcontext()


class Torch(Library):
    layouts = tuple(name for name in LAYOUTS if name != "reversed")

    def __init__(self, device: Any) -> None:
        self.torch = import_extra("torch", "torch")
        try:
            self.device = self.torch.device("cpu" if device is None else device)
            self.torch.zeros(1, device=self.device).cpu()
        except Exception as error:  # PyTorch's error for a missing device depends on the build.
            raise ValueError(
                f"device is {device!r}; accepted: a device that PyTorch can use here, such as 'cpu' ({error})"
            ) from None

    def upload(self, memory: Array) -> Any:
        return as_tensor(memory).to(self.device, copy=True)

    def view(self, memory: Any, shape: tuple[int, ...], placement: Placement) -> Any:
        return memory.as_strided(shape, (placement.row_stride, placement.column_stride), placement.offset)


class Jax(Library):
    layouts = ("packed",)
    mutable = False

    def __init__(self, device: Any) -> None:
        self.jax = import_extra("jax", "jax")
        self.device = device
        if device is not None and not isinstance(device, self.jax.Device):
            try:
                platform, _, index = device.partition(":")
                self.device = self.jax.devices(platform)[int(index or 0)]
            except (AttributeError, IndexError, RuntimeError, ValueError):
                present = ", ".join(f"'{each.platform}:{each.id}'" for each in self.jax.devices())
                raise ValueError(f"device is {device!r}; accepted: a jax.Device or {present}") from None

    def view(self, memory: Any, shape: tuple[int, ...], placement: Placement) -> Any:
        return self.jax.device_put(np.array(view(memory, shape, placement)), self.device)

    def scope(self, dtype: Format) -> AbstractContextManager[Any]:
        return self.jax.enable_x64(True) if dtype == FLOAT64 else nullcontext()


LIBRARIES = {"numpy": Library, "torch": Torch, "jax": Jax}
