"""Whether a kernel should take a call. Each function gives the reason why not, or None.

They are asked at every call, since a model can be moved, cast or traced after `accelerate`.
"""

from typing import Any

import torch
from torch import Tensor

from halfmax.backends.cpu.targets import formats_with_matrix_instructions

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HALF_FORMATS = (torch.float16, torch.bfloat16)
_FORMATS = (*_HALF_FORMATS, torch.float32)
OTHER_DEVICE = "PyTorch's kernels are as fast on this device"

# Up to this many rows, reading the other operand takes most of the time, and the kernels read it faster.
FEW_ROWS, FEW_NATIVE_ROWS = 16, 4
# Below these, calling a kernel takes longer than the kernel saves. Products are counted in multiplications.
MIN_PRODUCTS, MIN_PRODUCTS_WHERE_PYTORCH_IS_FAST, MIN_SOFTMAX_ELEMENTS = 1 << 14, 1 << 18, 1 << 14
SMALL = "PyTorch is as fast on a small input"


def _native_formats() -> tuple[Any, ...]:
    """The formats that PyTorch can multiply without widening on this CPU, and so faster than float32 arithmetic."""
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()
    on_arm = [name for name, feature in {"bfloat16": "bf16", "float16": "fp16_arith"}.items() if features.get(feature)]
    with_library = on_arm if torch.backends.mkldnn.is_available() else []
    return tuple(getattr(torch, name) for name in (*formats_with_matrix_instructions(), *with_library))


NATIVE_FORMATS = _native_formats()


def against_device(module: Any) -> str | None:
    return None if all(each.is_cpu for each in module.parameters()) else OTHER_DEVICE


def against_tensors(*tensors: Any) -> str | None:
    """What rules out every kernel."""
    for each in tensors:
        if each is not None and (type(each) not in _PLAIN_TYPES or each.is_nested or each.layout != torch.strided):
            return "a tensor is quantized, sharded, nested or otherwise not plain"
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return "a traced or exported model keeps PyTorch's operators"
    return None


def against_cpu_kernel(first: Any, *others: Any) -> str | None:
    if reason := against_tensors(first, *others):
        return reason
    if not first.is_cpu:
        return OTHER_DEVICE
    return None if first.dtype in _FORMATS else "only float16, bfloat16 and float32 gain"


def autocast_format(tensor: Tensor) -> Any:
    """The format in which PyTorch would multiply it."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype in _FORMATS
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def against_product(dtype: Any, rows: int, row_products: int, is_differentiated: bool) -> str | None:
    """For a linear layer's rows or attention's queries, each of which takes `row_products` multiplications."""
    reason = against_format(dtype)
    if reason is None:
        return SMALL if rows * row_products < MIN_PRODUCTS and not is_differentiated else None
    if is_differentiated or rows > (FEW_ROWS if dtype == torch.float32 else FEW_NATIVE_ROWS):
        return reason
    return SMALL if rows * row_products < MIN_PRODUCTS_WHERE_PYTORCH_IS_FAST else None


def against_attention(dtype: Any, query: Tensor, key: Tensor, is_differentiated: bool, is_eager: bool) -> str | None:
    queries, products = query.shape[-2], 2 * query.numel() * key.shape[-2]
    if against_format(dtype) is None:
        return None
    # An eager function writes all its scores to memory, so on a large call the kernel gains in float32 too.
    if is_eager and dtype == torch.float32 and products >= MIN_PRODUCTS_WHERE_PYTORCH_IS_FAST:
        return None
    return against_product(dtype, queries, products // max(queries, 1), is_differentiated)


def against_format(dtype: Any) -> str | None:
    """For a product with many rows."""
    if dtype == torch.float32:
        return "in float32, PyTorch is as fast in training and on more than a few rows"
    if dtype in NATIVE_FORMATS:
        return "this CPU has 16-bit matrix instructions, which PyTorch uses"
    return None
