"""Check the installed SciPy, PyTorch and JAX on the CPU, and print the table in docs/checking.md."""

from functools import partial

import jax
import scipy
import torch

import halfmax as hm

FORMATS = ("float16", "bfloat16", "float32")


def torch_backward(function):
    return lambda y, dy: function(dy, y, -1, y.dtype)


# name: (op, array library, kernel)
KERNELS = {
    "torch.softmax": ("softmax", "torch", partial(torch.softmax, dim=-1)),
    "torch.log_softmax": ("log_softmax", "torch", partial(torch.log_softmax, dim=-1)),
    "torch.logsumexp": ("logsumexp", "torch", partial(torch.logsumexp, dim=-1)),
    "torch._softmax_backward_data": (
        "softmax_backward",
        "torch",
        torch_backward(torch._softmax_backward_data),
    ),
    "torch._log_softmax_backward_data": (
        "log_softmax_backward",
        "torch",
        torch_backward(torch._log_softmax_backward_data),
    ),
    "scipy.special.softmax": ("softmax", "numpy", partial(scipy.special.softmax, axis=-1)),
    "jax.nn.softmax": ("softmax", "jax", jax.jit(jax.nn.softmax)),
}

if __name__ == "__main__":
    print(", ".join(f"{each.__name__} {each.__version__}" for each in (torch, scipy, jax)), end="\n\n")
    print("| kernel |", " | ".join(FORMATS), "|\n|---|---|---|---|")
    for name, (op, array, kernel) in KERNELS.items():
        verdicts = [hm.check(kernel, op, dtype, array=array, device="cpu") for dtype in FORMATS]
        cells = [", ".join(f"`{each.cause}`" for each in v.findings) or "passes" for v in verdicts]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)
