"""The walk over a model's modules, which replaces what it can and writes the report."""

import sys
from typing import Any

import torch
from torch.nn.utils import parametrize

from halfmax.models import functional, layers, mixins
from halfmax.models.report import Finding, Report


def accelerate(model: Any) -> Report:
    modules = dict(model.named_modules())
    findings = []
    for name, module in modules.items():
        findings += [Finding(part, name, reason) for part, reason in _replace(model, name, module)]

    def fallbacks() -> list[Finding]:
        return [Finding(part, name, why) for name, each in modules.items() for part, why in mixins.fallbacks(each)]

    def undo() -> None:
        # The model may have gained copies of its modules since, or lost some.
        for module in (*modules.values(), *model.modules()):
            mixins.restore(module)

    return Report(type(model).__name__, findings, fallbacks, undo)


def _replace(model: Any, name: str, module: Any) -> mixins.Decisions:
    if isinstance(module, torch.jit.ScriptModule):
        if module is model:
            yield "linear", "TorchScript code cannot be changed"
        return
    if parametrize.is_parametrized(module) or isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        if isinstance(module, torch.nn.Linear):
            yield "linear", "it is parametrized or lazy, so PyTorch manages its class"
        return
    decisions = list(layers.replace(module))
    # A model can only be from transformers if that has been imported.
    if "transformers.modeling_utils" in sys.modules:
        from halfmax.models import huggingface

        decisions += huggingface.replace(model, name, module)
    yield from decisions or functional.replace(module)
