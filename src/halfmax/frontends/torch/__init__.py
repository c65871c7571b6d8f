"""The front end for PyTorch tensors. Importing it registers the operators in `torch.ops.halfmax`.

A call goes straight down: `entry` checks it, `autograd` records it, and `launch` runs its kernel. While a compiler or
a transform is watching, it passes through one of the `operators` on the way.
"""

from halfmax.frontends.torch.conversions import as_floats, as_index, as_mask, number
from halfmax.frontends.torch.entry import apply
from halfmax.frontends.torch.launch import FRAMEWORK
from halfmax.frontends.torch.randomness import extremes, from_host, random_uniform
from halfmax.frontends.torch.registration import register

__all__ = [
    "FRAMEWORK",
    "apply",
    "as_floats",
    "as_index",
    "as_mask",
    "extremes",
    "from_host",
    "number",
    "random_uniform",
]

register()
