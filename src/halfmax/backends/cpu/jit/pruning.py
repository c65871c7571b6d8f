"""Removes the branches that a variant's constants rule out, before Numba spends time on them."""

import operator
from typing import Any

from numba.core import ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass

from halfmax.backends.cpu.jit.reuse import VariantType

UNKNOWN = object()


@register_pass(mutates_CFG=True, analysis_only=False)
class PruneBranches(FunctionPass):
    """A condition is constant if it is a chain of attributes of the first argument, with or without a `not`.

    Like `if constexpr`, a pruned branch is never typed, so it may use an operand that the variant lacks.
    """

    _name = "halfmax_prune_branches"

    def __init__(self) -> None:  # It is abstract in the base class.
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        if not state.args or not isinstance(state.args[0], VariantType):
            return False
        function._definitions = ir_utils.build_definitions(function.blocks)
        reached, labels = {}, [min(function.blocks)]
        for label in labels:  # The list grows during the loop.
            block = reached[label] = function.blocks[label]
            end = block.terminator
            if isinstance(end, ir.Branch) and (value := _value(function, state.args[0], end.cond)) is not UNKNOWN:
                block.body[-1] = ir.Jump(end.truebr if value else end.falsebr, end.loc)
            labels += [each for each in block.terminator.get_targets() if each not in labels]
        function.blocks = reached
        function._definitions = ir_utils.build_definitions(reached)
        return True


def _value(function: Any, variant: VariantType, variable: Any) -> Any:
    made = ir_utils.guard(ir_utils.get_definition, function, variable)
    if isinstance(made, ir.Arg):
        return variant if made.index == 0 else UNKNOWN
    kind = made.op if isinstance(made, ir.Expr) else None
    if kind == "call" and getattr(ir_utils.guard(ir_utils.get_definition, function, made.func), "value", None) is bool:
        return _value(function, variant, made.args[0])
    if kind == "getattr" or (kind == "unary" and made.fn is operator.not_):
        owner = _value(function, variant, made.value)
        if owner is variant:
            return variant.read(made.attr)
        if owner is not UNKNOWN:
            return getattr(owner, made.attr) if kind == "getattr" else not owner
    return UNKNOWN
