"""Export to ONNX. A runtime does not have halfmax's kernels, so the exporter is shown PyTorch's own operators."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from halfmax.core.declaration import Request
from halfmax.core.scalars import Scalars
from halfmax.frontends.torch import launch, private


@private.constant_to_the_compiler
def is_exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def by_standard_operators(request: Request, scalars: Scalars, inputs: Sequence[Any]) -> list[torch.Tensor]:
    op = replace(request.op, formula=request.op.onnx_formula or request.op.formula)
    return launch.by_formula(request._replace(op=op), scalars, inputs)
