"""Registering every declared op with PyTorch's dispatcher."""

import warnings
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch

from halfmax.core.declaration import OPS, Op
from halfmax.frontends.torch import autograd, launch, operators, private, version_1


@cache
def register() -> Any:
    """All or nothing, so that a first call that Ctrl-C interrupts can be made again."""
    library = torch.library.Library("halfmax", "FRAGMENT")
    try:
        for op in OPS.values():
            name = library.define(operators.schema(op))
            library.impl(name, _on_arguments(op, operators.kernel), "CompositeExplicitAutograd")
            library.impl(name, _autograd_kernel(op), "Autograd")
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


def _autograd_kernel(op: Op) -> Callable[..., Any]:
    """With a shortcut to the launcher. A compiled model makes hundreds of small calls a step, all of them plain."""
    count, general = len(op.inputs), _on_arguments(op, autograd.autograd_kernel)
    returns_list = operators.returns_list(op)

    @lru_cache(maxsize=1024)
    def launcher(layouts: tuple[Any, ...], axes: tuple[int, ...], others: tuple[Any, ...]) -> launch.Launcher:
        request, scalars, _ = operators.parsed(op, (*layouts, axes, *others))
        return launch.launcher(request, scalars, layouts)

    def kernel(*arguments: Any) -> Any:
        inputs = arguments[:count]
        layouts = private.plain_cpu_layouts(inputs)
        if layouts is None or autograd.wants_gradient(inputs):
            return general(*arguments)
        results = launcher(layouts, tuple(arguments[count]), arguments[count + 1 :])(inputs)
        return results if returns_list else results[0]

    # An op that is made of other ops must have its results put in the promised layouts.
    return general if callable(op.kernel) else kernel
