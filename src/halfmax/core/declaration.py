"""The record that declares an op, and the request that describes one call of it.

The front ends and back ends know no op by name. Shape checks, result shapes, batching, the registered operators and
what autograd saves all follow from these records. The declarations themselves are in `halfmax.ops`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from halfmax.core.arguments import Shape

Formula: TypeAlias = Callable[..., dict[str, Any]]
"""`formula(rows, **inputs)` gives results by name, in a framework's own operations. See `core.formulas.Rows`."""


class Operand(NamedTuple):
    """An input or a result of an op."""

    name: str
    per: Literal["element", "row", "class", "call"] = "element"
    """What it holds one value for. A row is all the elements that differ only along the reduced axes."""
    kind: Literal["float", "mask", "index", "unchecked_index"] = "float"
    """An "index" must name an element of its row, or be `ignore_index`."""
    optional: bool = False
    broadcasts: bool = False
    """Whether it broadcasts with the first input, which it may enlarge. A mask only broadcasts to the others."""
    linear: bool = False
    """True for an upstream gradient: the op is linear in these, taken together."""
    like: str | None = None
    """For a result: the input whose format it has, if not the request's."""
    wide: bool = False
    """For a result: whether it is at least float32, whatever the request's format."""
    kept_for: str | None = None
    """Names a forward input. Autograd computes or saves this operand only if that input needs a gradient."""
    classes_of: tuple[str, int] | None = None
    """For an index: the input and the axis that it counts along, if not the first input's rows."""


WHERE = Operand("where", kind="mask", optional=True)


@dataclass(frozen=True, eq=False)
class Op:
    """An operation along the rows of arrays."""

    name: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    """A call asks for some of these and of the statistics."""
    formula: Formula
    """It runs on devices with no kernel, and is differentiated wherever `gradient` does not serve."""
    kernel: str | Formula | None
    """Either "file.Class" in each back end's `kernels` folder, or a function that calls other ops' kernels.
    None if the op has a `planner`."""
    statistics: tuple[Operand, ...] = ()
    """Further results, which have no derivative. They are mostly kept for the gradient op."""
    scalars: tuple[str, ...] = ()
    """The fields of `Scalars` that it reads."""
    gradient: "Op | None" = None
    """The op for first derivatives, matched by name: its input "dy" is the upstream gradient of this op's output "y",
    its output "dx" is the gradient by the input "x", and its other inputs are what autograd saves."""
    widens: bool = False
    """Whether its results are float32 for 16-bit inputs, as a loss is."""
    onnx_formula: Formula | None = None
    """What an export to ONNX records, if `formula` would miss an operator such as Softmax. It is given tensors."""
    options: tuple[str, ...] = ()
    """The names of its ints and booleans, which compiled programs hold as constants."""
    planner: str | None = None
    """For an op with CPU loops of its own, "module:function" of its `make_plan`. If that gives None, the formula runs.
    Such an op has no `kernel`, and runs its formula on a GPU."""
    result_shapes: "Callable[[Request, dict[str, Shape]], dict[str, Shape]] | None" = None
    """For an op whose operands do not all broadcast to one shape, such as a matrix product. Its public function checks
    them, its results are in C order, and its gradient op gives all gradients in one call. Leading axes broadcast."""
    check: Callable[..., None] | None = None
    """Takes each input's shape, or None, and raises if they do not fit. Unlike the public function, it is cached."""
    has_sums: bool = True
    """False if it sums nothing, because its inputs already hold each row's statistics."""
    reuses_terms: bool = False
    """Whether the last pass needs the exponentials that were summed, so that a back end may store and reuse them."""

    def __repr__(self) -> str:
        return self.name

    def result(self, name: str) -> Operand:
        return {each.name: each for each in self.outputs + self.statistics}[name]


OPS: dict[str, Op] = {}
"""Every declared op, by name. The PyTorch front end registers an operator for each."""


def declare(op: Op) -> Op:
    OPS[op.name] = op
    return op


class Request(NamedTuple):
    """All that is known of a checked call, apart from its arrays and the values of its scalars."""

    op: Op
    axes: tuple[int, ...]
    """The reduced axes, sorted."""
    results: tuple[str, ...]
    dtype: str
    """The format of the results."""
    scalars_used: tuple[str, ...] = ()
    """The scalars that differ from their defaults."""
    needs_float64: bool = False
    """Whether a scalar is too large or too small for float32 arithmetic."""
    keepdims: bool = True
    """Whether results with one value a row keep the reduced axes, with size 1."""
    batch_axes: int = 0
    """How many leading axes `vmap` has added. A result with one value a call keeps these."""
    options: tuple[int, ...] = ()
    """The values of the op's `options`."""

    def option(self, name: str) -> int:
        return self.options[self.op.options.index(name)]

    def for_op(self, op: Op, results: tuple[str, ...], dtype: str) -> "Request":
        """A request for another op on the same rows, with the same scalars and options."""
        used = tuple([name for name in self.scalars_used if name in op.scalars])
        options = tuple([self.option(name) for name in op.options])
        return Request(op, self.axes, results, dtype, used, self.needs_float64, self.keepdims, self.batch_axes, options)

    def keeping_for(self, inputs: Collection[str]) -> "Request":
        """This request, with the statistics that these inputs' gradients need appended to its results."""
        kept = [each.name for each in self.op.statistics if each.kept_for in inputs and each.name not in self.results]
        return self._replace(results=(*self.results, *kept)) if kept else self

    def gradient_op(self) -> Op | None:
        """Gradient kernels assume an unscaled result, so a call with `alpha` differentiates the formula."""
        return None if "alpha" in self.scalars_used else self.op.gradient
