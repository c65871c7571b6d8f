"""Registering every declared op with PyTorch's dispatcher."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from halfmax.core.declaration import OPS, Op
from halfmax.frontends.torch import autograd, operators, private, version_1


@cache
def register() -> Any:
    """All or nothing, so that a first call that Ctrl-C interrupts can be made again."""
    library = torch.library.Library("halfmax", "FRAGMENT")
    try:
        for op in OPS.values():
            name = library.define(operators.schema(op))
            library.impl(name, _on_arguments(op, operators.kernel), "CompositeExplicitAutograd")
            library.impl(name, _on_arguments(op, autograd.autograd_kernel), "Autograd")
            torch.library.register_fake(f"halfmax::{name}", _on_arguments(op, operators.fake), lib=library)
            torch.library.register_vmap(f"halfmax::{name}", partial(operators.vmap, op), lib=library)
        for schema, migration in version_1.MIGRATIONS.items():
            library.impl(library.define(schema), migration, "CompositeImplicitAutograd")
    except BaseException:
        private.unregister(library)
        raise
    # While torch.jit traces, every comparison of sizes warns. Ours are only checks, and the operators take any size.
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"halfmax\.")
    return library


def _on_arguments(op: Op, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of a request, scalars and inputs, as one of the operator's own arguments."""
    return lambda *arguments: operators.returned(op, function(*operators.parsed(op, arguments)))
